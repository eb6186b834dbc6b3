"""What `best` is tuned towards: the float model's predictions."""

from dataclasses import replace
from typing import Any

import torch

from ....configuration.weight_spec import WeightSpec
from ...calibration.samples import write_samples
from ...model.probe import run
from ...model.targets import Target
from ...ranks import Ranks
from ...resume.journal import Tensors

# The likeliest tokens are kept at each position, and all the others as one.
KEPT_TOKENS = 128


def note_predictions(
    model: Any, spec: WeightSpec, targets: list[Target], samples: list[torch.Tensor], ranks: Ranks
) -> Tensors:
    """On the calibration text, then on half as much that is new: GPTQ has cancelled much of the error on the former."""
    assert spec.calibration
    new = replace(spec.calibration, samples=-(-len(samples) // 2), seed=spec.calibration.seed + 1)
    new = replace(new, length=max(map(len, samples)))
    samples = [*samples, *write_samples(model, replace(spec, calibration=new), targets, ranks)]
    own: Tensors = {}
    for index in ranks.progress(ranks.own(range(len(samples))), "Noting the float predictions", "window"):
        logits = run(model, samples[index][None]).logits[0]
        values, ids = logits.topk(min(KEPT_TOKENS, logits.shape[-1] // 2))
        values -= logits.logsumexp(1, keepdim=True)
        noted = {"text": samples[index].clone(), "values": values, "ids": ids.int()}
        own |= {f"{index}/{name}": tensor.cpu() for name, tensor in noted.items()}
    return {name: tensor for part in ranks.gather(own) for name, tensor in part.items()}


def sample_count(predictions: Tensors) -> int:
    return sum(name.endswith("/text") for name in predictions)


def divergence(model: Any, predictions: Tensors, index: int) -> torch.Tensor:
    """The mean KL on one sample."""
    text, expected, ids = (predictions[f"{index}/{name}"].to(model.device) for name in ("text", "values", "ids"))
    actual = run(model, text[None]).logits[0].log_softmax(1).gather(1, ids.long())
    expected_rest, actual_rest = ((1 - each.exp().sum(1)).clamp(min=1e-5) for each in (expected, actual))
    return ((expected.exp() * (expected - actual)).sum(1) + expected_rest * (expected_rest / actual_rest).log()).mean()
