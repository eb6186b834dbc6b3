"""Random layers in each format, packed here bit by bit, read back exactly."""

import random
from types import SimpleNamespace

import pytest
import torch

from optimum.intel.neural_compressor.checkpoint.foreign.experts import join_experts
from optimum.intel.neural_compressor.checkpoint.foreign.formats import Description
from optimum.intel.neural_compressor.checkpoint.foreign.layer import StoredLayer
from optimum.intel.neural_compressor.kernels.backends import pack
from optimum.intel.neural_compressor.weight import BITS, FLOAT_TYPES, Scheme
from tests.weights import random_weight


def random_layer(choose, widths, may_order=True, lowest_zero=0):
    torch.manual_seed(choose.randrange(2**30))
    bits, inputs, outputs = choose.choice(widths), choose.choice([32, 96, 160]), choose.choice([8, 24, 32])
    group_size, symmetric = choose.choice([-1, 8, 16, 32, 48, 64, 128]), choose.random() < 0.3
    group_of = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    group_of = group_of[torch.randperm(inputs)] if may_order and choose.random() < 0.5 else group_of
    shape = (outputs, int(group_of.max()) + 1)
    codes, zeros = torch.randint(2**bits, (outputs, inputs)), torch.randint(lowest_zero, 2**bits, shape)
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else zeros
    scales = torch.randn(shape).to(choose.choice(FLOAT_TYPES))
    values = (codes - zeros[:, group_of]) * scales.float()[:, group_of]
    return SimpleNamespace(**locals())


def packed(rows, bits, padded=False):
    per_word, words = 32 // bits, []
    for row in rows.tolist():
        starts = [at // per_word * 32 + at % per_word * bits if padded else at * bits for at in range(len(row))]
        number = sum(value << start for value, start in zip(row, starts, strict=True))
        words.append([number >> start & 0xFFFFFFFF for start in range(0, starts[-1] + bits, 32)])
    return torch.tensor(words).int()


def gptq_tensors(layer, less=0, padded=False):
    return {
        "qweight": packed(layer.codes, layer.bits, padded).T,
        "qzeros": packed((layer.zeros.T - less) % 2**layer.bits, layer.bits, padded),
        "scales": layer.scales.T,
        "g_idx": layer.group_of.int(),
    }


def gptq(choose):
    version = choose.choice(["gptq", "gptq_v2"])
    layer = random_layer(choose, (2, 3, 4, 8), lowest_zero=int(version == "gptq"))
    return layer, {"quant_method": "gptq", "checkpoint_format": version}, gptq_tensors(layer, int(version == "gptq"))


def gptqmodel(choose):
    layer = random_layer(choose, (2, 4, 8))
    tensors = gptq_tensors(layer)
    tensors["qzeros"] -= packed(torch.ones_like(layer.zeros.T), layer.bits)
    return layer, {"quant_method": "gptq", "meta": {"quantizer": ["gptqmodel:7.6.0"]}}, tensors


def awq(choose):
    layer = random_layer(choose, (4,), may_order=False)
    order = [first + at for first in range(0, layer.outputs, 8) for at in (0, 2, 4, 6, 1, 3, 5, 7)]
    tensors = {"qweight": packed(layer.codes[order].T, 4), "qzeros": packed(layer.zeros[order].T, 4)}
    return layer, {"quant_method": "awq"}, tensors | {"scales": layer.scales.T}


def auto_round(choose):
    layer = random_layer(choose, (2, 3, 4, 8), lowest_zero=(less := choose.randrange(2)))
    override = {"layer": {"bits": layer.bits, "group_size": layer.group_size}, "head": {"bits": 16}}
    settings = {"quant_method": "auto-round", "packing_format": "auto_round" + ":auto_gptq" * less}
    return layer, settings | {"bits": 4, "group_size": 32, "extra_config": override}, gptq_tensors(layer, less)


def neural_compressor(choose):
    layer = random_layer(choose, BITS)
    tensors = gptq_tensors(layer, less=1, padded=True)
    tensors["g_idx"] *= int(not torch.equal(layer.group_of, layer.group_of.sort().values))
    return layer, {"quant_method": choose.choice(["rtn", "gptq", "awq"]), "weight_dtype": "int4"}, tensors


def compressed_tensors(choose):
    layer, is_early = random_layer(choose, BITS), choose.random() < 0.5
    bits, tensors = layer.bits, {"weight_scale": layer.scales, "weight_g_idx": layer.group_of.int()}
    if choose.random() < 0.7:
        tensors |= {
            "weight_packed": packed(layer.codes, bits, is_early),
            "weight_shape": torch.tensor(layer.codes.shape),
        }
        zeros = packed(layer.zeros.T, bits, is_early).T
    else:
        tensors["weight"], zeros = ((each - 2 ** (bits - 1)).to(torch.int8) for each in (layer.codes, layer.zeros))
    weights = {"num_bits": bits, "symmetric": layer.symmetric, "group_size": layer.group_size}
    groups = {
        "all": {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "tensor"}},
        "one": {"targets": [choose.choice(["layer", "re:la"])], "weights": weights | {"strategy": "group"}},
    }
    settings = {"quant_method": "compressed-tensors", "config_groups": groups, "version": f"0.{18 - is_early}.0"}
    return layer, settings, tensors | ({} if layer.symmetric else {"weight_zero_point": zeros})


