"""The KL that each layer's rounding adds, estimated for all layers by one backward pass a window.

With g the gradient, at a layer's output, of the log-likelihood of tokens drawn from the reference, and d the change
that the quantized weight makes to that output, the second-order term of a window's KL is half the expectation of
(Σ g·d)², summed over its tokens and channels. One draw of that is far too noisy. But each output channel is rounded on
its own, so products of two channels average to nothing, and each channel's sum is squared alone. Squaring each token's
sum instead would miss the error that tokens share, which attention adds up: most of it, in a projection of values.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from tqdm.auto import tqdm

from ..kernels.matrix import Matrix
from ..nn.layers import find_holder, parameters_with_names, run_experts_one_by_one
from ..nn.tensor import MatrixTensor
from ..notices import say_once
from .divergence import first_scored
from .folding import FoldedScales, fit_scales

WINDOWS = 4
SEED = 0


@dataclass(frozen=True)
class LayerCost:
    name: str
    scheme: str
    kl: float
    share: float  # Of the sum over all layers.


class ComparedMatrix(Matrix):
    """Runs as the float weight. The backward pass adds its channels' squares to `total`."""

    def __init__(self, values: torch.Tensor, quantized: Matrix, scales: FoldedScales, anchor: torch.Tensor) -> None:
        self.values, self.quantized, self.scales, self.anchor = values, quantized, scales, anchor
        self.outputs, self.inputs = values.shape
        self.total = 0.0

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        inputs = x.detach()

        def change() -> torch.Tensor:
            return F.linear(inputs.float(), self.scales.remove(self.quantized.dequantize()).sub_(self.values))

        return self._watch(F.linear(x, self.values, bias), change)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        return self._watch(
            self.values[ids], lambda: self.scales.remove(self.quantized.rows(ids), ids) - self.values[ids]
        )

    def dequantize(self) -> torch.Tensor:
        return self.values.float()

    def _watch(self, output: torch.Tensor, change: Callable[[], torch.Tensor]) -> torch.Tensor:
        """`change` is computed only when its gradient arrives, so one layer's is in memory at a time."""

        def add(gradient: torch.Tensor) -> None:
            self.total += change().mul_(gradient).reshape(-1, gradient.shape[-1]).sum(0).square().sum().item()

        output = output + self.anchor
        if output.requires_grad:
            output.register_hook(add)
        return output


def estimate_layer_costs(model: Any, reference: Any, windows: list[torch.Tensor]) -> list[LayerCost]:
    """In the model's order, on the positions that `measure_divergence` scores. Fused experts count as one layer."""
    # Every layer adds this zero to its output. Its gradient needs all of theirs, and no parameter's.
    anchor = torch.zeros((), requires_grad=True)
    layers = list(_compared_layers(model, reference, anchor))
    if not layers:
        return []
    run_experts_one_by_one(reference)
    generator, tokens = torch.Generator().manual_seed(SEED), 0
    with _holding(reference, layers), torch.enable_grad():
        for window in tqdm(windows[:WINDOWS], desc="Weighing layers", unit="window", leave=False):
            tokens += _backward(reference, window, anchor, generator)
    costs = [sum(matrix.total for matrix in weight.matrices) / (2 * tokens) for _, weight in layers]
    total = sum(costs)
    return [
        LayerCost(_layer_name(names), _scheme(weight), cost, cost / total if total else 0.0)
        for (names, weight), cost in zip(layers, costs, strict=True)
    ]


def _backward(reference: Any, window: torch.Tensor, anchor: torch.Tensor, generator: torch.Generator) -> int:
    """Returns how many positions were scored."""
    logits = reference(window[None], attention_mask=torch.ones_like(window)[None], use_cache=False).logits
    logits = logits[0, first_scored(window) : -1].float()
    drawn = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)[:, 0]
    torch.autograd.grad(F.cross_entropy(logits, drawn, reduction="sum"), anchor)
    return len(drawn)


def _compared_layers(model: Any, reference: Any, anchor: torch.Tensor) -> Iterator[tuple[list[str], Any]]:
    originals, unlike = dict(reference.named_parameters(remove_duplicate=False)), []
    for weight, names in parameters_with_names(model):
        if not isinstance(weight, MatrixTensor):
            continue
        fits = all(name in originals and originals[name].shape == weight.shape for name in names)
        if fits and (compared := _compare(weight, originals[names[0]].detach(), anchor)) is not None:
            yield names, compared
        else:
            unlike.append(_layer_name(names))
    if unlike:
        say_once(
            f"No cost is estimated for {len(unlike)} of the layers, such as {unlike[0]}: "
            "their weights are not the reference's, rounded and rescaled."
        )


def _compare(weight: MatrixTensor, original: torch.Tensor, anchor: torch.Tensor) -> MatrixTensor | None:
    floats = original.mT if weight.transposed else original
    matrices = []
    for matrix, values in zip(weight.matrices, floats if weight.stacked else [floats], strict=True):
        if (scales := fit_scales(matrix.dequantize(), values.float())) is None:
            return None
        matrices.append(ComparedMatrix(values, matrix, scales, anchor))
    return MatrixTensor(matrices, original.dtype, weight.transposed, weight.stacked)


@contextmanager
def _holding(reference: Any, layers: list[tuple[list[str], Any]]) -> Iterator[None]:
    originals = {name: reference.get_parameter(name) for names, _ in layers for name in names}
    try:
        for names, weight in layers:
            for name in names:
                setattr(*find_holder(reference, name), nn.Parameter(weight, requires_grad=False))
        yield
    finally:
        for name, parameter in originals.items():
            setattr(*find_holder(reference, name), parameter)


def _layer_name(names: list[str]) -> str:
    return names[0].removesuffix(".weight")


def _scheme(weight: Any) -> str:
    return str(weight.matrices[0].quantized.scheme)
