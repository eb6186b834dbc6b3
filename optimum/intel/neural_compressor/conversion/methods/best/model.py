"""`best` over the whole model: measuring it before its blocks are solved, and tuning it after."""

from functools import partial
from typing import Any

from ...blockwise import Blockwise
from .influence import measure_influence
from .teacher import note_predictions
from .tuning import tune


def best_model(blockwise: Blockwise, on_block: Any) -> None:
    model, spec, ranks, journal = blockwise.model, blockwise.spec, blockwise.ranks, blockwise.journal
    assert spec.calibration
    given = model, spec, list(blockwise.schemes), blockwise.samples, ranks
    predictions = journal.remember("predictions", partial(note_predictions, *given))
    blockwise.quantize(partial(on_block, measured=journal.remember("influence", partial(measure_influence, *given))))

    layers = [target for target in blockwise.schemes if not target.is_embedding]
    weights = {layer: [matrix.unpack().to(layer.device) for matrix in blockwise.matrices[layer]] for layer in layers}  # type: ignore[attr-defined]
    tuned = weights and tune(model, weights, predictions, spec.rounding, ranks, spec.calibration.seed)
    for target, each in (tuned or weights).items():
        blockwise.hold(target, [target.pack_offloaded(weight, spec.rounding) for weight in each])
