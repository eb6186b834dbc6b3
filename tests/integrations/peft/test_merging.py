import pytest
import torch
from peft import IA3Config, get_peft_model
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from optimum.intel.neural_compressor import (
    INCModelForCausalLM,
    INCWeightQuantizationConfig,
    PostTrainingQuantConfig,
    convert_to_quantized_model,
)
from optimum.intel.neural_compressor.integrations.hf_quantizer import quantize_in_place
from tests.integrations.peft.lora import adapted, lora, nudged, packed_bits
from tests.tiny import logits_of, relative_error, tiny_model, token_ids

TIED = {"tie_word_embeddings": True}
CASES = {
    "linear": ("llama", {}),
    "dora": ("llama", {"use_dora": True}),
    "conv1d": ("gpt2", {"fan_in_fan_out": True, "lora_bias": True}),
    "conv1d dora": ("gpt2", {"fan_in_fan_out": True, "use_dora": True}),
    "embedding": ("llama", {"target_modules": ["embed_tokens"]}),
    "head": ("llama", {"target_modules": ["lm_head"]}),
    "head to save": ("llama", {"modules_to_save": ["lm_head", "norm"]}),
    "tied to save": ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": ("llama", {"trainable_token_indices": list(range(3, 200))}),
    "beside experts": ("mixtral", {"target_modules": ["q_proj", "v_proj"]}),
}


def share_kept(before, adapters, merged):
    """How far the merged model went along the change that the adapters made."""
    change = (adapters - before).flatten()
    return float((merged - before).flatten() @ change / change.square().sum())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_a_merged_model_is_packed_and_native_and_loads_again(case, quantized, tmp_path, notices):
    model_type, options = CASES[case]
    model = quantized(model_type, TIED)
    before, names = logits_of(model), packed_bits(model).keys()
    expected = logits_of(with_adapters := adapted(model, **options))
    merged, said = with_adapters.merge_and_unload(), len(notices())
    assert packed_bits(merged).keys() == names
    assert relative_error(logits_of(merged) - before, expected - before) < 0.25
    merged.save_pretrained(tmp_path)
    assert torch.equal(logits_of(INCModelForCausalLM.from_pretrained(tmp_path)), logits_of(merged))
    assert notices()[said:] == []
    assert merged.config.tie_word_embeddings == (case not in ("embedding", "head", "head to save"))


@pytest.mark.parametrize(
    ("base_bits", "bits", "size"), [(4, 4, 0.01), (4, 6, 0.003), (4, None, 0.001), (8, None, 0.001)]
)
def test_a_change_far_below_one_step_survives(base_bits, bits, size, quantized, general_path):
    model = quantized("llama", {"hidden_size": 128}, bits=base_bits, compute_dtype="fp32")
    before = logits_of(model, ids := token_ids(16))
    expected = logits_of(with_adapters := adapted(model, size), ids)
    merged = with_adapters.merge_and_unload(bits=bits)
    assert share_kept(before, expected, logits_of(merged, ids)) == pytest.approx(1, abs=0.3)
    assert packed_bits(merged)["model.layers.0.mlp.up_proj.weight"] == (bits or 8)


def test_layers_without_an_adapter_stay_as_they_are_and_the_report_tells_the_others(base):
    merged = adapted(base, target_modules=["v_proj"]).merge_and_unload(safe_merge=True)
    assert {name.split(".")[-2] for name, bits in packed_bits(merged).items() if bits == 8} == {
        *("v_proj", "embed_tokens", "lm_head")
    }
    assert [row.name.split(".")[-1] for row in merged.quantization_report.layers if "merged" in (row.note or "")] == [
        *("v_proj", "v_proj")
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{"target_modules": ["q_proj", "lm_head"]}, {"use_dora": True}], ids=str)
def test_unmerging_and_disabling_give_the_base_back_exactly(options, quantized, general_path):
    base = quantized("llama", TIED, compute_dtype="fp32")
    before = logits_of(base)
    expected = logits_of(model := adapted(base, **options))
    model.merge_adapter()
    assert 0 < relative_error(logits_of(model), expected) < 0.03
    model.unmerge_adapter()
    assert torch.equal(logits_of(model), expected)
    model.merge_adapter()
    with model.disable_adapter():
        assert torch.equal(logits_of(model), before)
    assert model.unload().lm_head.weight is base.model.embed_tokens.weight and torch.equal(logits_of(base), before)


