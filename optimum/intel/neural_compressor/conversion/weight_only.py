"""From a float model to a quantized one, in place."""

import json
import zlib
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..checkpoint.report import LayerRecord, Report
from ..configuration.weight_spec import Method, WeightSpec
from ..nn.layers import run_experts_one_by_one
from .blockwise import Blockwise
from .budget import Budget
from .calibration.samples import read_samples, write_samples
from .checks import check_float_model, check_method
from .methods import CHECKS
from .methods.best.teacher import note_predictions
from .model.probe import probe
from .model.selection import mark_excluded, wanted_scheme
from .model.state import (
    Snapshot,
    cast,
    float_parameters,
    give_own_config,
    relocate,
    replace_parameter,
    replaced_since,
    undone_on_error,
)
from .model.targets import Target, find_targets, values_of
from .offload.device import DeviceOffload
from .ranks import Ranks, current_ranks
from .resume.journal import Journal, scratch_folder


@torch.no_grad()
def quantize_model(model: Any, spec: WeightSpec, tokenizer: Any, dtype: torch.dtype | None = None) -> Report:
    """What stays float ends as `dtype`, if given. After an error or Ctrl-C the model is as it was."""
    with current_ranks().locking(spec.work_dir):
        return _quantize(model, spec, tokenizer, dtype)


def _quantize(model: Any, spec: WeightSpec, tokenizer: Any, dtype: torch.dtype | None) -> Report:
    check_float_model(model)
    check_method(model, spec)
    if check := CHECKS.get(spec.method):
        check()
    samples = read_samples(model, tokenizer, spec)
    offload = DeviceOffload.for_model(model, spec.device)
    targets = find_targets(model, offload=offload)
    mark_excluded(targets, spec)
    report = Report(float_bytes=sum(parameter.nbytes for parameter in model.parameters()))
    passed_over = _large_weights_of_other_kinds(model, targets, report.float_bytes)
    dtype = spec.model_dtype or dtype
    budget = Budget(model, spec, dtype) if spec.max_bytes else None
    ranks = current_ranks().on(offload.device)
    journal = Journal(spec.work_dir, _settings(model, spec, samples, ranks) if spec.work_dir else {}, ranks)

    with undone_on_error(model), scratch_folder(spec.work_dir) if spec.layer_wise else nullcontext() as scratch:
        if scratch and not spec.work_dir:
            journal = Journal(Path(scratch, "finished"), {}, ranks)
        model.eval()
        give_own_config(model)
        run_experts_one_by_one(model)
        # All measuring is done in float32: 16-bit arithmetic is slow on most CPUs, and coarse.
        float_state = Snapshot(model)
        cast(model, torch.float32, keep=(weights := {id(target.weight) for target in targets}))
        relocate(model, offload.device, keep=weights)
        probe(model, targets)
        if not (chosen := [target for target in targets if not target.why_float]):
            raise ValueError(f"{type(model).__name__} has no layer left to quantize.")
        for target in targets:
            target.release(torch.float32) if target.why_float else target.observe()
        if budget:
            budget.prepare(chosen)

        if spec.calibration and samples is None:
            written = journal.remember("text", lambda: {"ids": write_samples(model, tokenizer, spec, chosen, ranks)})
            samples = list(written["ids"].cpu())
        if budget and samples:
            schemes = budget.choose(samples, ranks, journal)
        else:
            schemes = {target: wanted_scheme(target, spec).fitted(target.inputs) for target in chosen}
        before = float_parameters(model)
        blockwise = Blockwise(
            model, schemes, spec, ranks, journal, Path(scratch) if scratch else None, dtype or targets[0].weight.dtype
        )
        predictions = None
        if spec.method == Method.BEST and samples:
            note = partial(note_predictions, model, tokenizer, spec, chosen, samples, ranks)
            predictions = journal.remember("predictions", note)
        blockwise.quantize(samples or [])
        if predictions:
            blockwise.tune(predictions)
        changed = replaced_since(before, model)

        float_state.restore()
        for target in targets:
            if target in schemes:
                target.settle(blockwise.matrices[target])
            elif target.weight.is_meta:
                target.release(target.weight.dtype, offload.home)
        if dtype:
            cast(model, dtype)
        for name, values in changed.items():
            replace_parameter(model, name, values.to(model.get_parameter(name)))
    report.layers = [
        blockwise.records.get(target) or LayerRecord(target.name, note=target.why_float) for target in targets
    ]
    report.layers += passed_over
    if spec.calibration and samples:
        report.calibration_tokens = sum(map(len, samples))
        report.wrote_own_text = spec.calibration.dataset is None
    return report


def _settings(model: Any, spec: WeightSpec, samples: list[torch.Tensor] | None, ranks: Ranks) -> dict[str, str]:
    """All that decides the result, so that a run goes on only from its own entries. It holds no text or path."""
    calibration = spec.calibration and replace(spec.calibration, dataset=None, column=None)
    plain = asdict(replace(spec, calibration=calibration, tokenizer=None, work_dir=None, layer_wise=None))
    del plain["device"]
    config = {name: value for name, value in model.config.to_dict().items() if not name.startswith("_")}
    return {name.replace("_", " "): str(value) for name, value in plain.items()} | {
        "the model's weights": _checksum(map(values_of, model.parameters())),
        "the model's config": str(zlib.crc32(json.dumps(config, sort_keys=True, default=str).encode())),
        "the dataset": _checksum(samples or []),
        "the number of processes": str(ranks.size),
    }


def _checksum(tensors: Iterable[torch.Tensor]) -> str:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).cpu().numpy().data, checksum)
    return str(checksum)


def _large_weights_of_other_kinds(model: nn.Module, targets: list[Target], total_bytes: int) -> list[LayerRecord]:
    """Reported, since they explain a model that shrinks less than its bits promise."""
    known = {id(target.weight) for target in targets}
    return [
        LayerRecord(name.removesuffix(".weight"), note="it is no linear layer, embedding or stack of experts")
        for name, weight in model.named_parameters()
        if weight.dim() > 1 and id(weight) not in known and weight.nbytes > total_bytes / 1000
    ]
