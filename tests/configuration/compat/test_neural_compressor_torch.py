from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from optimum.intel.neural_compressor import INCModelForCausalLM, INCQuantizer, RtnConfig, convert_to_quantized_model
from optimum.intel.neural_compressor.algorithms.autoround import AutoRoundOptions
from optimum.intel.neural_compressor.algorithms.gptq import GptqOptions
from optimum.intel.neural_compressor.configuration.weight_spec import AwqOptions
from optimum.intel.neural_compressor.conversion.request import resolve
from optimum.intel.neural_compressor.weight import Scheme
from tests.tiny import logits_of, tiny_model, token_ids

theirs = pytest.importorskip("neural_compressor.torch.quantization")


def spec_of(config):
    return resolve(config).spec


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        *((name, Scheme(4, 32, True)) for name in ("RTN", "GPTQ", "AWQ", "TEQ")),
        ("HQQ", Scheme(4, 64, False)),
        ("AutoRound", Scheme(4, 128, True)),
    ],
    ids=str,
)
def test_their_defaults_hold(name, scheme):
    spec = spec_of(getattr(theirs, f"{name}Config")())
    assert (spec.method, spec.scheme, spec.embedding_scheme) == (name.lower(), scheme, None)
    assert (spec.overrides, spec.layer_wise) == ((), None)


def test_their_options_arrive():
    rtn = spec_of(theirs.RTNConfig(dtype="int8", use_sym=False, group_size=-1, use_mse_search=True))
    assert (rtn.scheme, rtn.search) == (Scheme(8, -1, False), True)
    assert spec_of(theirs.RTNConfig(quant_lm_head=True)).embedding_scheme.bits == 8
    plain = GptqOptions(act_order=False, static_groups=False, search=False, scale=False)
    assert spec_of(theirs.GPTQConfig()).options == plain
    gptq = spec_of(theirs.GPTQConfig(act_order=True, percdamp=0.2, block_size=16, true_sequential=True))
    assert gptq.options == replace(
        plain, act_order=True, static_groups=True, damping=0.2, block_size=16, sequential=True
    )
    assert spec_of(theirs.AWQConfig(use_auto_clip=False, folding=True)).options == AwqOptions(clip=False)
    tuned = spec_of(theirs.AutoRoundConfig(scheme="W8A16", iters=9, lr=0.1, nsamples=5, dataset="a.txt", amp=False))
    assert (tuned.scheme.bits, tuned.options) == (8, AutoRoundOptions(9, 0.1))
    assert (tuned.calibration.dataset, tuned.calibration.samples, tuned.calibration.length) == ("a.txt", 5, 2048)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("RTN", {"dtype": "nf4"}),
        ("RTN", {"use_double_quant": True}),
        ("RTN", {"group_dim": 0}),
        ("RTN", {"bits": [4, 8]}),
        ("GPTQ", {"hybrid_order": True}),
        ("AWQ", {"absorb_layer_dict": {"a": "b"}}),
        ("TEQ", {"use_mse_search": True}),
        ("HQQ", {"quant_zero": False}),
        ("AutoRound", {"scheme": "MXFP4"}),
        ("AutoRound", {"act_bits": 8}),
        ("AutoRound", {"layer_config": {"a": {}}}),
    ],
    ids=str,
)
def test_what_we_cannot_honour_is_refused_by_name(name, option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))}"):
        resolve(getattr(theirs, f"{name}Config")(**option))


def test_other_kinds_of_config_are_refused():
    for config in (theirs.MXQuantConfig(), theirs.RTNConfig() + theirs.GPTQConfig()):
        with pytest.raises(ValueError, match=f"{type(config).__name__} of Neural Compressor is not supported"):
            resolve(config)


@pytest.mark.parametrize(
    ("pattern", "local", "cause"),
    [
        (torch.nn.Linear, theirs.RTNConfig(bits=8), "not types"),
        (".*mlp", theirs.GPTQConfig(), "one method"),
        (".*mlp", theirs.RTNConfig(use_mse_search=True), "use_mse_search in set_local"),
        (".*mlp", theirs.RTNConfig(dtype="fp4"), "dtype='fp4'"),
    ],
    ids=["type", "method", "option", "dtype"],
)
def test_a_local_config_may_differ_only_in_its_scheme(pattern, local, cause):
    with pytest.raises(ValueError, match=cause):
        resolve(theirs.RTNConfig().set_local(pattern, local))


def test_a_local_autoround_config_inherits_what_it_leaves_out():
    config = theirs.AutoRoundConfig(group_size=32, use_sym=False).set_local("mlp", theirs.AutoRoundConfig(bits=8))
    (override,) = spec_of(config).overrides
    assert (override.bits, override.group_size, override.symmetric) == (8, 32, False)
    assert override.matches("model.layers.0.mlp.up_proj")


def test_every_entry_point_takes_their_config(float_folder, tmp_path):
    config = theirs.RTNConfig(group_size=16)
    expected = logits_of(INCModelForCausalLM.from_pretrained(float_folder, quantization_config=RtnConfig(4, 16)))
    INCQuantizer(AutoModelForCausalLM.from_pretrained(float_folder)).quantize(config, tmp_path)
    for model in (
        INCModelForCausalLM.from_pretrained(tmp_path),
        INCModelForCausalLM.from_pretrained(float_folder, quantization_config=config),
        AutoModelForCausalLM.from_pretrained(float_folder, quantization_config=config),
        convert_to_quantized_model(tiny_model("llama", tie_word_embeddings=True), config),
    ):
        assert model.quantization_config.group_size == 16
        assert torch.equal(logits_of(model), expected)


def bits_by_layer(config):
    model = convert_to_quantized_model(tiny_model("llama"), config)
    weights = {name.removesuffix(".weight"): weight for name, weight in model.named_parameters()}
    return {name: weight.matrices[0].scheme.bits for name, weight in weights.items() if hasattr(weight, "matrices")}


@pytest.mark.parametrize("white_list", ["*", [".*mlp", r"model\.layers\.1\.self_attn"]], ids=["all", "some"])
def test_each_layer_gets_the_bits_that_their_own_mapping_gives_it(white_list):
    config = theirs.RTNConfig(white_list=white_list)
    config.set_local(".*down_proj", theirs.RTNConfig(bits=8)).set_local(".*1.mlp", theirs.RTNConfig(dtype="fp32"))
    ours = bits_by_layer(config)
    mapping = config.to_config_mapping(model_info=config.get_model_info(tiny_model("llama")))
    assert ours == {name: local.bits for (name, _), local in mapping.items() if local.dtype != "fp32"}
    assert set(ours.values()) == {4, 8}
    assert bits_by_layer(config) == ours  # Their mapping has added the names of heads to the config.


def test_a_local_config_that_matches_no_layer_is_an_error():
    with pytest.raises(ValueError, match=r"down_proj.*no such layer"):
        bits_by_layer(theirs.RTNConfig().set_local("down_proj", theirs.RTNConfig(bits=8)))


@pytest.mark.parametrize("method", ["GPTQ", "AWQ", "TEQ", "HQQ"])
def test_their_config_runs_its_method(method, tmp_path):
    text = None if method == "HQQ" else token_ids(4).tolist()
    INCQuantizer(tiny_model("llama")).quantize(getattr(theirs, f"{method}Config")(), tmp_path, text)
    layers = INCModelForCausalLM.from_pretrained(tmp_path).quantization_report.layers
    assert {layer.method for layer in layers if layer.method} == {method.lower()}
