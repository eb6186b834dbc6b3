"""From a float model to a quantized one, in place."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from ..algorithms.gptq import GptqOptions, gptq
from ..algorithms.hessian import Hessian
from ..algorithms.rtn import round_to_nearest
from ..checkpoint.report import LayerRecord, Report
from ..configuration.recipe import Recipe
from ..nn.layers import find_holder, parameters_with_names, run_experts_one_by_one
from ..weight import QuantizedWeight, Scheme
from .calibration import calibrate, read_samples, write_samples
from .errors import check_float_model, naming
from .probe import probe
from .sites import Site, find_sites


@torch.no_grad()
def quantize_model(model: Any, recipe: Recipe, tokenizer: Any, dtype: torch.dtype | None = None) -> Report:
    """What stays float ends as `dtype`, if given. After an error or Ctrl-C the model is as it was."""
    check_float_model(model)
    samples = read_samples(model, tokenizer, recipe.calibration) if recipe.calibration else None
    sites = find_sites(model)
    _mark_excluded(sites, recipe)
    report = Report(float_bytes=sum(parameter.nbytes for parameter in model.parameters()))
    passed_over = _large_weights_of_other_kinds(model, sites, report.float_bytes)
    dtype = recipe.model_dtype or dtype

    with _undone_on_error(model):
        model.eval()
        _give_own_config(model)
        run_experts_one_by_one(model)
        # All measuring is done in float32: 16-bit arithmetic is slow on most CPUs, and coarse.
        float_state = _Snapshot(model)
        _cast(model, torch.float32, keep={id(site.weight) for site in sites})
        probe(model, sites)
        schemes = {site: _wanted(site, recipe).fitted(site.inputs) for site in sites if not site.why_float}
        if not schemes:
            raise ValueError(f"{type(model).__name__} has no layer left to quantize.")
        for site in sites:
            if site.why_float:
                site.release(torch.float32)
        if recipe.calibration and samples is None:
            samples = write_samples(model, tokenizer, recipe.calibration, list(schemes), recipe.scale_dtype)

        matrices, records = {}, {}
        with tqdm(
            total=sum(site.weight.numel() for site in schemes),
            desc="Quantizing",
            unit=" weights",
            unit_scale=True,
            leave=False,
        ) as bar:
            for site, weights, records[site] in _quantize_sites(model, schemes, samples, recipe):
                matrices[site] = [site.pack(weight, recipe.rounding) for weight in weights]
                site.hold(matrices[site], torch.float32)
                bar.update(site.weight.numel())

        float_state.restore()
        for site in schemes:
            site.hold(matrices[site], site.weight.dtype)
        if dtype:
            _cast(model, dtype)
    report.layers = [records.get(site) or LayerRecord(site.name, note=site.why_float) for site in sites]
    report.layers += passed_over
    if recipe.calibration and samples:
        report.calibration_tokens = sum(map(len, samples))
        report.wrote_own_text = recipe.calibration.dataset is None
    return report


def _quantize_sites(
    model: Any, schemes: dict[Site, Scheme], samples: list[torch.Tensor] | None, recipe: Recipe
) -> Iterator[tuple[Site, list[QuantizedWeight], LayerRecord]]:
    def nearest(site: Site, values: torch.Tensor) -> QuantizedWeight:
        # With 8 bits, clipping a table gains less than the search costs.
        search = recipe.search and not (_is_embedding(site) and schemes[site].bits == 8)
        with naming(site):
            return round_to_nearest(values, schemes[site], recipe.scale_dtype, search)

    def record(site: Site, method: str, *notes: str) -> LayerRecord:
        wanted = _wanted(site, recipe)
        if wanted != schemes[site]:
            notes += (f"{wanted.group_size} does not divide {site.inputs} inputs",)
        return LayerRecord(site.name, str(schemes[site]), method, "; ".join(notes) or None)

    calibrated = {site: scheme for site, scheme in schemes.items() if samples and not _is_embedding(site)}
    for site in schemes:
        if site.outlying_inputs is not None:
            # A few tokens are enough to show the outlying inputs, whose error the other weights then cancel.
            hessian = Hessian(site.inputs)
            hessian.add(site.outlying_inputs)
            with naming(site):
                weight = gptq(
                    site.floats()[0], hessian.matrix(), schemes[site], recipe.scale_dtype, GptqOptions(search=False)
                )
            yield site, [weight], record(site, "gptq", "its inputs have extreme outliers")
        elif site not in calibrated:
            yield site, [nearest(site, values) for values in site.floats()], record(site, "rtn")
    if samples and calibrated:
        for site, solved in calibrate(model, calibrated, samples, recipe):
            weights = [weight or nearest(site, values) for weight, values in zip(solved, site.floats(), strict=True)]
            missed = [str(index) for index, weight in enumerate(solved) if weight is None]
            if len(missed) == len(solved):
                yield site, weights, record(site, "rtn", "no calibration token reached it")
            elif missed:
                note = f"no calibration token reached experts {', '.join(missed)}, which are rounded to nearest"
                yield site, weights, record(site, "gptq", note)
            else:
                yield site, weights, record(site, "gptq")


def _is_embedding(site: Site) -> bool:
    return site.is_table or site.is_head


def _wanted(site: Site, recipe: Recipe) -> Scheme:
    return recipe.embedding_scheme if _is_embedding(site) and recipe.embedding_scheme else recipe.scheme


def _mark_excluded(sites: list[Site], recipe: Recipe) -> None:
    for site in sites:
        if _is_embedding(site) and recipe.embedding_scheme is None:
            site.why_float = "quant_lm_head=False or embedding_bits=16"
    for excluded in recipe.skipped_modules:
        whole_parts = re.compile(rf"(^|\.){re.escape(excluded)}(\.|$)")
        matches = [site for site in sites if any(map(whole_parts.search, site.names))]
        if not matches:
            raise ValueError(f"modules_to_not_convert names {excluded!r}, but the model has no such layer.")
        for site in matches:
            site.why_float = "it is in modules_to_not_convert"


def _large_weights_of_other_kinds(model: nn.Module, sites: list[Site], total_bytes: int) -> list[LayerRecord]:
    """Reported, since they explain a model that shrinks less than its bits promise."""
    known = {id(site.weight) for site in sites}
    return [
        LayerRecord(name.removesuffix(".weight"), note="it is no linear layer, embedding or stack of experts")
        for name, weight in model.named_parameters()
        if weight.dim() > 1 and id(weight) not in known and weight.nbytes > total_bytes / 1000
    ]


def _give_own_config(model: Any) -> None:
    """Quantizing changes the config, which another model may share."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if "config" in vars(module):
            module.config = copies.get(id(module.config), module.config)


