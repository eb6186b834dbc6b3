"""Quantizing a model piece by piece. Each finished piece goes into the journal, or comes from there."""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..checkpoint.report import LayerRecord
from ..configuration.recipe import Method, Recipe
from ..kernels.matrix import Matrix
from ..notices import say_once
from ..weight import QuantizedWeight, Scheme
from .calibration.block import Block
from .calibration.replay import group_by_block, replay
from .calibration.samples import OWN_TEXT_SHRINKAGE, batched
from .checks import naming
from .methods import BLOCK_METHODS, WEIGHT_METHODS, folds_scales
from .methods.best.influence import Influence, measure_influence
from .methods.best.tuning import tune
from .methods.embeddings import round_embedding
from .methods.folds import find_folds
from .model.selection import wanted_scheme
from .model.state import float_parameters, replace_parameter, replaced_since
from .model.targets import Site
from .offload.heap import trim_heap
from .ranks import Team
from .resume.journal import Journal, Tensors
from .resume.results import Finished, Piece, ShelvedMatrix


class Walk:
    """With `spill_folder`, hidden states and finished blocks wait on disk."""

    def __init__(
        self,
        model: Any,
        schemes: dict[Site, Scheme],
        recipe: Recipe,
        team: Team,
        journal: Journal,
        spill_folder: Path | None,
        dtype: torch.dtype,
    ) -> None:
        self.model, self.schemes, self.recipe, self.dtype = model, schemes, recipe, dtype
        self.team, self.journal, self.spill_folder = team, journal, spill_folder
        self.shuttle = next(iter(schemes)).shuttle
        self.matrices: dict[Site, list[Matrix]] = {}
        self.records: dict[Site, LayerRecord] = {}

    def quantize(self, samples: list[torch.Tensor]) -> None:
        calibrated = group_by_block(self.model, filter(self._is_calibrated, self.schemes))
        plain = group_by_block(self.model, (site for site in self.schemes if not self._is_calibrated(site)))
        folds = find_folds(self.model, calibrated) if folds_scales(self.recipe) else {}
        measured = {}
        if self.recipe.method == Method.BEST and (calibration := self.recipe.calibration):
            measure = partial(measure_influence, self.model, list(self.schemes), samples, self.team, calibration.seed)
            measured = self.journal.remember("influence", measure)
        total = sum(site.weight.numel() for site in self.schemes)
        with self.team.progress(None, "Quantizing", " weights", total=total, unit_scale=True) as self.bar:
            for index, (module, sites) in enumerate(plain.items()):
                self._finish(f"plain-{index}", module, sites, partial(self._without_text, sites))
            if not (calibrated and (calibration := self.recipe.calibration)):
                return
            batches = self.team.own(batched(samples, calibration.batch_size))
            shrinkage = OWN_TEXT_SHRINKAGE if calibration.dataset is None else 0
            shelved: dict[str, list[Site]] = {}
            self.shuttle.start_block()
            with closing(replay(self.model, list(calibrated), batches, self.team, self.spill_folder)) as stops:  # type: ignore[type-var]
                for index, (module, calls) in enumerate(stops):
                    if self.spill_folder and shelved:  # The batches have passed the block before.
                        self._shelve(*list(shelved.items())[-1])
                    self.shuttle.start_block()
                    sites = shelved[f"block-{index}"] = calibrated[module]
                    schemes = {site: self.schemes[site] for site in sites}
                    block = Block(module, schemes, calls, self.team, shrinkage, self.dtype, folds.get(module, []))
                    block.influences = {site: each for site in sites if (each := Influence.read(measured, site))}
                    self._finish(f"block-{index}", module, sites, partial(self._with_text, block))
        self.shuttle.stop_keeping()
        if self.spill_folder:
            trim_heap()
            for name, sites in shelved.items():
                for finished in Piece.read(self.journal.load(name), self._schemes_of(sites)).sites:
                    self._install(finished)

    def tune(self, predictions: Tensors) -> None:
        assert self.recipe.calibration
        sites = [site for site in self.schemes if not site.is_embedding]
        weights = {site: [matrix.unpack().to(site.device) for matrix in self.matrices[site]] for site in sites}  # type: ignore[attr-defined]
        rounding, seed = self.recipe.rounding, self.recipe.calibration.seed
        tuned = weights and tune(self.model, weights, predictions, rounding, self.team, seed)
        for site, each in (tuned or weights).items():
            self._hold(site, [site.park(weight, rounding) for weight in each])

    def _is_calibrated(self, site: Site) -> bool:
        # With 8 bits a head gains nothing, and a table has no inputs.
        return self.recipe.method.calibrates and (not site.is_embedding or (site.is_head and self._is_narrow(site)))

    def _is_narrow(self, site: Site) -> bool:
        return self.schemes[site].bits < 8

    def _schemes_of(self, sites: list[Site]) -> dict[Site, Scheme]:
        return {site: self.schemes[site] for site in sites}

    def _finish(self, name: str, module: nn.Module, sites: list[Site], work: Callable[[], Iterable[Finished]]) -> None:
        if self.journal.has(name):
            say_once(f"going on from the finished blocks in {self.journal.folder}.")
            piece = Piece.read(self.journal.load(name), self._schemes_of(sites))
            for parameter_name, values in piece.parameters.items():
                replace_parameter(module, parameter_name, values.to(self.shuttle.device))
            for finished in piece.sites:
                self._install(finished)
            self.bar.update(sum(site.weight.numel() for site in sites))
            return
        before, done = float_parameters(module), []
        for finished in work():
            self._install(finished)
            self.bar.update(finished.site.weight.numel())
            done.append(finished)
        if self.journal.folder:
            self.journal.save(name, Piece(done, replaced_since(before, module)).tensors())

    def _install(self, finished: Finished) -> None:
        site, scheme = finished.site, self.schemes[finished.site]
        self._hold(site, [site.park(weight, self.recipe.rounding) for weight in finished.weights])
        notes = [finished.note] if finished.note else []
        if not self.recipe.max_bytes and (wanted := wanted_scheme(site, self.recipe)) != scheme:
            notes.append(f"{wanted.group_size} does not divide {site.inputs} inputs")
        self.records[site] = LayerRecord(site.name, str(scheme), finished.method, "; ".join(notes) or None)

    def _hold(self, site: Site, matrices: list[Matrix]) -> None:
        self.matrices[site] = matrices
        site.hold(matrices, torch.float32)

    def _shelve(self, name: str, sites: list[Site]) -> None:
        def fetch(site: Site, index: int) -> Matrix:
            piece = Piece.read(self.journal.load(name), self._schemes_of([site]))
            return site.pack(piece.sites[0].weights[index], self.recipe.rounding)

        for site in sites:
            experts = range(len(site.watched))
            self._hold(site, [ShelvedMatrix(partial(fetch, site, i), site) for i in experts])

    def _without_text(self, sites: list[Site]) -> list[Finished]:
        costs = [site.weight.numel() for site in sites]
        results = self.team.share(sites, costs, self._quantize_without_text)
        return [Finished(site, *result) for site, result in zip(sites, results, strict=True)]

    def _quantize_without_text(self, site: Site) -> tuple[list[QuantizedWeight], str, str | None]:
        recipe, scheme = self.recipe, self.schemes[site]
        with naming(site):
            if site.outlying_inputs is not None or (site.is_embedding and not self._is_narrow(site)):
                weight, name, note = round_embedding(site, scheme, recipe.scale_dtype)
                return [weight], name, note
            method = recipe.method if recipe.method in WEIGHT_METHODS else Method.RTN
            return [WEIGHT_METHODS[method](values, scheme, recipe) for values in site.floats()], str(method), None

    def _with_text(self, block: Block) -> Iterable[Finished]:
        # A head's inputs share a large mean, whose error only GPTQ cancels.
        method = Method.GPTQ if any(site.is_head for site in block.schemes) else self.recipe.method
        for site, solved in BLOCK_METHODS[method](block, self.recipe):
            with naming(site):
                weights = [
                    weight or WEIGHT_METHODS[Method.RTN](matrix.floats(), block.schemes[site], self.recipe)
                    for weight, matrix in zip(solved, site.watched, strict=True)
                ]
            missed = [str(index) for index, weight in enumerate(solved) if weight is None]
            if len(missed) == len(solved):
                yield Finished(
                    site, weights, str(Method.RTN), block.reasons.get(site, "no calibration token reached it")
                )
            else:
                note = f"no calibration token reached experts {', '.join(missed)}, which are rounded to nearest"
                yield Finished(site, weights, str(method), note if missed else block.reasons.get(site))
