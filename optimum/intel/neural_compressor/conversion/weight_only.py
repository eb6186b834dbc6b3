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
from ..configuration.recipe import Method, Recipe
from ..nn.layers import run_experts_one_by_one
from .blockwise import Walk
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
from .model.targets import Site, find_sites, values_of
from .offload.device import Shuttle
from .ranks import Team, current_team
from .resume.journal import Journal, scratch_folder


@torch.no_grad()
def quantize_model(model: Any, recipe: Recipe, tokenizer: Any, dtype: torch.dtype | None = None) -> Report:
    """What stays float ends as `dtype`, if given. After an error or Ctrl-C the model is as it was."""
    with current_team().locking(recipe.work_dir):
        return _quantize(model, recipe, tokenizer, dtype)


def _quantize(model: Any, recipe: Recipe, tokenizer: Any, dtype: torch.dtype | None) -> Report:
    check_float_model(model)
    check_method(model, recipe)
    if check := CHECKS.get(recipe.method):
        check()
    samples = read_samples(model, tokenizer, recipe)
    shuttle = Shuttle.for_model(model, recipe.device)
    sites = find_sites(model, shuttle=shuttle)
    mark_excluded(sites, recipe)
    report = Report(float_bytes=sum(parameter.nbytes for parameter in model.parameters()))
    passed_over = _large_weights_of_other_kinds(model, sites, report.float_bytes)
    dtype = recipe.model_dtype or dtype
    budget = Budget(model, recipe, dtype) if recipe.max_bytes else None
    team = current_team().on(shuttle.device)
    journal = Journal(recipe.work_dir, _settings(model, recipe, samples, team) if recipe.work_dir else {}, team)

    with undone_on_error(model), scratch_folder(recipe.work_dir) if recipe.layer_wise else nullcontext() as scratch:
        if scratch and not recipe.work_dir:
            journal = Journal(Path(scratch, "finished"), {}, team)
        model.eval()
        give_own_config(model)
        run_experts_one_by_one(model)
        # All measuring is done in float32: 16-bit arithmetic is slow on most CPUs, and coarse.
        float_state = Snapshot(model)
        cast(model, torch.float32, keep=(weights := {id(site.weight) for site in sites}))
        relocate(model, shuttle.device, keep=weights)
        probe(model, sites)
        if not (chosen := [site for site in sites if not site.why_float]):
            raise ValueError(f"{type(model).__name__} has no layer left to quantize.")
        for site in sites:
            site.release(torch.float32) if site.why_float else site.watch()
        if budget:
            budget.prepare(chosen)

        if recipe.calibration and samples is None:
            written = journal.remember("text", lambda: {"ids": write_samples(model, tokenizer, recipe, chosen, team)})
            samples = list(written["ids"].cpu())
        if budget and samples:
            schemes = budget.choose(samples, team, journal)
        else:
            schemes = {site: wanted_scheme(site, recipe).fitted(site.inputs) for site in chosen}
        before = float_parameters(model)
        walk = Walk(
            model, schemes, recipe, team, journal, Path(scratch) if scratch else None, dtype or sites[0].weight.dtype
        )
        predictions = None
        if recipe.method == Method.BEST and samples:
            note = partial(note_predictions, model, tokenizer, recipe, chosen, samples, team)
            predictions = journal.remember("predictions", note)
        walk.quantize(samples or [])
        if predictions:
            walk.tune(predictions)
        changed = replaced_since(before, model)

        float_state.restore()
        for site in sites:
            if site in schemes:
                site.settle(walk.matrices[site])
            elif site.weight.is_meta:
                site.release(site.weight.dtype, shuttle.home)
        if dtype:
            cast(model, dtype)
        for name, values in changed.items():
            replace_parameter(model, name, values.to(model.get_parameter(name)))
    report.layers = [walk.records.get(site) or LayerRecord(site.name, note=site.why_float) for site in sites]
    report.layers += passed_over
    if recipe.calibration and samples:
        report.calibration_tokens = sum(map(len, samples))
        report.wrote_own_text = recipe.calibration.dataset is None
    return report


def _settings(model: Any, recipe: Recipe, samples: list[torch.Tensor] | None, team: Team) -> dict[str, str]:
    """All that decides the result, so that a run goes on only from its own pieces. It holds no text or path."""
    calibration = recipe.calibration and replace(recipe.calibration, dataset=None, column=None)
    plain = asdict(replace(recipe, calibration=calibration, tokenizer=None, work_dir=None, layer_wise=None))
    del plain["device"]
    config = {name: value for name, value in model.config.to_dict().items() if not name.startswith("_")}
    return {name.replace("_", " "): str(value) for name, value in plain.items()} | {
        "the model's weights": _checksum(map(values_of, model.parameters())),
        "the model's config": str(zlib.crc32(json.dumps(config, sort_keys=True, default=str).encode())),
        "the dataset": _checksum(samples or []),
        "the number of processes": str(team.size),
    }


def _checksum(tensors: Iterable[torch.Tensor]) -> str:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).cpu().numpy().data, checksum)
    return str(checksum)


def _large_weights_of_other_kinds(model: nn.Module, sites: list[Site], total_bytes: int) -> list[LayerRecord]:
    """Reported, since they explain a model that shrinks less than its bits promise."""
    known = {id(site.weight) for site in sites}
    return [
        LayerRecord(name.removesuffix(".weight"), note="it is no linear layer, embedding or stack of experts")
        for name, weight in model.named_parameters()
        if weight.dim() > 1 and id(weight) not in known and weight.nbytes > total_bytes / 1000
    ]
