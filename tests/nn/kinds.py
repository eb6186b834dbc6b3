"""One small layer for each way in which a weight is held."""

from dataclasses import replace

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from optimum.intel.neural_compressor.kernels.backends import pack
from optimum.intel.neural_compressor.nn.layers import install
from optimum.intel.neural_compressor.nn.tensor import MatrixTensor
from optimum.intel.neural_compressor.weight import InputScales, Rounding, Scheme
from tests.kernels.test_sparse import ROW, pruned
from tests.weights import random_weight

OUTPUTS, INPUTS = 32, 64
KINDS = ["linear", "transposed", "table", "experts", "ordered", "scaled", "static", "sparse", "convolution"]


class Experts(nn.Module):
    def forward(self, x):
        return nn.functional.linear(x, self.weight[0]) + x @ self.weight[1].T


def layer_of(kind, seed=0):
    """The layer, and an input for it."""
    torch.manual_seed(seed)
    grouped, rows = (random_weight(scheme, OUTPUTS, INPUTS, seed=seed) for scheme in (Scheme(4, 32, False), ROW))
    layer, x, multipliers = nn.Linear(INPUTS, OUTPUTS), torch.randn(3, INPUTS), torch.rand(INPUTS) + 0.5
    matrices, form = [pack(grouped)], {}
    match kind:
        case "transposed":
            layer, form = Conv1D(OUTPUTS, INPUTS), {"transposed": True}
        case "table":
            layer, x, matrices = nn.Embedding(OUTPUTS, INPUTS), torch.tensor([3, 1, 4]), [pack(grouped, is_table=True)]
        case "experts":
            layer, form = Experts(), {"stacked": True}
            matrices.append(pack(replace(grouped, scales=2 * grouped.scales)))
        case "ordered":
            matrices = [pack(replace(grouped, input_order=torch.randperm(INPUTS).int()))]
        case "scaled":
            matrices = [pack(replace(grouped, input_scales=InputScales(multipliers)))]
        case "static":
            matrices = [pack(replace(rows, input_scales=InputScales(multipliers, 0.04, 3)), rounding=Rounding.STATIC)]
        case "sparse":
            matrices = [pack(pruned(OUTPUTS, INPUTS, 0.1 + seed / 10), rounding=Rounding.TOKEN)]
        case "convolution":
            layer, x, form = nn.Conv2d(INPUTS // 4, OUTPUTS, 2), torch.randn(3, INPUTS // 4, 4, 4), {"window": (2, 2)}
            matrices = [pack(rows, rounding=Rounding.TOKEN, convolves=True)]
    install(MatrixTensor(matrices, torch.float32, **form), [(layer, "weight")])
    return layer.requires_grad_(False), x
