import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageClassification, AutoModelForSeq2SeqLM, ResNetConfig, default_data_collator

from optimum.intel.neural_compressor import (
    AccuracyCriterion,
    DistillationConfig,
    INCWeightQuantizationConfig,
    KnowledgeDistillationLossConfig,
    PostTrainingQuantConfig,
    QuantizationAwareTrainingConfig,
    WeightPruningConfig,
    convert_to_quantized_model,
)
from optimum.intel.neural_compressor.weight import Rounding
from tests.tiny import relative_error, tiny_model
from tests.training.quantization.runs import (
    CONFIGS,
    classifier,
    in_batches_of,
    labelled_rows,
    make_trainer,
    state_of,
    text_rows,
    trained,
)

each_config = pytest.mark.parametrize("make_config", CONFIGS.values(), ids=CONFIGS)
QUERY = "bert.encoder.layer.0.attention.self.query"
pytestmark = pytest.mark.usefixtures("general_path")


@torch.no_grad()
def logits(model, rows):
    return model.eval()(**default_data_collator(rows)).logits


def matrix(model, name=QUERY):
    return model.get_submodule(name).weight.matrices[0]


def reloaded(trainer, folder):
    trainer.save_model(folder)
    return type(trainer.model).from_pretrained(folder)


def assert_saved_as_trained(trainer, folder, tolerance=1e-4):
    loaded, rows = reloaded(trainer, folder), trainer.train_dataset
    assert relative_error(logits(loaded, rows), logits(trainer.model, rows)) < tolerance
    return loaded


def ranges(trainer):
    return torch.stack([value for name, value in state_of(trainer).items() if name.endswith("/range")])


def test_a_saved_int8_model_is_the_one_that_was_trained(tmp_path):
    trainer = trained(tmp_path, QuantizationAwareTrainingConfig())
    loaded, rows = reloaded(trainer, tmp_path), labelled_rows()
    unrounded = classifier()
    unrounded.load_state_dict(trainer.model.state_dict())
    seen = logits(trainer.model, rows)
    # A value on the edge between two codes may fall either way, so single rows differ.
    ours, floats = ((logits(model, rows) - seen).abs().median() for model in (loaded, unrounded))
    assert ours < floats / 20
    assert matrix(loaded).rounding == Rounding.STATIC
    assert matrix(loaded).input_scales == matrix(loaded, QUERY.replace("query", "value")).input_scales
    assert loaded.inc_config.quantization["is_static"]


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"bits": 2, "quant_method": "gptq", "embedding_bits": 4}),
        ("gpt2", {"bits": 4, "sym": True, "group_size": 32}),
        ("mixtral", {"bits": 3, "scale_dtype": "bf16"}),
        ("gpt_oss", {"bits": 8, "overrides": {"q_proj": 16}}),
    ],
)
def test_a_saved_model_of_any_width_is_the_one_that_was_trained(model_type, options, tmp_path):
    config = INCWeightQuantizationConfig(compute_dtype="fp32", **options)
    trainer = trained(tmp_path, config, tiny_model(model_type), text_rows(), max_steps=2)
    loaded = assert_saved_as_trained(trainer, tmp_path)
    widths = {
        p.matrices[0].scheme.bits
        for name, p in loaded.named_parameters()
        if "proj.weight" in name and p.dim() > 1 and hasattr(p, "matrices")
    }
    assert widths == {options["bits"]}


def test_training_starts_from_the_method_of_the_config_and_improves_on_it(tmp_path):
    rows, teacher = text_rows(), tiny_model("llama")
    config = INCWeightQuantizationConfig(bits=2, quant_method="gptq", dataset=rows, compute_dtype="fp32", seq_len=16)
    start = logits(convert_to_quantized_model(tiny_model("llama"), config), rows)
    unmoved = trained(tmp_path, config, tiny_model("llama"), rows, learning_rate=0, max_steps=1)
    assert relative_error(logits(unmoved.model, rows), start) < 1e-4

    # Only the learned scales can improve a frozen model.
    criterion = KnowledgeDistillationLossConfig(loss_weights=[0, 1])
    parts = {"distillation_config": DistillationConfig(teacher, criterion)}
    student = tiny_model("llama").requires_grad_(False)
    final = trained(tmp_path, config, student, rows, parts, max_steps=12, learning_rate=3e-3).final_model()
    assert relative_error(logits(final, rows), logits(teacher, rows)) < 0.9 * relative_error(
        start, logits(teacher, rows)
    )