def _cast(model: nn.Module, dtype: torch.dtype, keep: set[int] | frozenset[int] = frozenset()) -> None:
    """Makes new parameters, where `model.to` would change the ones that a snapshot or another model holds.

    Buffers are only ever widened: rotary frequencies need their digits.
    """
    for parameter, names in parameters_with_names(model):
        if parameter.is_floating_point() and parameter.dtype != dtype and id(parameter) not in keep:
            cast = nn.Parameter(parameter.to(dtype), parameter.requires_grad)
            for name in names:
                setattr(*find_holder(model, name), cast)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer.is_floating_point() and dtype == torch.float32:
            setattr(*find_holder(model, name), buffer.float())


class _Snapshot:
    """Which tensors and config each module holds. No values are copied."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = [(m, type(m), dict(m._parameters), dict(m._buffers), m.training) for m in model.modules()]
        self.configs = {module: module.config for module in model.modules() if "config" in vars(module)}

    def restore(self) -> None:
        for module, module_class, parameters, buffers, training in self.modules:
            module.__class__, module.training = module_class, training
            module._parameters.update(parameters)
            module._buffers.update(buffers)
        for module, config in self.configs.items():
            module.config = config


@contextmanager
def _undone_on_error(model: nn.Module) -> Iterator[None]:
    snapshot = _Snapshot(model)
    try:
        yield
    except BaseException:
        snapshot.restore()
        raise
