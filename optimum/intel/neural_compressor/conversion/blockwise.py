"""Quantizing a model block by block. Each finished block goes into the journal, or comes from there."""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..checkpoint.report import LayerRecord
from ..configuration.weight_spec import Method, WeightSpec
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
from .model.targets import Target
from .offload.heap import trim_heap
from .ranks import Ranks
from .resume.journal import Journal, Tensors
from .resume.results import BlockResult, DiskOffloadedMatrix, TargetResult


class Blockwise:
    """With `offload_folder`, hidden states and finished blocks wait on disk."""

    def __init__(
        self,
        model: Any,
        schemes: dict[Target, Scheme],
        spec: WeightSpec,
        ranks: Ranks,
        journal: Journal,
        offload_folder: Path | None,
        dtype: torch.dtype,
    ) -> None:
        self.model, self.schemes, self.spec, self.dtype = model, schemes, spec, dtype
        self.ranks, self.journal, self.offload_folder = ranks, journal, offload_folder
        self.offload = next(iter(schemes)).offload
        self.matrices: dict[Target, list[Matrix]] = {}
        self.records: dict[Target, LayerRecord] = {}

    def quantize(self, samples: list[torch.Tensor]) -> None:
        calibrated = group_by_block(self.model, filter(self._is_calibrated, self.schemes))
        plain = group_by_block(self.model, (target for target in self.schemes if not self._is_calibrated(target)))
        folds = find_folds(self.model, calibrated) if folds_scales(self.spec) else {}
        measured = {}
        if self.spec.method == Method.BEST and (calibration := self.spec.calibration):
            measure = partial(measure_influence, self.model, list(self.schemes), samples, self.ranks, calibration.seed)
            measured = self.journal.remember("influence", measure)
        total = sum(target.weight.numel() for target in self.schemes)
        with self.ranks.progress(None, "Quantizing", " weights", total=total, unit_scale=True) as self.bar:
            for index, (module, targets) in enumerate(plain.items()):
                self._finish(f"plain-{index}", module, targets, partial(self._without_text, targets))
            if not (calibrated and (calibration := self.spec.calibration)):
                return
            batches = self.ranks.own(batched(samples, calibration.batch_size))
            shrinkage = OWN_TEXT_SHRINKAGE if calibration.dataset is None else 0
            offloaded: dict[str, list[Target]] = {}
            self.offload.start_block()
            with closing(replay(self.model, list(calibrated), batches, self.ranks, self.offload_folder)) as stops:  # type: ignore[type-var]
                for index, (module, calls) in enumerate(stops):
                    if self.offload_folder and offloaded:  # The batches have passed the block before.
                        self._offload(*list(offloaded.items())[-1])
                    self.offload.start_block()
                    targets = offloaded[f"block-{index}"] = calibrated[module]
                    schemes = {target: self.schemes[target] for target in targets}
                    block = Block(module, schemes, calls, self.ranks, shrinkage, self.dtype, folds.get(module, []))
                    block.influences = {
                        target: each for target in targets if (each := Influence.read(measured, target))
                    }
                    self._finish(f"block-{index}", module, targets, partial(self._with_text, block))
        self.offload.stop_keeping()
        if self.offload_folder:
            trim_heap()
            for name, targets in offloaded.items():
                for finished in BlockResult.read(self.journal.load(name), self._schemes_of(targets)).targets:
                    self._install(finished)

    def tune(self, predictions: Tensors) -> None:
        assert self.spec.calibration
        targets = [target for target in self.schemes if not target.is_embedding]
        weights = {
            target: [matrix.unpack().to(target.device) for matrix in self.matrices[target]] for target in targets
        }  # type: ignore[attr-defined]
        rounding, seed = self.spec.rounding, self.spec.calibration.seed
        tuned = weights and tune(self.model, weights, predictions, rounding, self.ranks, seed)
        for target, each in (tuned or weights).items():
            self._hold(target, [target.pack_offloaded(weight, rounding) for weight in each])

    def _is_calibrated(self, target: Target) -> bool:
        # With 8 bits a head gains nothing, and a table has no inputs.
        return self.spec.method.calibrates and (not target.is_embedding or (target.is_head and self._is_narrow(target)))

    def _is_narrow(self, target: Target) -> bool:
        return self.schemes[target].bits < 8

    def _schemes_of(self, targets: list[Target]) -> dict[Target, Scheme]:
        return {target: self.schemes[target] for target in targets}

    def _finish(
        self, name: str, module: nn.Module, targets: list[Target], work: Callable[[], Iterable[TargetResult]]
    ) -> None:
        if self.journal.has(name):
            say_once(f"going on from the finished blocks in {self.journal.folder}.")
            saved = BlockResult.read(self.journal.load(name), self._schemes_of(targets))
            for parameter_name, values in saved.parameters.items():
                replace_parameter(module, parameter_name, values.to(self.offload.device))
            for finished in saved.targets:
                self._install(finished)
            self.bar.update(sum(target.weight.numel() for target in targets))
            return
        before, done = float_parameters(module), []
        for finished in work():
            self._install(finished)
            self.bar.update(finished.target.weight.numel())
            done.append(finished)
        if self.journal.folder:
            self.journal.save(name, BlockResult(done, replaced_since(before, module)).tensors())

    def _install(self, finished: TargetResult) -> None:
        target, scheme = finished.target, self.schemes[finished.target]
        self._hold(target, [target.pack_offloaded(weight, self.spec.rounding) for weight in finished.weights])
        notes = [finished.note] if finished.note else []
        if not self.spec.max_bytes and (wanted := wanted_scheme(target, self.spec)) != scheme:
            notes.append(f"{wanted.group_size} does not divide {target.inputs} inputs")
        self.records[target] = LayerRecord(target.name, str(scheme), finished.method, "; ".join(notes) or None)

    def _hold(self, target: Target, matrices: list[Matrix]) -> None:
        self.matrices[target] = matrices
        target.hold(matrices, torch.float32)

    def _offload(self, name: str, targets: list[Target]) -> None:
        def fetch(target: Target, index: int) -> Matrix:
            saved = BlockResult.read(self.journal.load(name), self._schemes_of([target]))
            return target.pack(saved.targets[0].weights[index], self.spec.rounding)

        for target in targets:
            experts = range(len(target.observed))
            self._hold(target, [DiskOffloadedMatrix(partial(fetch, target, i), target) for i in experts])

    def _without_text(self, targets: list[Target]) -> list[TargetResult]:
        costs = [target.weight.numel() for target in targets]
        results = self.ranks.share(targets, costs, self._quantize_without_text)
        return [TargetResult(target, *result) for target, result in zip(targets, results, strict=True)]

    def _quantize_without_text(self, target: Target) -> tuple[list[QuantizedWeight], str, str | None]:
        spec, scheme = self.spec, self.schemes[target]
        with naming(target):
            if target.outlying_inputs is not None or (target.is_embedding and not self._is_narrow(target)):
                weight, name, note = round_embedding(target, scheme, spec.scale_dtype)
                return [weight], name, note
            method = spec.method if spec.method in WEIGHT_METHODS else Method.RTN
            return [WEIGHT_METHODS[method](values, scheme, spec) for values in target.floats()], str(method), None

    def _with_text(self, block: Block) -> Iterable[TargetResult]:
        # A head's inputs share a large mean, whose error only GPTQ cancels.
        method = Method.GPTQ if any(target.is_head for target in block.schemes) else self.spec.method
        for target, solved in BLOCK_METHODS[method](block, self.spec):
            with naming(target):
                weights = [
                    weight or WEIGHT_METHODS[Method.RTN](matrix.floats(), block.schemes[target], self.spec)
                    for weight, matrix in zip(solved, target.observed, strict=True)
                ]
            missed = [str(index) for index, weight in enumerate(solved) if weight is None]
            if len(missed) == len(solved):
                yield TargetResult(
                    target, weights, str(Method.RTN), block.reasons.get(target, "no calibration token reached it")
                )
            else:
                note = f"no calibration token reached experts {', '.join(missed)}, which are rounded to nearest"
                yield TargetResult(target, weights, str(method), note if missed else block.reasons.get(target))
