"""Zero points as each release of each tool writes them in version 1 of GPTQ."""

from types import SimpleNamespace

import pytest
import torch

from optimum.intel.neural_compressor.checkpoint.pickles import UnsupportedFile
from tests.checkpoint.foreign.test_layers import gptq_tensors, packed, read

OLD_3_BITS = [
    0b00100100100100100100100100100100,
    0b10010010010010010010010010010010,
    0b01001001001001001001001001001001,
]


def layer_of(bits, symmetric=False, lowest_zero=0):
    generator = torch.Generator().manual_seed(bits)
    layer = SimpleNamespace(bits=bits, group_size=32, symmetric=symmetric, outputs=96, inputs=64)
    layer.codes = torch.randint(2**bits, (96, 64), generator=generator)
    layer.zeros = torch.randint(lowest_zero, 2**bits, (96, 2), generator=generator)
    layer.zeros[5, 0] = lowest_zero
    if symmetric:
        layer.zeros.fill_(2 ** (bits - 1))
    layer.scales, layer.group_of = torch.ones(96, 2), torch.arange(64) // 32
    layer.values = (layer.codes - layer.zeros[:, layer.group_of]).float()
    return layer


def less_one_by_word(words, bits):
    constants = OLD_3_BITS if bits == 3 else [sum(1 << shift for shift in range(0, 32, bits))]
    return (words - torch.tensor(constants).repeat(words.shape[1] // len(constants))).int()


def less_one_by_field(words, bits):
    numbers = [sum((word & 0xFFFFFFFF) << 32 * at for at, word in enumerate(row)) for row in words.tolist()]
    fields = [[number >> at & 2**bits - 1 for at in range(0, 32 * words.shape[1], bits)] for number in numbers]
    return packed((torch.tensor(fields) - 1) % 2**bits, bits)


def by_gptqmodel(layer, model_bits, written_by, named=None):
    release, tensors = tuple(map(int, written_by.split("."))), gptq_tensors(layer)
    bits = layer.bits if release >= (7, 3, 2) else model_bits
    shift = less_one_by_field if bits == 3 and release >= (7,) else less_one_by_word
    settings = {"quant_method": "gptq", "bits": model_bits, "dynamic": {"layer": {"bits": layer.bits}}}
    settings["meta"] = {"quantizer": ["optimum:1.24.0", f"gptqmodel:{named or written_by}"]}
    return read(layer, settings, tensors | {"qzeros": shift(tensors["qzeros"], bits)}).dequantize()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("release", ["0.9.10", "2.2.0", "6.0.3", "7.0.0", "7.3.1", "7.3.2", "7.10.0"])
def test_each_release_of_gptqmodel_is_read_exactly_at_any_mix_of_bits(release, symmetric):
    for bits in (2, 3, 4, 8):
        layer = layer_of(bits, symmetric)
        for model_bits in (2, 3, 4, 8):
            assert torch.equal(by_gptqmodel(layer, model_bits, release), layer.values), (bits, model_bits)


@pytest.mark.parametrize(("bits", "model_bits"), [(3, 3), (8, 4), (2, 4), (4, 3)])
def test_symmetric_zero_points_are_read_whatever_release_saved_them_again(bits, model_bits):
    layer = layer_of(bits, symmetric=True)
    for written_by, named in [("2.2.0", "7.6.0"), ("7.6.0", "2.2.0"), ("6.0.3", "6.1.0-dev"), ("7.0.0", "main")]:
        assert torch.equal(by_gptqmodel(layer, model_bits, written_by, named), layer.values)


@pytest.mark.parametrize("named", ["6.1.0-dev", "main"])
def test_an_unclear_release_is_refused_only_where_releases_differ(named):
    assert torch.equal(by_gptqmodel(layer := layer_of(4), 4, "6.0.3", named), layer.values)
    with pytest.raises(UnsupportedFile, match=r"meta\.quantizer"):
        by_gptqmodel(layer_of(3), 3, "6.0.3", named)


def test_the_zero_points_that_gptqmodel_1_8_never_wrote_are_missed():
    tensors = gptq_tensors(layer := layer_of(3, symmetric=True))
    tensors["qzeros"][:, 3:] = 0
    settings = {"quant_method": "gptq", "meta": {"quantizer": ["gptqmodel:1.9.0"]}}
    with pytest.raises(ValueError, match="only 32 of its outputs"):
        read(layer, settings, tensors | {"qzeros": less_one_by_word(tensors["qzeros"], 3)})


def test_symmetric_zero_points_that_were_shifted_twice_are_an_error():
    settings = {"quant_method": "gptq", "meta": {"quantizer": ["gptqmodel:1.2.0"]}}
    with pytest.raises(ValueError, match="zero points are all 7"):
        read(layer := layer_of(4, symmetric=True), settings, gptq_tensors(layer, less=2))


OWN_FORMAT = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(
    "settings", [OWN_FORMAT | {"autoround_version": "0.6.0"}, {"quant_method": "gptq", "autoround_version": "0.13.0"}]
)
def test_auto_round_borrows_for_a_zero_point_of_0(settings, bits):
    tensors = gptq_tensors(layer := layer_of(bits))
    weight = read(layer, settings, tensors | {"qzeros": less_one_by_word(tensors["qzeros"], bits)})
    assert torch.equal(weight.dequantize(), layer.values)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "gptq"},
        {"quant_method": "gptq", "meta": {"quantizer": ["optimum:1.24.0"]}},
        {"quant_method": "gptq", "autoround_version": "0.12.3"},
        OWN_FORMAT | {"autoround_version": "0.5.1"},
    ],
)
def test_a_tool_that_loses_the_neighbours_of_a_zero_point_of_0_is_refused_only_if_there_is_one(settings):
    tensors = gptq_tensors(layer := layer_of(4, lowest_zero=1), less=1)
    assert torch.equal(read(layer, settings, tensors).dequantize(), layer.values)
    tensors["qzeros"][0, 0] |= -1 << 20
    with pytest.raises(UnsupportedFile, match="zero points of 0"):
        read(layer, settings, tensors)