def test_a_causal_model_keeps_its_native_rounding_unless_an_observer_is_named(tmp_path):
    observed = QuantizationAwareTrainingConfig(op_type_dict={"Linear": {"activation": {"algorithm": "minmax"}}})
    for config, rounding in ((QuantizationAwareTrainingConfig(), Rounding.ONCE), (observed, Rounding.STATIC)):
        trainer = trained(tmp_path, config, tiny_model("llama", tie_word_embeddings=True), text_rows(), max_steps=1)
        loaded = assert_saved_as_trained(trainer, tmp_path, tolerance=0.03)
        assert matrix(loaded, "model.layers.0.self_attn.q_proj").rounding == rounding
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_an_encoder_with_a_decoder_trains(tmp_path):
    model = tiny_model("t5", AutoModelForSeq2SeqLM, decoder_start_token_id=0)
    trainer = trained(tmp_path, QuantizationAwareTrainingConfig(), model, text_rows(), max_steps=1)
    assert_saved_as_trained(trainer, tmp_path, tolerance=0.02)


def test_convolutions_train(tmp_path):
    torch.manual_seed(0)
    sizes = ResNetConfig(embedding_size=32, hidden_sizes=[32], depths=[1], layer_type="basic")
    rows = [{"pixel_values": torch.randn(3, 16, 16), "labels": index % 2} for index in range(8)]
    trainer = trained(
        tmp_path, QuantizationAwareTrainingConfig(), AutoModelForImageClassification.from_config(sizes), rows
    )
    loaded = assert_saved_as_trained(trainer, tmp_path)
    assert matrix(loaded, "resnet.encoder.stages.0.layers.0.layer.0.convolution").rounding == Rounding.STATIC


def test_the_op_dicts_take_effect(tmp_path):
    config = QuantizationAwareTrainingConfig(
        op_type_dict={"Embedding": {"weight": {"dtype": "fp32"}}},
        op_name_dict={
            ".*query": {"weight": {"granularity": "per_tensor", "scheme": "asym"}, "activation": {"scheme": "sym"}},
            ".*key": {"activation": {"algorithm": "placeholder"}},
        },
    )
    loaded = assert_saved_as_trained(trained(tmp_path, config, max_steps=2), tmp_path, tolerance=0.01)
    query = matrix(loaded).unpack()
    assert len(query.scales.unique()) == 1 and not query.scheme.symmetric and query.input_scales.zero_point == 0
    assert matrix(loaded, QUERY.replace("query", "key")).rounding == Rounding.TOKEN
    assert type(loaded.get_input_embeddings().weight) is torch.nn.Parameter


@pytest.mark.parametrize(
    "config", [QuantizationAwareTrainingConfig(), INCWeightQuantizationConfig(3, quant_method="gptq")]
)
def test_zeros_stay_zeros_and_parameters_stay_in_place(config, tmp_path):
    model = classifier()
    weight = model.get_parameter(f"{QUERY}.weight")
    weight.data[:, ::3] = 0
    parts = {"pruning_config": WeightPruningConfig(pruning_type="pattern_lock")}
    trainer = trained(tmp_path, config, model, parts=parts, max_steps=2)
    assert model.get_submodule(QUERY).weight is weight and torch.equal(weight[0] == 0, torch.arange(64) % 3 == 0)
    assert not matrix(reloaded(trainer, tmp_path)).dequantize()[:, ::3].any()


@pytest.mark.parametrize(
    ("config", "tolerance"),
    [(QuantizationAwareTrainingConfig(), 0.02), (INCWeightQuantizationConfig(4, False, 16, None, "fp32"), 1e-4)],
)
def test_scales_follow_heads_that_are_cut_out(config, tolerance, tmp_path):
    pruning = WeightPruningConfig(pruning_type="magnitude", pattern="mha", target_sparsity=0.5, pruning_scope="local")
    trainer = trained(tmp_path, config, parts={"pruning_config": pruning}, max_steps=2)
    assert matrix(assert_saved_as_trained(trainer, tmp_path, tolerance)).outputs == 32


