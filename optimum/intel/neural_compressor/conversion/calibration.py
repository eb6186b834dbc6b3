"""GPTQ over a whole model: the text, each layer's statistics, and the order of work."""

from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import groupby
from typing import Any

import torch

from ..algorithms.gptq import GptqOptions, gptq
from ..algorithms.hessian import Hessian
from ..algorithms.rtn import round_to_nearest
from ..configuration.recipe import Calibration, Recipe
from ..runtime.attach import attached
from ..text.tokenizer import check_vocabulary, context_length
from ..text.windows import token_windows
from ..text.written import write_windows
from ..weight import QuantizedWeight, Rounding, Scheme
from .errors import naming
from .probe import reads_text, watch
from .replay import group_by_block, replay
from .sites import Site, WatchedMatrix

WRITER = Scheme(4, 32, symmetric=False)
# A model's own text is narrower than what it will be given. So it writes more freely than usual, and the
# correlations between inputs that the text shows count for less.
WRITER_TEMPERATURE = 1.25
OWN_TEXT_SHRINKAGE = 0.2


def sample_length(model: Any, calibration: Calibration) -> int:
    # Two short of the context, since some encoders number their positions from 2.
    context = context_length(model)
    return min(calibration.length, context - 2 * (not model.can_generate())) if context else calibration.length


def read_samples(model: Any, tokenizer: Any, calibration: Calibration) -> list[torch.Tensor] | None:
    """The user's text, or None if the model is to write its own."""
    if not reads_text(model):
        raise ValueError(f"gptq calibrates on text, which {type(model).__name__} does not read: use the method rtn.")
    if calibration.dataset is None:
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise ValueError(
                f"{type(model).__name__} can't write its own calibration text: give a dataset, or use the method rtn."
            )
        return None
    length = sample_length(model, calibration)
    samples = token_windows(calibration.dataset, tokenizer, calibration.samples, length, column=calibration.column)
    check_vocabulary(samples, model)
    return samples


def write_samples(
    model: Any, tokenizer: Any, calibration: Calibration, sites: list[Site], scale_dtype: torch.dtype
) -> list[torch.Tensor]:
    """The model writes with its weights rounded to nearest: good enough for this, and several times as fast."""
    for site in sites:
        scheme = (Scheme(8, 64, True) if site.is_table or site.is_head else WRITER).fitted(site.inputs)
        with naming(site):
            weights = [round_to_nearest(values, scheme, scale_dtype) for values in site.floats()]
        site.hold([site.pack(weight, Rounding.ONCE) for weight in weights], torch.float32)
    length = sample_length(model, calibration)
    with attached(model):
        return write_windows(
            model, tokenizer, calibration.samples, length, calibration.seed, "calibrate on", WRITER_TEMPERATURE
        )


def calibrate(
    model: Any, schemes: dict[Site, Scheme], samples: list[torch.Tensor], recipe: Recipe
) -> Iterator[tuple[Site, list[QuantizedWeight | None]]]:
    """Yields each site with its weights: None for one that no token reached. Put them in before taking the next."""
    assert recipe.calibration and isinstance(recipe.options, GptqOptions)
    options, size = recipe.options, recipe.calibration.batch_size
    shrinkage = OWN_TEXT_SHRINKAGE if recipe.calibration.dataset is None else 0
    watched = {site: watch(site) for site in schemes}
    blocks = group_by_block(model, list(schemes))
    # Only samples of one length share a batch, so there is never any padding.
    batches = [batch for _, same in groupby(samples, len) for batch in torch.stack(list(same)).split(size)]

    with closing(replay(model, list(blocks), batches)) as stops:  # type: ignore[type-var]
        for block, run_block in stops:
            left = blocks.pop(block)
            while left:
                hessians = _gather([matrix for site in left for matrix in watched[site]], run_block)
                ready = _first_stage(left, watched, hessians) if options.sequential else left
                # Layers with the same inputs, such as q, k and v, are solved as one.
                sharing: dict[tuple[Hessian, Scheme], list[tuple[Site, WatchedMatrix]]] = {}
                for site in ready:
                    for matrix in filter(hessians.__contains__, watched[site]):
                        sharing.setdefault((hessians[matrix], schemes[site]), []).append((site, matrix))
                solved = {}
                for (hessian, scheme), members in sharing.items():
                    with naming(members[0][0]):
                        stacked = torch.cat([matrix.values for _, matrix in members])
                        weight = gptq(stacked, hessian.matrix(shrinkage), scheme, recipe.scale_dtype, options)
                    first = 0
                    for _, matrix in members:
                        solved[matrix] = weight.select(slice(first, first := first + matrix.outputs))
                for site in ready:
                    yield site, [solved.get(matrix) for matrix in watched[site]]
                left = [site for site in left if site not in ready]
    for sites in blocks.values():
        for site in sites:
            yield site, [None] * len(watched[site])


def _gather(matrices: list[WatchedMatrix], run_block: Callable[[], None]) -> dict[WatchedMatrix, Hessian]:
    """In the order of first use. Matrices that are given the very same tensor share one Hessian."""
    hessians: dict[WatchedMatrix, Hessian] = {}
    last_input, last_hessian = None, None

    def record(matrix: WatchedMatrix, x: torch.Tensor) -> None:
        nonlocal last_input, last_hessian
        if last_hessian and x is last_input and hessians.setdefault(matrix, last_hessian) is last_hessian:
            return
        if matrix not in hessians:
            hessians[matrix] = Hessian(matrix.inputs)
        last_input, last_hessian = x, hessians[matrix]
        last_hessian.add(x)

    for matrix in matrices:
        matrix.on_input = record
    run_block()
    for matrix in matrices:
        matrix.on_input = None
    return {matrix: hessian for matrix, hessian in hessians.items() if hessian.tokens}


def _first_stage(
    sites: list[Site], watched: dict[Site, list[WatchedMatrix]], hessians: dict[WatchedMatrix, Hessian]
) -> list[Site]:
    """The sites that take the block's first input still to be dealt with."""
    first = next(iter(hessians.values()), None)
    return [site for site in sites if any(hessians.get(matrix) is first for matrix in watched[site])]
