import json

import pytest

from optimum.intel import neural_compressor as inc
from tests.tiny import tiny_model

MISSPELT = {
    "AccuracyCriterion": ("tolerable_los", "tolerable_loss"),
    "AutoRoundConfig": ("seqlen", "seq_len"),
    "AwqConfig": ("zeropoint", "zero_point"),
    "DistillationConfig": ("teacher", "teacher_model"),
    "GPTQConfig": ("nsamples", "n_samples"),
    "INCConfig": ("quantization_config", "quantization"),
    "INCWeightQuantizationConfig": ("nsamples", "num_samples"),
    "IntermediateLayersKnowledgeDistillationLossConfig": ("layer_mapping", "layer_mappings"),
    "KnowledgeDistillationLossConfig": ("Temperature", "temperature"),
    "PostTrainingQuantConfig": ("recipe", "recipes"),
    "QuantizationAwareTrainingConfig": ("op_names_dict", "op_name_dict"),
    "RtnConfig": ("modules_not_to_convert", "modules_to_not_convert"),
    "TeqConfig": ("groupsize", "group_size"),
    "TuningCriterion": ("max_trial", "max_trials"),
    "WeightPruningConfig": ("prune_type", "pruning_type"),
}
MISSPELT_FOR_TRAINERS = {
    "INCTrainer": ("quantisation_config", "quantization_config"),
    "INCSeq2SeqTrainer": ("prune_config", "pruning_config"),
}


@pytest.mark.parametrize(
    "name", [*(name for name in inc.__all__ if name.endswith(("Config", "Criterion"))), *MISSPELT_FOR_TRAINERS]
)
def test_a_misspelt_argument_names_the_class_and_the_nearest_name(name):
    wrong, right = (MISSPELT | MISSPELT_FOR_TRAINERS)[name]
    with pytest.raises((TypeError, ValueError), match=rf"^{name} has no \w+ '{wrong}': did you mean '{right}'\?$"):
        getattr(inc, name)(**{wrong: 1})


def test_a_name_that_is_near_to_none_gets_the_list():
    with pytest.raises(TypeError, match="'colour': use one of temperature, loss_types, loss_weights"):
        inc.KnowledgeDistillationLossConfig(colour=1)


def test_a_subclass_keeps_its_own_arguments_and_is_the_one_that_is_named():
    class Mine(inc.GPTQConfig):
        def __init__(self, note=None, **kwargs):
            super().__init__(**kwargs)

    assert Mine(note="a", bits=3).bits == 3
    with pytest.raises(TypeError, match=r"^Mine has no argument 'bit'"):
        Mine(bit=3)


def test_a_model_class_is_named_too():
    with pytest.raises(TypeError, match=r"^INCModelForCausalLM has no argument 'inc_cfg': did you mean 'inc_config'"):
        inc.INCModelForCausalLM(tiny_model("gpt2"), inc_cfg={})


@pytest.mark.parametrize(
    ("name", "options", "right"),
    [
        ("WeightPruningConfig", {"pruning_configs": [{"patern": "2:4"}]}, "pattern"),
        ("INCWeightQuantizationConfig", {"overrides": {"q_proj": {"bit": 8}}}, "bits"),
        ("PostTrainingQuantConfig", {"recipes": {"smoothquant": True}}, "smooth_quant"),
        ("PostTrainingQuantConfig", {"recipes": {"smooth_quant_args": {"alfa": 0.5}}}, "alpha"),
        ("PostTrainingQuantConfig", {"op_type_dict": {"Linear": {"weight": {"schema": "sym"}}}}, "scheme"),
    ],
)
def test_a_misspelt_key_gets_the_nearest_name(name, options, right):
    with pytest.raises(ValueError, match=f"did you mean '{right}'"):
        getattr(inc, name)(**options)


def test_functions_and_methods_are_named_too(float_folder, tmp_path):
    model = tiny_model("gpt2")
    quantizer, load = inc.INCQuantizer(model), inc.INCModelForCausalLM.from_pretrained
    calls = {
        "INCQuantizer .*'eval_fn'": lambda: inc.INCQuantizer.from_pretrained(model, eval_func=len),
        "INCQuantizer.quantize.*'batch_size'": lambda: quantizer.quantize(inc.RtnConfig(), tmp_path, batchsize=1),
        "INCQuantizer.get_cal.*'num_samples'": lambda: quantizer.get_calibration_dataset("a.csv", nsamples=1),
        "convert_to_quantized_model .*'config'": lambda: inc.convert_to_quantized_model(model, conf=inc.RtnConfig()),
        "INCModelForCausalLM.from_pretrained .*'revision'": lambda: load(float_folder, revison="main"),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=rf"{message}\?$"):
            call()


def test_a_summary_keeps_its_other_keywords_and_every_stored_key(tmp_path):
    assert inc.INCConfig(quantized_by="me").to_dict()["quantized_by"] == "me"
    stored = {"pruning": {"sparsity": 0.5}, "prunning": 1, "torch_version": "2.6"}
    (tmp_path / "inc_config.json").write_text(json.dumps(stored))
    assert stored.items() <= inc.INCConfig.from_pretrained(tmp_path).to_dict().items()
