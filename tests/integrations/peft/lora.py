"""Adapters that have learnt something, without the training."""

import torch
from peft import LoraConfig, get_peft_model

from optimum.intel.neural_compressor.nn.tensor import MatrixTensor


def lora(**options):
    return LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options)


@torch.no_grad()
def nudged(model, size=0.05):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            change = size * torch.randn(parameter.shape, generator=generator) / (1 + 4 * ("to_save" in name))
            parameter += change.to(parameter.device)
    return model.eval()


def adapted(model, size=0.05, **options):
    torch.manual_seed(0)
    return nudged(get_peft_model(model, lora(**options)), size)


def packed_bits(model):
    named = model.named_parameters(remove_duplicate=False)
    return {name: weight.matrices[0].scheme.bits for name, weight in named if isinstance(weight, MatrixTensor)}