WRITERS = [gptq, gptqmodel, awq, auto_round, neural_compressor, compressed_tensors]
CHANGES = [
    lambda tensor: tensor[:-1],
    lambda tensor: torch.cat([tensor, tensor], dim=-1),
    lambda tensor: tensor[None],
    lambda tensor: tensor.flatten()[-1] + 1,
    lambda tensor: tensor.to(torch.int16),
    lambda tensor: torch.full(tensor.shape, torch.nan),
]


def read(layer, settings, tensors):
    settings = {"bits": layer.bits, "group_size": layer.group_size, "sym": layer.symmetric} | settings
    return Description(settings).format(tensors).read(StoredLayer("layer", tensors, layer.outputs, layer.inputs))


@pytest.mark.parametrize("write", WRITERS)
def test_a_random_layer_is_read_exactly(write):
    for seed in range(40):
        layer, settings, tensors = write(random.Random(seed))
        weight = read(layer, settings, tensors)
        assert torch.equal(pack(weight).dequantize(), layer.values), seed
        assert weight.scheme.symmetric == layer.symmetric and weight.scheme.bits == layer.bits, seed


@pytest.mark.parametrize("write", WRITERS)
def test_a_tensor_of_another_shape_or_type_is_an_error(write):
    for seed in range(6):
        layer, settings, tensors = write(random.Random(seed))
        for suffix, tensor in tensors.items():
            for change in CHANGES:
                with pytest.raises(ValueError):
                    read(layer, settings, tensors | {suffix: change(tensor)})


@pytest.mark.parametrize("write", [gptq, neural_compressor, compressed_tensors])
def test_an_input_in_the_wrong_group_or_in_none_is_an_error(write):
    for seed in range(20):
        layer, settings, tensors = write(choose := random.Random(seed))
        wrong = layer.group_of.int()
        wrong[choose.randrange(layer.inputs)] += choose.choice([-(2**31), -99, -1, 1, 99])
        with pytest.raises(ValueError, match="g_idx does not give"):
            read(layer, settings, tensors | {key: wrong for key in tensors if key.endswith("g_idx")})


def test_experts_that_differ_only_in_symmetry_are_joined_exactly():
    experts = [
        [random_weight(Scheme(4, 32, bool(at & side)), 8, 64, seed=at + side) for side in (1, 2)] for at in (1, 3)
    ]
    for parts, joined in zip(experts, join_experts(experts), strict=True):
        assert torch.equal(joined.dequantize(), torch.cat([part.dequantize() for part in parts]))
        assert not joined.scheme.symmetric
    with pytest.raises(ValueError, match="differ in bits"):
        join_experts([[random_weight(Scheme(bits, 32, True), 8, 64)] for bits in (4, 8)])
