"""Layers that are given the same tensor. They share their statistics and their rounding."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ...algorithms import smoothing
from ...algorithms.activations import output_error, static_grid
from ...algorithms.observers import Extremes, Histogram, Sample
from ...algorithms.rtn import round_to_nearest
from ...checkpoint.report import LayerRecord
from ...configuration.op_rules import LayerSettings
from ...weight import WHOLE_ROW, InputScales, QuantizedWeight, Rounding, Scheme, is_finite
from ..checks import naming
from ..model.targets import Target

STATIC_WORDS = "static inputs"
WORDS = {
    Rounding.STATIC: STATIC_WORDS,
    Rounding.TOKEN: "dynamic inputs",
    Rounding.ONCE: "dynamic inputs in blocks",
    Rounding.NONE: "float inputs",
}
JUDGED_OUTPUTS = 256

# How a group computes. None is in float.
Level = Rounding | None


@dataclass(frozen=True)
class Fit:
    scales: InputScales
    alpha: float | None
    error: float  # See `output_error`.


class InputGroup:
    def __init__(self, target: Target, settings: LayerSettings, ladder: list[Level], scale_dtype: torch.dtype) -> None:
        """`ladder` has the levels that it may take, from the fastest to the most precise. The first is the current."""
        self.targets, self.settings, self.ladder, self.scale_dtype = [target], settings, ladder, scale_dtype
        self.alphas: tuple[float | None, ...] = (None,)
        self.note: str | None = None
        self.width = target.weight.shape[1] if target.window else target.inputs
        # Choices are made on one half of the data and judged on the other, where ranges that are too tight will clip.
        self.extremes, self.half, self.sample = Extremes(self.width), Extremes(self.width), Sample(self.width)
        self.seen, self.largest_norm = 0, 0.0
        self.histogram: Histogram | None = None
        self._fits: dict[Rounding, Fit] = {}
        self._installed: tuple[Level] | None = None

    @property
    def level(self) -> Level:
        return self.ladder[0]

    @property
    def is_reached(self) -> bool:
        return len(self.sample.rows) > 0

    @property
    def observer(self) -> str:
        return self.settings.activation.algorithm or "minmax"

    def raise_level(self, note: str) -> None:
        self.ladder, self.note = self.ladder[1:], note

    def observe(self, rows: torch.Tensor) -> None:
        self.extremes.add(rows)
        if not is_finite(self.extremes.magnitudes()):
            raise ValueError(f"{self.targets[0].name} was given NaN or infinity: check the calibration data.")
        # The halves take turns, in ever longer stretches: they hold different samples, however those are batched.
        numbers = torch.arange(self.seen, self.seen + len(rows), dtype=torch.float64) + 1
        is_judged = (2 * numbers.log2()).long() % 2 == 0
        for part, keeper in ((rows[~is_judged], self.half), (rows[is_judged], self.sample)):
            if len(part):
                keeper.add(part)
        self.seen += len(rows)
        self.largest_norm = max(self.largest_norm, float(rows.norm(dim=1).max()))

    def count(self, rows: torch.Tensor) -> None:
        """Into the histogram, as the layer will see them. If they are smoothed, all must have been observed before."""
        multipliers = None if self.alphas == (None,) else self._smoothed(Rounding.STATIC).scales.multipliers
        assert self.histogram
        self.histogram.add(rows if multipliers is None else rows * multipliers)

    def fit(self, rounding: Rounding) -> Fit:
        fit = self._smoothed(rounding)
        if rounding != Rounding.STATIC or not self.histogram:
            return fit
        span = self.histogram.kl_range() if self.observer == "kl" else self.histogram.percentile_range()
        scales = InputScales(fit.scales.multipliers, *static_grid(*span, self.settings.activation.scheme == "sym"))
        return Fit(scales, fit.alpha, output_error(self.sample.rows, self._judged_weight(), rounding, scales))

    def _smoothed(self, rounding: Rounding) -> Fit:
        """With the best multipliers for the whole range."""
        if rounding in self._fits:
            return self._fits[rounding]
        weight = self._judged_weight()
        # Without inputs to go by, any that are even show the error of the weights.
        rows = self.sample.rows if self.is_reached else torch.eye(min(self.width, JUDGED_OUTPUTS), self.width)

        smooths = rounding.is_whole and self.is_reached and self.alphas != (None,)
        matrices = (target.floats()[0].reshape(-1, self.width) for target in self.targets)
        columns = torch.stack([matrix.abs().amax(0) for matrix in matrices]).amax(0).cpu() if smooths else None

        def scales_of(extremes: Extremes, alpha: float | None) -> InputScales:
            multipliers = None
            if alpha is not None and columns is not None:
                multipliers = smoothing.multipliers(extremes.magnitudes(), columns.float(), alpha)
            if rounding != Rounding.STATIC:
                return InputScales(multipliers)
            symmetric = self.settings.activation.scheme == "sym"
            return InputScales(multipliers, *static_grid(*extremes.range(multipliers), symmetric))

        half = self.half if self.half.magnitudes().any() else self.extremes
        alphas = self.alphas if smooths else (None,)
        errors = {alpha: output_error(rows, weight, rounding, scales_of(half, alpha)) for alpha in alphas}
        best = min(errors, key=errors.__getitem__)
        return self._fits.setdefault(rounding, Fit(scales_of(self.extremes, best), best, errors[best]))

    def _judged_weight(self) -> torch.Tensor:
        """Some outputs of each layer. Each tap of a convolution counts as an output of its own."""
        matrices = [target.floats()[0].reshape(-1, self.width) for target in self.targets]
        return torch.cat([rows[:: -(-len(rows) * len(matrices) // JUDGED_OUTPUTS)].float() for rows in matrices]).cpu()

    def install(self, level: Level, dtype: torch.dtype | None) -> None:
        """Makes the layers compute at `level`, in `dtype` or else the type that they had."""
        if self._installed == (level,):
            return
        scales = self.fit(level).scales if level is not None and level.is_whole else InputScales()
        for target in self.targets:
            if level is None:
                target.release(dtype or target.weight.dtype)
                continue
            with naming(target):
                weights = (self._rounded(values, scales.to(target.device)) for values in target.floats())
                target.hold([target.pack(weight, level) for weight in weights], dtype or target.weight.dtype)
        self._installed = (level,)

    @property
    def scheme(self) -> Scheme:
        return Scheme(8, WHOLE_ROW, self.settings.weight.scheme != "asym")

    def _rounded(self, values: torch.Tensor, scales: InputScales) -> QuantizedWeight:
        if scales.multipliers is not None:
            for_each_tap = scales.multipliers.repeat(values.shape[1] // self.width)
            scales, values = replace(scales, multipliers=for_each_tap), values / for_each_tap
        is_per_tensor = self.settings.weight.granularity == "per_tensor"
        weight = round_to_nearest(values.reshape(1, -1) if is_per_tensor else values, self.scheme, self.scale_dtype)
        if is_per_tensor:
            parts = weight.scales, weight.zero_points
            grid: Any = (None if part is None else part.repeat(len(values), 1) for part in parts)
            weight = QuantizedWeight.from_codes(self.scheme, weight.codes().view(values.shape), *grid)
        return replace(weight, input_scales=scales)

    def record(self, target: Target) -> LayerRecord:
        if (level := self.level) is None:
            return LayerRecord(target.name, note=self.note)
        if target.is_table and not target.is_head:
            return LayerRecord(target.name, str(self.scheme), "rtn", self.note)
        steps = [self.observer if level == Rounding.STATIC else "rtn"]
        if level.is_whole and (alpha := self.fit(level).alpha) is not None:
            steps.insert(0, f"SmoothQuant at {alpha:g}")
        return LayerRecord(target.name, f"{self.scheme}, {WORDS[level]}", " and ".join(steps), self.note)
