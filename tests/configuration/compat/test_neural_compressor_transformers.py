import pytest

from optimum.intel.neural_compressor import (
    AutoRoundConfig,
    AwqConfig,
    GPTQConfig,
    INCModelForCausalLM,
    RtnConfig,
    TeqConfig,
    convert_to_quantized_model,
)
from optimum.intel.neural_compressor.algorithms.autoround import AutoRoundOptions
from optimum.intel.neural_compressor.configuration.weight_spec import AwqOptions
from optimum.intel.neural_compressor.nn.tensor import MatrixTensor
from optimum.intel.neural_compressor.weight import Scheme
from tests.tiny import tiny_model


@pytest.mark.parametrize("config_class", [RtnConfig, GPTQConfig])
def test_the_old_defaults_hold(config_class):
    spec = config_class().resolve()
    assert (spec.scheme, spec.embedding_scheme, spec.search) == (Scheme(4, 32, True), None, False)


@pytest.mark.parametrize("quant_lm_head", [False, True])
def test_quant_lm_head_decides_for_head_and_embedding(quant_lm_head, tmp_path):
    convert_to_quantized_model(tiny_model("llama"), RtnConfig(quant_lm_head=quant_lm_head)).save_pretrained(tmp_path)
    model = INCModelForCausalLM.from_pretrained(tmp_path)
    for layer in (model.lm_head, model.model.embed_tokens):
        assert isinstance(layer.weight, MatrixTensor) == quant_lm_head


def test_the_old_list_of_head_names_suits_any_model(tmp_path):
    config = RtnConfig(modules_to_not_convert=["lm_head", "transformer.output_layer", "embed_out"])
    convert_to_quantized_model(tiny_model("llama"), config).save_pretrained(tmp_path)
    assert not isinstance(INCModelForCausalLM.from_pretrained(tmp_path).lm_head.weight, MatrixTensor)


def test_old_spellings_are_read_and_written():
    config = GPTQConfig(n_samples=5, blocksize=16, desc_act=True, weight_dtype="int4_clip")
    config.n_samples += 1
    spec = config.resolve()
    assert (spec.calibration.samples, spec.options.block_size, spec.options.static_groups) == (6, 16, True)


def test_a_model_writes_less_text_than_a_dataset_gives():
    assert (GPTQConfig(dataset="a.txt").n_samples, GPTQConfig(dataset="a.txt").seq_len) == (128, 2048)
    assert (GPTQConfig().n_samples, GPTQConfig().seq_len) == (32, 512)


@pytest.mark.parametrize("config_class", [RtnConfig, GPTQConfig, AwqConfig, TeqConfig, AutoRoundConfig])
def test_an_old_config_survives_a_dict(config_class):
    config = config_class(bits=8, quant_lm_head=True)
    assert config_class.from_dict(config.to_dict()) == config


@pytest.mark.parametrize(
    "options",
    [
        {"weight_dtype": "nf4"},
        {"device": "xpu:99"},
        {"max_size": "9MB"},
        {"quant_method": "gptq"},
        {"quant_lm_head": True, "embedding_bits": 16},
    ],
    ids=str,
)
def test_what_an_old_config_cannot_do_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        RtnConfig(**options)


@pytest.mark.parametrize(
    ("config_class", "method", "scheme"),
    [
        (AwqConfig, "awq", Scheme(4, 32, False)),
        (TeqConfig, "teq", Scheme(4, 32, True)),
        (AutoRoundConfig, "autoround", Scheme(4, 128, False)),
    ],
)
def test_the_other_methods_keep_their_old_defaults(config_class, method, scheme):
    spec = config_class(dataset="a.txt").resolve()
    assert (spec.method, spec.scheme, spec.embedding_scheme) == (method, scheme, None)
    assert (spec.calibration.samples, spec.calibration.length, spec.calibration.batch_size) == (128, 2048, 8)


def test_the_other_methods_take_arguments_in_their_old_order():
    config = AwqConfig(8, None, None, 64, None, "int8", None, False, 3, 16, True, False, False)
    awq = config.resolve()
    assert (awq.scheme, awq.options, awq.calibration.samples) == (Scheme(8, 64, True), AwqOptions(clip=False), 3)
    assert AwqConfig.from_dict(config.to_dict()).zero_point is False
    assert not TeqConfig(4, None, None, 64, None, None, None, None, 3, 16, False, True).resolve().scheme.symmetric
    tuned = AutoRoundConfig(4, None, None, 64, None, None, None, True, 0.1, 0.2, False, 3, 16, 7).resolve()
    assert (tuned.scheme, tuned.options) == (Scheme(4, 64, True), AutoRoundOptions(7, 0.1, 0.2))


@pytest.mark.parametrize(
    ("config_class", "option"),
    [
        (AwqConfig, {"absorb_layer_dict": {"a": "b"}}),
        (AwqConfig, {"backend": "ipex"}),
        (AwqConfig, {"zero_point": False, "sym": False}),
        (TeqConfig, {"absorb_layer_dict": {"a": "b"}}),
        (TeqConfig, {"weight_dtype": "nf4"}),
        (AutoRoundConfig, {"quant_nontext_module": True}),
        (AutoRoundConfig, {"truncation": True}),
        (AutoRoundConfig, {"export_format": "auto_gptq"}),
    ],
    ids=str,
)
def test_what_the_other_methods_cannot_do_is_refused_by_name(config_class, option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))}"):
        config_class(**option)


@pytest.mark.parametrize("check", ["post_init_cpu", "post_init_xpu"])
def test_the_old_checks_refuse_a_value_that_was_set_later(check):
    config = RtnConfig()
    getattr(config, check)()
    config.bits = 7
    with pytest.raises(ValueError, match="bits"):
        getattr(config, check)()
