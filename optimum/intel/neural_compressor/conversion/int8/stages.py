"""The stages of the pipeline for int8 weights and activations."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import nn

from ...checkpoint.report import LayerRecord, Report
from ...configuration.criteria import AccuracyCriterion, TuningCriterion
from ...configuration.int8_spec import Int8Spec
from ...weight import Rounding
from ..checks import check_some_left
from ..model.probe import is_causal
from ..model.state import cast
from ..model.targets import Target, find_targets
from ..offload.device import DeviceOffload
from .choice import avoid_ruin, layer_settings, make_group, mark_float
from .input_group import InputGroup
from .observe import observe
from .sinks import spare_unstable_sinks
from .tuning import Tuner

ModelFunction = Callable[[Any], Any]


class Int8Stages:
    def __init__(
        self,
        model: nn.Module,
        spec: Int8Spec,
        offload: DeviceOffload,
        report: Report,
        dtype: torch.dtype | None,
        calibrate: ModelFunction | None,
        evaluate: ModelFunction | None,
    ) -> None:
        _check_needs(spec, calibrate is not None, evaluate is not None)
        self.model, self.spec, self.offload, self.report, self.dtype = model, spec, offload, report, dtype
        self.run_data, self.evaluate = calibrate, evaluate
        self.targets = find_targets(model, not is_causal(model), offload)
        self.settings = layer_settings(model, self.targets, spec)
        mark_float(model, self.settings)

    def calibrate(self, chosen: list[Target], inputs: dict[str, Any] | None) -> None:
        model, spec, causal = self.model, self.spec, is_causal(self.model)
        # Dynamic is the faster of the two in a causal model, since it runs natively.
        static = (self.run_data is not None and not causal) if spec.static is None else spec.static
        groups = [make_group(target, self.settings[target], spec, static, causal) for target in chosen]
        examples = inputs if spec.example_inputs is None else spec.example_inputs
        runs = [self.run_data] if self.run_data else []
        if examples is not None and (spec.example_inputs is not None or not runs):
            runs.insert(0, partial(_call, send_to_device(examples, self.offload.device)))
        groups = observe(model, groups, lambda model: [run(model) for run in runs])
        self.groups = spare_unstable_sinks(model, _usable(groups, model, self.run_data is not None), inputs)
        for group in self.groups:
            avoid_ruin(group)
            if not runs and group.level == Rounding.TOKEN:
                group.note = "not probed for outliers: give example_inputs"

    def install(self) -> dict[Target, LayerRecord]:
        model, groups, dtype = self.model, self.groups, self.dtype
        weights = {id(target.weight) for group in groups for target in group.targets}
        cast(model, dtype, self.offload.device if self.evaluate else None, keep=weights)
        if self.evaluate:
            self.report.trials = Tuner(model, groups, self.spec, self.evaluate, self.run_data, dtype).tune()
        for group in groups:
            group.install(group.level, dtype)
        cast(model, None, self.offload.home)
        self.report.calibration_samples = getattr(self.run_data, "samples", 0)
        return {target: group.record(target) for group in groups for target in group.targets}


def _check_needs(spec: Int8Spec, has_data: bool, has_score: bool) -> None:
    if not has_data and (spec.static or spec.alphas or spec.max_samples):
        needs = "Static quantization" if spec.static else "smooth_quant" if spec.alphas else "calibration_sampling_size"
        raise ValueError(
            f"{needs} needs data: give INCQuantizer a calibration_dataset or a calibration_fn."
            + " approach='dynamic' needs none." * bool(spec.static)
        )
    tunes = spec.accuracy != AccuracyCriterion() or spec.tuning != TuningCriterion() or spec.conservative
    if tunes and not has_score:
        raise ValueError(
            "accuracy_criterion, tuning_criterion and quant_level would have no effect: give INCQuantizer an eval_fn."
        )


def _call(inputs: Any, module: nn.Module) -> None:
    if isinstance(inputs, Mapping):
        module(**inputs)
    else:
        module(*inputs if isinstance(inputs, list | tuple) else [inputs])


def _usable(groups: list[InputGroup], module: nn.Module, needs_data: bool) -> list[InputGroup]:
    """Without the weights that the data showed to be used in a way that has no kernel."""
    if needs_data and not any(group.is_reached for group in groups):
        raise ValueError(
            "Calibration ran no layer. calibration_fn must run the model that it is given, which is a copy."
        )
    for group in groups:
        for target in group.targets:
            target.why_float = target.why_no_kernel()
        group.targets = [target for target in group.targets if not target.why_float]
    check_some_left(module, groups := [group for group in groups if group.targets])
    return groups
