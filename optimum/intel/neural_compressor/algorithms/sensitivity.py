"""What rounding one matrix costs a model's output, to second order.

An error in weight (r, i) costs its square times the sum over tokens of (input i times output r's gradient) squared.
That table is kept as the product of a vector over outputs and one over inputs.
"""

import torch

from ..weight import Rounding, Scheme
from .gptq import by_activity, factor
from .grid import row_slices
from .hessian import Hessian, capped

# The kernels round activations in blocks of at most this many inputs.
ACTIVATION_BLOCKS = (32, 64)
# How far inputs can cancel each other's errors is measured on this many. Few tokens reach an expert: it gets a guess.
SAMPLED_INPUTS, UNMEASURED_GAIN = 512, 2.0
DAMPING = 0.01


class Sensitivity:
    def __init__(self, outputs: int, inputs: int, is_calibrated: bool, is_expert: bool, device: torch.device) -> None:
        self.is_calibrated, self.stride = is_calibrated, -(-inputs // SAMPLED_INPUTS)
        self.hessian = Hessian(-(-inputs // self.stride), device) if is_calibrated and not is_expert else None
        # On the CPU, since not every GPU has float64.
        self.sums = torch.zeros(2 * (outputs + inputs) + len(ACTIVATION_BLOCKS), dtype=torch.float64)
        *tables, self.activations = self.sums.split([outputs, inputs] * 2 + [len(ACTIVATION_BLOCKS)])
        self.product, self.lookup = tables[:2], tables[2:]

    def add_product(self, x: torch.Tensor, of_outputs: torch.Tensor, of_inputs: torch.Tensor) -> None:
        """Inputs and gradients, each [tokens, width]."""
        if not len(x):
            return
        usual = capped(x)
        if self.hessian:
            self.hessian.add_as_given(usual[:, :: self.stride].contiguous())
        power, pull = usual.square(), of_outputs.square()
        self.product[0] += (power.sum(1) @ pull).cpu()
        self.product[1] += (pull.sum(1) @ power).cpu()
        for index, size in enumerate(ACTIVATION_BLOCKS):
            peaks, pulls = (
                torch.nn.functional.pad(values, (0, -x.shape[1] % size)).unflatten(1, (-1, size))
                for values in (x.abs(), of_inputs.square())
            )
            self.activations[index] += ((peaks.amax(-1) / 127).square() / 12 * pulls.sum(-1)).sum().cpu()

    def add_lookup(self, ids: torch.Tensor, of_rows: torch.Tensor) -> None:
        self.lookup[0].index_add_(0, ids.cpu(), of_rows.square().sum(1).cpu().double())
        self.lookup[1] += of_rows.square().sum(0).cpu()

    def costs(self, weight: torch.Tensor, schemes: list[Scheme], rounding: Rounding) -> list[float]:
        """Twice the KL that each scheme adds, summed over the tokens."""
        spans: dict[tuple[int, bool], float] = {}
        costs, gain = [], self._gain()
        for scheme in schemes:
            if (key := (scheme.group_size, scheme.symmetric)) not in spans:
                spans[key] = self._squared_spans(weight, scheme, gain)
            cost = spans[key] / (scheme.max_code + 0.5 * scheme.symmetric) ** 2 / 12
            is_wide = weight.shape[1] // scheme.groups(weight.shape[1]) % ACTIVATION_BLOCKS[1] == 0
            costs.append(cost + (float(self.activations[int(is_wide)]) if rounding == Rounding.ONCE else 0))
        return costs

    def _gain(self) -> float:
        """By how much calibration will divide a product's error."""
        if not (self.hessian and self.hessian.lower.any()):
            return UNMEASURED_GAIN if self.is_calibrated else 1
        matrix = self.hessian.matrix()
        _, left = factor(matrix.div_(matrix.diagonal().mean()), by_activity(matrix), DAMPING)
        return float(matrix.trace() / left.sum())

    def _squared_spans(self, weight: torch.Tensor, scheme: Scheme, gain: float) -> float:
        groups = scheme.groups(weight.shape[1])
        extremes = [part.float().unflatten(1, (groups, -1)).aminmax(dim=-1) for part in row_slices(weight)]
        low, high = (torch.cat(side).cpu().double() for side in zip(*extremes, strict=True))
        spans = 2 * torch.maximum(high, -low) if scheme.symmetric else high.clamp(min=0) - low.clamp(max=0)
        total = 0.0
        for (rows, columns), share in ((self.product, 1 / gain), (self.lookup, 1)):
            if rows.sum() > 0:
                # Few tokens reach some rows, such as those of rare words, and other text will.
                rows = (rows + rows.mean()) / (2 * rows.sum())
                total += share * float(rows @ spans.square() @ columns.view(groups, -1).sum(1))
        return total