def test_ranges_follow_training_but_not_padding_or_evaluation(tmp_path):
    def run(padding, **arguments):
        model = classifier()
        model.get_input_embeddings().weight.data[200:, 0] = 50
        rows = labelled_rows(padding)
        return trained(tmp_path, QuantizationAwareTrainingConfig(), model, rows, learning_rate=0, **arguments)

    padded = run(3, gradient_checkpointing=True, eval_strategy="steps", eval_steps=1)
    torch.testing.assert_close(ranges(padded), ranges(run(0)), rtol=0.01, atol=0)
    assert not torch.allclose(ranges(padded), ranges(run(3, max_steps=1)), rtol=1e-3)


@each_config
def test_checkpointed_gradients_and_accumulation_change_nothing(make_config, tmp_path):
    plain = state_of(in_batches_of(16, tmp_path, make_config()))
    arguments = {"gradient_checkpointing": True, "gradient_accumulation_steps": 4, "max_steps": 2, "optim": "sgd"}
    torch.testing.assert_close(state_of(trained(tmp_path, make_config(), **arguments)), plain, rtol=1e-2, atol=2e-5)


@each_config
def test_autocast_to_bfloat16_trains(make_config, tmp_path):
    trainer = trained(tmp_path, make_config(), bf16=True, max_steps=2)
    assert not torch.equal(trainer.model.get_submodule(QUERY).weight, classifier().get_submodule(QUERY).weight)
    assert_saved_as_trained(trainer, tmp_path, tolerance=0.1)


@pytest.mark.parametrize(
    "config", [QuantizationAwareTrainingConfig(), INCWeightQuantizationConfig(3, quant_method="gptq")]
)
def test_a_resumed_run_equals_an_unbroken_one(config, tmp_path):
    unbroken = trained(tmp_path, config, classifier(0.1), save_strategy="steps", save_steps=2)
    resumed = make_trainer(tmp_path / "again", config, classifier(0.1))
    resumed.train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(state_of(resumed), state_of(unbroken), rtol=0, atol=0)
    with pytest.raises(ValueError, match="resume with the same config"):
        make_trainer(tmp_path / "other", INCWeightQuantizationConfig(4)).train(str(tmp_path / "checkpoint-2"))


@each_config
def test_the_best_model_comes_back_with_its_scales_and_ranges(make_config, tmp_path):
    scores = iter([0, 1, 0, 0])
    parts = {"compute_metrics": lambda predictions: {"score": next(scores)}}
    each_step = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "lr_scheduler_type": "constant"}
    trainer = trained(tmp_path, make_config(), parts=parts, **each_step, **best)
    shorter = trained(tmp_path / "shorter", make_config(), max_steps=2, lr_scheduler_type="constant")
    assert torch.equal(*(logits(each.final_model(), labelled_rows()) for each in (trainer, shorter)))


@pytest.mark.slow
def test_two_processes_agree_with_each_other_and_with_one(tmp_path):
    subprocess.run([sys.executable, "-m", "tests.training.quantization.runs", tmp_path], check=True, timeout=300)
    for name, make_config in CONFIGS.items():
        first, second = (load_file(tmp_path / f"{name}-{rank}.safetensors") for rank in (0, 1))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        torch.testing.assert_close(first, state_of(in_batches_of(16, tmp_path, make_config())), rtol=1e-2, atol=2e-5)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"backend": "ipex"}, "backend"),
        ({"model_name": "bert"}, "model_name"),
        ({"quant_level": 0}, "quant_level"),
        ({"accuracy_criterion": AccuracyCriterion(tolerable_loss=0.1)}, "accuracy_criterion"),
        ({"op_type_dict": {"Linear": {"activation": {"algorithm": "kl"}}}}, "algorithm='kl'"),
    ],
)
def test_what_would_have_no_effect_is_refused_by_name(arguments, named):
    with pytest.raises(ValueError, match=named):
        QuantizationAwareTrainingConfig(**arguments)


def test_wrong_requests_are_refused_before_the_first_step(tmp_path):
    with pytest.raises(TypeError, match="use QuantizationAwareTrainingConfig"):
        make_trainer(tmp_path, PostTrainingQuantConfig())
    with pytest.raises(ValueError, match="matches no layer"):
        trained(tmp_path, QuantizationAwareTrainingConfig(op_name_dict={"nothing": {"weight": {"dtype": "fp32"}}}))
    with pytest.raises(ValueError, match="Another trainer"):
        trained(tmp_path, CONFIGS["int8"](), trained(tmp_path, CONFIGS["int8"](), max_steps=1).model)
