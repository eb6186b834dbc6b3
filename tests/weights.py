"""Random packed weights, and products to try them on."""

import random

import torch

from optimum.intel.neural_compressor.weight import BITS, FLOAT_TYPES, QuantizedWeight, Scheme


def random_weight(scheme, outputs, inputs, scale_dtype=torch.float16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shape = (outputs, scheme.groups(inputs))
    codes, zeros = (torch.randint(2**scheme.bits, size, generator=generator) for size in ((outputs, inputs), shape))
    return QuantizedWeight.from_codes(
        scheme, codes, torch.randn(shape, generator=generator).to(scale_dtype) / 50, zeros
    )


def random_case(seed):
    choose = random.Random(seed)
    group = choose.choice([8, 16, 32, 64, 96, 128, 640, -1])
    inputs = (
        choose.choice([1, 7, 67, 576, 1100]) if group == -1 else group * choose.choice([1, 2, 3, 9, 1 + 1200 // group])
    )
    scheme = Scheme(BITS[seed % len(BITS)], group, choose.random() < 0.5)
    weight = random_weight(scheme, choose.choice([1, 2, 31, 32, 33, 100]), inputs, choose.choice(FLOAT_TYPES), seed)
    rows = choose.choice([1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 16, 40, *[270] * (inputs < 600)])
    torch.manual_seed(seed)
    return weight, torch.randn(rows, inputs) * torch.rand(inputs) ** -0.5, torch.randn(weight.outputs)