def test_switching_a_saved_norm_off_never_runs_a_stale_plan(base, notices):
    before = logits_of(base)
    model = adapted(base, 1.0, target_modules=["lm_head"], modules_to_save=["norm"])
    assert relative_error(logits_of(model), before) > 0.1
    with model.disable_adapter():
        assert relative_error(logits_of(model), before) < 0.03
    assert notices() == []


def test_two_adapters_merge_one_after_the_other(quantized, general_path):
    model = adapted(quantized(compute_dtype="fp32"))
    first = logits_of(model)
    model.add_adapter("second", lora())
    model.base_model.set_adapter(["default", "second"])
    expected = logits_of(nudged(model))
    model.merge_adapter(["default"])
    with pytest.warns(UserWarning, match="additionally"):
        assert (
            relative_error(logits_of(model.merge_and_unload(adapter_names=["second"])) - first, expected - first) < 0.15
        )


def test_other_methods_of_peft_merge_too(base):
    config = IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"])
    expected = logits_of(model := nudged(get_peft_model(base, config), 0.3))
    assert relative_error(logits_of(model.merge_and_unload()), expected) < 0.04


def test_a_smoothed_static_encoder_stays_int8_and_native(notices):
    config = PostTrainingQuantConfig(approach="static", recipes={"smooth_quant": True})
    model = quantize_in_place(tiny_model("bert", AutoModelForSequenceClassification), config, calibrate=logits_of)
    old = model.bert.encoder.layer[0].intermediate.dense.weight.matrices[0]
    with_adapters = adapted(model, target_modules=["intermediate.dense"])
    delta = model.bert.encoder.layer[0].intermediate.dense.get_delta_weight("default")
    expected = logits_of(with_adapters)
    new = with_adapters.merge_and_unload().bert.encoder.layer[0].intermediate.dense.weight.matrices[0]
    assert (new.scheme, new.rounding, new.input_scales) == (old.scheme, old.rounding, old.input_scales)
    assert relative_error(new.dequantize() - old.dequantize(), delta.detach()) < 0.15
    assert relative_error(logits_of(model), expected) < 0.05 and notices() == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_on_one_of_several_tied_layers_saves(tmp_path):
    model = convert_to_quantized_model(tiny_model("t5", AutoModelForSeq2SeqLM), INCWeightQuantizationConfig())
    expected = logits_of(with_adapters := adapted(model, target_modules=["lm_head"]))
    with_adapters.merge_and_unload().save_pretrained(tmp_path)
    assert relative_error(logits_of(AutoModelForSeq2SeqLM.from_pretrained(tmp_path)), expected) < 0.03


def test_a_damaged_adapter_is_refused_before_any_layer_changes(base):
    model = adapted(base)
    base.model.layers[1].mlp.down_proj.lora_B["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.down_proj.*NaN"):
        model.merge_and_unload()
    assert not base.model.layers[0].self_attn.q_proj.merged


def test_bits_that_would_have_no_effect_are_refused(base):
    with pytest.raises(ValueError, match="bits=7"):
        adapted(base).merge_and_unload(bits=7)
    with pytest.raises(ValueError, match="not quantized"):
        adapted(tiny_model("llama")).merge_and_unload(bits=4)


def test_a_float_model_merges_as_it_does_without_us():
    expected = logits_of(model := adapted(tiny_model("llama")))
    assert relative_error(logits_of(model.merge_and_unload()), expected) < 1e-5
