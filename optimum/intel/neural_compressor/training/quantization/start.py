"""Training starts from what quantizing without it makes of the model: its layers, schemes, codes and ranges."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from accelerate.utils import send_to_device

from ...checkpoint.report import Report
from ...configuration.int8_recipe import Int8Recipe
from ...configuration.op_rules import resolve
from ...configuration.recipe import Method, Recipe
from ...conversion.int8.batches import USUAL_SAMPLES
from ...conversion.int8.convert import quantize_int8
from ...conversion.model.state import Snapshot, float_parameters
from ...conversion.model.targets import Site, find_sites
from ...conversion.weight_only import quantize_model
from ...nn.tensor import MatrixTensor
from ...weight import Rounding
from ..technique import Run
from .inputs import InputRounder, Observation
from .layer import TrainedLayer
from .learned import LearnedRounder
from .spanning import SpanningRounder

Layers = dict[Site, TrainedLayer]


def start_int8(model: Any, recipe: Int8Recipe, run: Run, observation: Observation) -> tuple[Layers, Report]:
    def calibrate(module: Any) -> None:
        for batch in islice(run.batches(), -(-USUAL_SAMPLES // run.args.per_device_train_batch_size)):
            module(**send_to_device(batch, next(module.parameters()).device))

    packed, report = _try(model, lambda: quantize_int8(model, recipe, calibrate if recipe.static else None))
    settings = resolve(recipe.rules, model, {site: [name.rpartition(".")[0] for name in site.names] for site in packed})
    layers, records = {}, {record.name: record for record in report.layers}
    for site, (matrix, *_) in packed.items():
        rounder = SpanningRounder(matrix.scheme, matrix.scale_dtype, settings[site].weight.granularity == "per_tensor")
        has_inputs = not site.stacked and (site.is_head or not site.is_table)
        inputs = None
        if has_inputs and matrix.rounding not in (Rounding.NONE, Rounding.TWICE):
            symmetric = settings[site].activation.scheme == "sym"
            scales = matrix.input_scales
            if site.window and scales.multipliers is not None:  # They are the same for every tap.
                scales = replace(scales, multipliers=scales.multipliers[: site.weight.shape[1]].clone())
            inputs = InputRounder(matrix.rounding, scales, symmetric, observation)
        layers[site] = TrainedLayer(site, records[site.name], matrix.rounding, rounder, inputs)
    return layers, report


def start_learned(model: Any, recipe: Recipe, tokenizer: Any, run: Run) -> tuple[Layers, Report]:
    """The float weights move to the codes that the method chose."""
    packed, report = _try(model, lambda: quantize_model(model, _starting_recipe(recipe, run), tokenizer))
    layers, records = {}, {record.name: record for record in report.layers}
    for site, matrices in packed.items():
        rounder = LearnedRounder([matrix.unpack() for matrix in matrices], site.stacked)
        floats = site.weight.mT if site.transposed else site.weight
        values = torch.stack([matrix.dequantize() for matrix in matrices]).view(floats.shape)
        floats.copy_(rounder.starting_floats(floats, values))
        layers[site] = TrainedLayer(site, records[site.name], matrices[0].rounding, rounder)
    return layers, report


def _try(model: Any, quantize: Callable[[], Report]) -> tuple[dict[Site, Any], Report]:
    """The matrices that `quantize` installs. The model gets its parameters back, with what was folded into them."""
    sites, snapshot = find_sites(model, convolutions=True), Snapshot(model)
    try:
        report = quantize()
        weights = {site: model.get_parameter(site.names[0]) for site in sites}
        folded = float_parameters(model)
    finally:
        snapshot.restore()
    for name, values in folded.items():
        model.get_parameter(name).copy_(values)
    weights = {site: weight for site, weight in weights.items() if isinstance(weight, MatrixTensor)}
    for site, weight in weights.items():
        site.transposed = weight.transposed
    return {site: weight.matrices for site, weight in weights.items()}, report


def _starting_recipe(recipe: Recipe, run: Run) -> Recipe:
    recipe = replace(recipe, model_dtype=None)
    if run.is_resumed and not recipe.max_bytes:  # Only the schemes count. A budget's are not known without its text.
        return replace(recipe, method=Method.RTN, options=None, search=False, calibration=None, work_dir=None)
    if recipe.calibration and recipe.calibration.dataset is None:
        rows = ({name: batch.get(name) for name in ("input_ids", "attention_mask")} for batch in run.batches())
        return replace(recipe, calibration=replace(recipe.calibration, dataset=rows))
    return recipe
