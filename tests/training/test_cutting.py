import json

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    PreTrainedModel,
)

from optimum.intel.neural_compressor import (
    INCModelForCausalLM,
    INCModelForSequenceClassification,
    INCWeightQuantizationConfig,
    PostTrainingQuantConfig,
    WeightPruningConfig,
    convert_to_quantized_model,
)
from optimum.intel.neural_compressor.checkpoint.narrowing import WIDTHS_KEY
from tests.tiny import logits_of, relative_error, tiny_model, token_ids
from tests.training.runs import sentences, texts, trained

# The auto class, the layers that make the MLP's channels, and sizes.
MODELS = {
    "bert": (AutoModelForSequenceClassification, "intermediate", {}),
    "distilbert": (AutoModelForSequenceClassification, "lin1", {"hidden_dim": 160}),
    "llama": (AutoModelForCausalLM, "up_proj", {}),
    "gpt2": (AutoModelForCausalLM, "c_fc", {}),
    "opt": (AutoModelForCausalLM, "fc1", {}),
    "gpt_neox": (AutoModelForCausalLM, "h_to_4h", {}),
    "bart": (AutoModelForSeq2SeqLM, "fc1", {"encoder_ffn_dim": 160, "decoder_ffn_dim": 160, "decoder_layers": 1}),
}


def prune(folder, model_type, scope="global", **channel_options):
    auto_class, producers, sizes = MODELS.get(model_type, (AutoModelForSeq2SeqLM, "wi", {"decoder_start_token_id": 0}))
    model = tiny_model(model_type, auto_class, **sizes)
    for name, parameter in model.named_parameters():
        parameter.data *= 0.9 if ".0." in name and scope == "global" else 1  # So that the layers end unlike.
    entries = [{"pattern": "mha"}, {"pattern": "1xchannel", "op_names": [producers]} | channel_options]
    config = WeightPruningConfig(entries, 0.5, "magnitude", pruning_scope=scope, max_sparsity_ratio_per_op=0.85)
    data = sentences() if auto_class is AutoModelForSequenceClassification else texts()
    trainer = trained(folder, model, data, {"max_steps": 1}, pruning_config=config)
    trainer.save_model()
    return trainer, auto_class


@pytest.fixture
def without_us(monkeypatch):
    return lambda: monkeypatch.setattr(PreTrainedModel, "post_init", PreTrainedModel.post_init.__wrapped__)


@pytest.mark.parametrize("model_type", MODELS)
def test_heads_and_channels_are_cut_out_and_the_model_loads_again(model_type, tmp_path, notices):
    trainer, auto_class = prune(tmp_path, model_type)
    loaded, whole = auto_class.from_pretrained(tmp_path), trainer.model.eval()

    def blocks_size(model):
        return sum(p.numel() for name, p in model.named_parameters() if ".0." in name or ".1." in name)

    assert blocks_size(loaded) < 0.65 * blocks_size(whole) and not notices()
    assert relative_error(logits_of(loaded), logits_of(whole)) < 1e-5
    if whole.can_generate():
        assert torch.equal(*(model.generate(token_ids(1, 5), max_new_tokens=3) for model in (loaded, whole)))


def test_transformers_alone_refuses_uneven_widths(tmp_path, without_us):
    prune(tmp_path, "bert")
    without_us()
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForSequenceClassification.from_pretrained(tmp_path)


def test_even_widths_give_a_plain_config_that_transformers_alone_loads(tmp_path, without_us):
    trainer, _ = prune(tmp_path, "llama", "local", pattern="channelx1", op_names=["down_proj"])
    without_us()
    config = (loaded := AutoModelForCausalLM.from_pretrained(tmp_path)).config
    assert (config.intermediate_size, config.num_attention_heads, config.num_key_value_heads) == (96, 2, 1)
    assert relative_error(logits_of(loaded), logits_of(trainer.model.eval())) < 1e-5


@pytest.mark.parametrize(
    ("model_type", "loader", "config"),
    [
        ("bert", INCModelForSequenceClassification, PostTrainingQuantConfig(approach="dynamic")),
        ("llama", INCModelForCausalLM, INCWeightQuantizationConfig(bits=8)),
        ("gpt2", INCModelForCausalLM, INCWeightQuantizationConfig(bits=8)),
    ],
)
def test_a_cut_model_is_quantized_saved_and_loaded(model_type, loader, config, tmp_path):
    trainer, auto_class = prune(tmp_path / "float", model_type)
    quantized = convert_to_quantized_model(loader.from_pretrained(tmp_path / "float"), config)
    quantized.save_pretrained(tmp_path / "quantized")
    assert hasattr(quantized.config, WIDTHS_KEY)
    assert relative_error(logits_of(quantized), logits_of(trainer.model.eval())) < 0.1
    for each in (loader, auto_class):
        assert torch.equal(logits_of(each.from_pretrained(tmp_path / "quantized")), logits_of(quantized))


def test_an_mlp_that_is_cut_to_the_hidden_size_loads_again(tmp_path):
    config = WeightPruningConfig([{"op_names": [r"0\.mlp\.down_proj"]}], 0.6, "magnitude", "channelx1")
    (trainer := trained(tmp_path, tiny_model("phi3"), texts(), {"max_steps": 1}, pruning_config=config)).save_model()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert [layer.mlp.gate_up_proj.out_features for layer in loaded.model.layers] == [128, 320]
    assert relative_error(logits_of(loaded), logits_of(trainer.model.eval())) < 1e-5


def test_a_cut_model_can_be_pruned_further(tmp_path):
    prune(tmp_path / "once", "bert", "local")
    once = AutoModelForSequenceClassification.from_pretrained(tmp_path / "once")
    trainer = trained(tmp_path / "twice", once, pruning_config=WeightPruningConfig([{"pattern": "mha"}], 0.5))
    trainer.save_model()
    twice = AutoModelForSequenceClassification.from_pretrained(tmp_path / "twice")
    assert [layer.attention.self.query.out_features for layer in twice.bert.encoder.layer] == [16, 16]
    assert relative_error(logits_of(twice), logits_of(once.eval())) < 1e-5


def test_heads_that_cant_be_cut_stay_as_zeros_and_that_is_said(tmp_path, notices):
    trainer, auto_class = prune(tmp_path, "t5")  # All layers share a position bias for each head.
    loaded = auto_class.from_pretrained(tmp_path)
    assert "pruned heads stay in the model as zeros" in notices()[0]
    assert loaded.num_parameters() < trainer.model.num_parameters()
    assert relative_error(logits_of(loaded), logits_of(trainer.model.eval())) < 1e-5


def test_an_impossible_width_in_the_config_is_named(tmp_path):
    prune(tmp_path, "bert")
    config = json.loads((tmp_path / "config.json").read_text())
    config[WIDTHS_KEY]["encoder.layer.0.output.dense"] = 0
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"damaged.*0 channels"):
        INCModelForSequenceClassification.from_pretrained(tmp_path)
