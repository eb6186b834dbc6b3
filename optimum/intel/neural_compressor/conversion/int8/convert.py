"""From a float module to one with int8 weights and activations, in place."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import nn
from transformers import PreTrainedModel

from ...checkpoint.report import LayerRecord, Report
from ...configuration.criteria import AccuracyCriterion, TuningCriterion
from ...configuration.int8_spec import Int8Spec
from ...nn.layers import run_experts_one_by_one
from ...weight import Rounding
from ..checks import check_float_weights
from ..model.probe import probe
from ..model.state import Snapshot, cast, give_own_config, relocate, undone_on_error
from ..model.targets import Target, find_targets
from ..offload.device import DeviceOffload
from .choice import avoid_ruin, is_causal, make_group, read_settings
from .input_group import InputGroup
from .observe import observe
from .sinks import spare_unstable_sinks
from .tuning import Tuner

ModelFunction = Callable[[Any], Any]


@torch.no_grad()
def quantize_int8(
    module: nn.Module,
    spec: Int8Spec,
    calibrate: ModelFunction | None = None,
    evaluate: ModelFunction | None = None,
    dtype: torch.dtype | None = None,
) -> Report:
    """`calibrate(module)` runs data through it, perhaps twice. `evaluate(module)` scores it, and turns tuning on.

    What stays float ends as `dtype`, if given. After an error or Ctrl-C the module is as it was.
    """
    check_request(spec, calibrate is not None, evaluate is not None)
    check_float_weights(module)
    causal = is_causal(module)
    # Dynamic is the faster of the two in a causal model, since it runs natively.
    static = (calibrate is not None and not causal) if spec.static is None else spec.static
    offload = DeviceOffload.for_model(module, spec.device)
    targets = find_targets(module, not causal, offload)
    settings = read_settings(module, targets, spec)
    report = Report(float_bytes=sum(parameter.nbytes for parameter in module.parameters()))

    with undone_on_error(module):
        module.eval()
        if isinstance(module, PreTrainedModel):
            give_own_config(module)
        run_experts_one_by_one(module)
        float_state = Snapshot(module)
        cast(module, torch.float32, keep=(weights := {id(target.weight) for target in targets}))
        relocate(module, offload.device, keep=weights)
        probed = probe(module, targets)
        groups = [
            make_group(target, settings[target], spec, static, causal) for target in targets if not target.why_float
        ]
        for target in targets:
            target.release(torch.float32) if target.why_float else target.observe()
        examples = probed if spec.example_inputs is None else spec.example_inputs
        runs = [calibrate] if calibrate else []
        if examples is not None and (spec.example_inputs is not None or not calibrate):
            runs.insert(0, partial(_call, send_to_device(examples, offload.device)))
        groups = _usable(observe(module, groups, partial(_run_all, runs)), module, needs_data=calibrate is not None)
        groups = spare_unstable_sinks(module, groups, probed)
        for group in groups:
            avoid_ruin(group)
            if not runs and group.level == Rounding.TOKEN:
                group.note = "not probed for outliers: give example_inputs"

        float_state.restore()
        weights = {id(target.weight) for group in groups for target in group.targets}
        if dtype:
            cast(module, dtype, keep=weights)
        if evaluate:
            relocate(module, offload.device, keep=weights)
            report.trials = Tuner(module, groups, spec, evaluate, calibrate, dtype).tune()
        for group in groups:
            group.install(group.level, dtype)
        relocate(module, offload.home)
    records = {target: group.record(target) for group in groups for target in group.targets}
    report.layers = [records.get(target) or LayerRecord(target.name, note=target.why_float) for target in targets]
    report.calibration_samples = getattr(calibrate, "samples", 0)
    return report


def check_request(spec: Int8Spec, has_data: bool, has_score: bool) -> None:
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


def _run_all(runs: list[ModelFunction], module: nn.Module) -> None:
    for run in runs:
        run(module)


def _usable(groups: list[InputGroup], module: nn.Module, needs_data: bool) -> list[InputGroup]:
    """Without the weights that the data showed to be used in a way that has no kernel."""
    if needs_data and groups and not any(group.is_reached for group in groups):
        raise ValueError(
            "Calibration ran no layer. calibration_fn must run the model that it is given, which is a copy."
        )
    for group in groups:
        group.targets = [target for target in group.targets if not _is_misused(target)]
    if not (groups := [group for group in groups if group.targets]):
        raise ValueError(f"{type(module).__name__} has no layer left to quantize.")
    return groups


def _is_misused(target: Target) -> bool:
    if operation := next((matrix.other_use for matrix in target.observed if matrix.other_use), None):
        target.why_float = f"the model's code reads it with {operation}"
    return operation is not None
