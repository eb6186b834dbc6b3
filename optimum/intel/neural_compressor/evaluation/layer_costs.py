"""The KL that each layer's rounding adds, estimated for all layers by one backward pass a window.

With g the gradient, at a layer's output, of the log-likelihood of tokens drawn from the reference, and d the change
that the quantized weight makes to that output, the second-order term of a window's KL is half the expectation of
(Σ g·d)², summed over its tokens and channels. One draw of that is far too noisy. But each output channel is rounded on
its own, so products of two channels average to nothing, and each channel's sum is squared alone. Squaring each token's
sum instead would miss the error that tokens share, which attention adds up: most of it, in a projection of values.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from ..kernels.matrix import Matrix
from ..nn.layers import find_holder, parameters_with_names, run_experts_one_by_one, set_tied
from ..nn.observed import ObservedMatrix
from ..nn.tensor import MatrixTensor
from ..notices import say_once
from .divergence import first_scored
from .fisher import backpropagate
from .folding import FoldedScales, fit_scales

WINDOWS = 4


@dataclass(frozen=True)
class LayerCost:
    name: str
    scheme: str
    kl: float
    share: float  # Of the sum over all layers.


class ComparedMatrix(ObservedMatrix):
    """Runs as the float weight. The backward pass adds its channels' squares to `total`."""

    def __init__(self, values: torch.Tensor, quantized: Matrix, scales: FoldedScales) -> None:
        super().__init__(lambda: values, quantized.outputs, quantized.inputs, values.device)
        self.quantized, self.scales, self.total = quantized, scales, 0.0

    def add_product(self, x: torch.Tensor, of_outputs: torch.Tensor, of_inputs: torch.Tensor) -> None:
        self._add(x @ self.scales.remove(self.quantized.dequantize()).sub_(self.read()).T, of_outputs)

    def add_lookup(self, ids: torch.Tensor, of_rows: torch.Tensor) -> None:
        self._add(self.scales.remove(self.quantized.rows(ids), ids) - self.read()[ids], of_rows)

    def _add(self, change: torch.Tensor, gradient: torch.Tensor) -> None:
        self.total += change.mul_(gradient).sum(0).square().sum().item()


def estimate_layer_costs(model: Any, reference: Any, windows: list[torch.Tensor]) -> list[LayerCost]:
    """In the model's order, on the positions that `measure_divergence` scores. Fused experts count as one layer."""
    if not (layers := list(_compared_layers(model, reference))):
        return []
    run_experts_one_by_one(reference)
    observers, tokens = {matrix: matrix for _, weight in layers for matrix in weight.matrices}, 0
    with _holding(reference, layers):
        for seed, window in enumerate(tqdm(windows[:WINDOWS], desc="Weighing layers", unit="window", leave=False)):
            inputs = {"input_ids": window[None], "attention_mask": torch.ones_like(window)[None], "use_cache": False}
            backpropagate(reference, inputs, observers, seed, scored := slice(first_scored(window), -1))
            tokens += len(window[scored])
    costs = [sum(matrix.total for matrix in weight.matrices) / (2 * tokens) for _, weight in layers]
    total = sum(costs)
    return [
        LayerCost(_layer_name(names), str(weight.matrices[0].quantized.scheme), cost, cost / total if total else 0.0)
        for (names, weight), cost in zip(layers, costs, strict=True)
    ]


def _compared_layers(model: Any, reference: Any) -> Iterator[tuple[list[str], Any]]:
    originals, unlike = dict(reference.named_parameters(remove_duplicate=False)), []
    for weight, names in parameters_with_names(model):
        if not isinstance(weight, MatrixTensor):
            continue
        fits = all(name in originals and originals[name].shape == weight.shape for name in names)
        if fits and (compared := _compare(weight, originals[names[0]].detach())) is not None:
            yield names, compared
        else:
            unlike.append(_layer_name(names))
    if unlike:
        say_once(
            f"No cost is estimated for {len(unlike)} of the layers, such as {unlike[0]}: "
            "their weights are not the reference's, rounded and rescaled."
        )


def _compare(weight: MatrixTensor, original: torch.Tensor) -> MatrixTensor | None:
    floats = original.mT if weight.transposed else original
    matrices = []
    for matrix, values in zip(weight.matrices, floats if weight.stacked else [floats], strict=True):
        if (scales := fit_scales(matrix.dequantize(), values.float())) is None:
            return None
        matrices.append(ComparedMatrix(values, matrix, scales))
    return MatrixTensor(matrices, original.dtype, weight.transposed, weight.stacked)


@contextmanager
def _holding(reference: Any, layers: list[tuple[list[str], Any]]) -> Iterator[None]:
    originals = {name: reference.get_parameter(name) for names, _ in layers for name in names}
    try:
        for names, weight in layers:
            set_tied(reference, names, nn.Parameter(weight, requires_grad=False))
        yield
    finally:
        for name, parameter in originals.items():
            setattr(*find_holder(reference, name), parameter)


def _layer_name(names: list[str]) -> str:
    return names[0].removesuffix(".weight")
