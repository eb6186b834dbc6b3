import json

import pytest

from optimum.intel.neural_compressor import (
    AccuracyCriterion,
    INCConfig,
    INCModelForCausalLM,
    INCQuantizationMode,
    INCQuantizer,
    INCWeightQuantizationConfig,
    PostTrainingQuantConfig,
    TuningCriterion,
)
from optimum.intel.neural_compressor.weight import Scheme
from tests.tiny import tiny_model


def weights(**settings):
    return {".*": {"weight": settings}}


def smoothing(**arguments):
    return {"smooth_quant": True, "smooth_quant_args": arguments}


def test_the_approach_reads_back_as_its_long_name():
    assert PostTrainingQuantConfig().approach == INCQuantizationMode.STATIC.value
    for spelling in ("dynamic", "PostTrainingDynamic", INCQuantizationMode.DYNAMIC):
        assert PostTrainingQuantConfig(approach=spelling).approach == "post_training_dynamic_quant"


def test_a_config_survives_json_that_sorts_its_keys():
    config = PostTrainingQuantConfig(
        recipes=smoothing(alpha="auto", auto_alpha_args={"alpha_min": 0.3, "alpha_max": 0.6}),
        op_name_dict={"z.*": {"weight": {"dtype": ["bf16", "fp32"]}}, "a.*": {"activation": {"algorithm": "kl"}}},
        quant_level=0,
        accuracy_criterion=AccuracyCriterion(False, "absolute", 0.5),
        tuning_criterion=TuningCriterion(max_trials=7),
    )
    again = PostTrainingQuantConfig(**json.loads(json.dumps(config.to_dict(), sort_keys=True)))
    assert again.resolve() == config.resolve() and again.resolve().alphas == (0.3, 0.4, 0.5, 0.6)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"approach": "qat"}, "approach='qat'"),
        ({"device": "xpu:99"}, "device='xpu:99'"),
        ({"backend": "ipex"}, "backend='ipex'"),
        ({"domain": "speech"}, "domain='speech'"),
        ({"reduce_range": True}, "reduce_range"),
        ({"excluded_precisions": ["int8"]}, "excluded_precisions"),
        ({"calibration_sampling_size": [50, 100]}, "calibration_sampling_size"),
        ({"accuracy_criterion": 0.01}, "accuracy_criterion"),
        ({"tuning_criterion": {"strategy": "bayesian"}}, "strategy='bayesian'"),
        ({"tuning_criterion": {"objective": "accuracy"}}, "objective='accuracy'"),
        ({"recipes": {"fast_bias_correction": True}}, "fast_bias_correction"),
        ({"recipes": {"smooth": True}}, "no key 'smooth'"),
        ({"recipes": smoothing(alpha=2)}, "alpha=2"),
        ({"recipes": {"smooth_quant_args": {"alpha": 0.5}}}, "no effect"),
        ({"op_type_dict": weights(bits=4)}, "bits=4 needs approach='weight_only'"),
        ({"op_type_dict": weights(dtype="nf4")}, "dtype='nf4'"),
        ({"op_name_dict": {"(": {"weight": {"dtype": "fp32"}}}}, r"op_name_dict\['\('\]"),
        ({"approach": "dynamic", "op_type_dict": {".*": {"activation": {"algorithm": "kl"}}}}, "no effect"),
        ({"approach": "weight_only", "recipes": {"smooth_quant": True}}, "smooth_quant"),
        ({"approach": "weight_only", "recipes": {"gptq_args": {"percdamp": 0.1}}}, "gptq_args"),
        (
            {
                "approach": "weight_only",
                "op_type_dict": weights(algorithm="AWQ"),
                "op_name_dict": weights(algorithm="TEQ"),
            },
            "one method",
        ),
    ],
)
def test_what_cannot_take_effect_is_refused_by_name(options, words):
    with pytest.raises(ValueError, match=words):
        PostTrainingQuantConfig(**options)


def test_weight_only_translates_the_method_and_its_options():
    config = PostTrainingQuantConfig(
        approach="weight_only",
        op_type_dict=weights(bits=3, group_size=64, scheme="asym", algorithm="GPTQ"),
        recipes={"gptq_args": {"percdamp": 0.05, "act_order": False}},
        calibration_sampling_size=16,
    )
    options = {"damp_percent": 0.05, "desc_act": False, "num_samples": 16}
    assert config.weight_only() == INCWeightQuantizationConfig(3, False, 64, quant_method="gptq", **options)


def test_weight_only_reaches_the_layers_that_are_named(tmp_path):
    names = {"lm_head": {"weight": {"dtype": "fp32"}}, ".*up_proj": {"weight": {"dtype": "int8", "group_size": -1}}}
    INCQuantizer(tiny_model("llama")).quantize(
        PostTrainingQuantConfig(approach="weight_only", op_name_dict=names), tmp_path
    )
    model = INCModelForCausalLM.from_pretrained(tmp_path)
    mlp = model.model.layers[0].mlp
    assert [layer.weight.matrices[0].scheme for layer in (mlp.up_proj, mlp.down_proj)] == [
        Scheme(8, -1, True),
        Scheme(4, 32, True),
    ]
    assert not hasattr(model.lm_head.weight, "matrices")

    # A summary that is saved over the model's own must not cost the folder what loading needs.
    INCConfig(model.quantization_config, pruning={"sparsity": 0.5}).save_pretrained(tmp_path)
    again = INCModelForCausalLM.from_pretrained(tmp_path)
    assert again.inc_config.pruning == {"sparsity": 0.5} and again.quantization_report == model.quantization_report


def test_the_summary_of_an_old_folder_is_read_and_written(tmp_path):
    old = {
        "distillation": {},
        "neural_compressor_version": "2.6",
        "pruning": {"approach": "magnitude", "pattern": "4x1", "sparsity": 20.0},
        "quantization": {"dataset_num_samples": None, "is_static": False},
        "torch_version": "2.3.0",
    }
    (tmp_path / "inc_config.json").write_text(json.dumps(old))
    config = INCConfig.from_pretrained(tmp_path)
    assert not config.quantization["is_static"] and config.neural_compressor_version == "2.6"
    config.save_pretrained(tmp_path / "new")
    assert old.items() <= json.loads((tmp_path / "new" / "inc_config.json").read_text()).items()
    (tmp_path / "inc_config.json").write_text("[")
    with pytest.raises(ValueError, match="damaged"):
        INCConfig.from_pretrained(tmp_path)
