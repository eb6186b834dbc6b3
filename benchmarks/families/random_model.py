"""Saves a large 4-bit model of random weights, for the price of rounding one matrix of each size."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from optimum.intel.neural_compressor import INCWeightQuantizationConfig, convert_to_quantized_model

RANDOM_ROWS = 1024  # A matrix repeats so many, since drawing billions of numbers takes longer than rounding them.


def four_bits() -> INCWeightQuantizationConfig:
    return INCWeightQuantizationConfig(bits=4, group_size=64, quant_method="rtn")


def write_random_model(config: Any, folder: Path) -> None:
    """The folder holds every layer's own copy, so a step reads as many bytes as the real model's does."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    head = model.get_output_embeddings()
    layers = [module for module in model.modules() if isinstance(module, nn.Linear) and module is not head]
    _share_random_weights(layers)
    for module in model.modules():
        if isinstance(module, nn.Embedding) or (module is head and not config.tie_word_embeddings):
            _share_random_weights([module])
    model.tie_weights()
    model.initialize_weights()
    convert_to_quantized_model(model.eval(), four_bits())
    for layer in layers:
        layer.weight = copy.deepcopy(layer.weight)
    nn.Module.float(model).save_pretrained(folder)  # What is not rounded runs in float32.


def _share_random_weights(modules: list[Any]) -> None:
    """Modules of one size get the same weight, which is then rounded once, as any tied weight is."""
    weights = {}
    for module in modules:
        if (shape := module.weight.shape) not in weights:
            rows = (torch.randn(RANDOM_ROWS, shape[1]) / shape[1] ** 0.5).bfloat16()
            weights[shape] = nn.Parameter(rows.repeat(-(-shape[0] // RANDOM_ROWS), 1)[: shape[0]], requires_grad=False)
            vars(weights[shape])["_is_hf_initialized"] = True
        module.weight = weights[shape]
