"""The token loop of greedy search and sampling.

On a small model, Transformers' own loop takes a third as long as the model. This one gives the same tokens from the
same seed, and leaves every case that it does not know to that one.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import (
    EosTokenCriteria,
    GenerationMixin,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    TopPLogitsWarper,
)

from .forward import CACHE, NativeForward, is_switched_on
from .plan import Plan

# Generation steps that a model, or a wrapper around it, may have replaced with its own.
STOCK_STEPS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
# Up to this many candidates, top-p sorts them alone rather than the whole vocabulary.
FEW_CANDIDATES = 1024

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@functools.cache
def install() -> None:
    """Transformers looks the loop up on the class, so that is where it is wrapped. Other models pass through."""
    stock = GenerationMixin._sample

    @functools.wraps(stock)
    def sample(self: Any, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        plan = None if args else _plan_for(self, **kwargs)
        return _decode(self, plan, input_ids, **kwargs) if plan else stock(self, input_ids, *args, **kwargs)

    GenerationMixin._sample = sample


def _plan_for(
    model: Any,
    logits_processor: Any = None,
    stopping_criteria: Any = None,
    generation_config: Any = None,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> Plan | None:
    forward = vars(model).get("forward")
    if (
        not isinstance(forward, NativeForward)
        or not is_switched_on()
        or model._forward_hooks
        or model._forward_pre_hooks
    ):
        return None
    if (
        synced_gpus
        or generation_config.return_dict_in_generate
        or inputs.get(CACHE) is None
        or not inputs.get("use_cache")
    ):
        return None
    if any(
        getattr(getattr(model, step), "__func__", None) is not getattr(GenerationMixin, step) for step in STOCK_STEPS
    ):
        return None
    if any(len(inspect.signature(processor.__call__).parameters) > 2 for processor in logits_processor):
        return None
    plan = forward.plan_for(inputs)
    return plan if isinstance(plan, Plan) else None


def _decode(
    model: Any,
    plan: Plan,
    ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> torch.Tensor:
    output = model._prefill(ids, generation_config, inputs, is_first_iteration=not generation_config.is_assistant)
    logits, layers = output.logits, output[CACHE].layers
    mask, given_positions = inputs.get("attention_mask"), inputs.get("position_ids")
    mask = None if mask is None or mask.all() else mask != 0
    starts = [layers[0].length] if given_positions is None else (given_positions[:, -1] + 1).tolist()
    positions, lowest, highest = torch.tensor(starts).expand(len(ids))[:, None], min(starts), max(starts)
    processors = [_quicker(processor) for processor in logits_processor]
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    finished = [False] * len(ids)

    while True:
        scores = logits[:, -1].float()
        for processor in processors:
            scores = processor(ids, scores)
        if generation_config.do_sample:
            tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0]
        else:
            tokens = torch.from_numpy(scores.float().numpy().argmax(-1))  # Many times as fast as torch's.
        if pads and any(finished):
            tokens[torch.tensor(finished)] = generation_config._pad_token_tensor
        column = tokens[:, None]
        ids = torch.cat([ids, column], dim=1)
        if streamer is not None:
            streamer.put(tokens)
        for criterion in stopping_criteria:
            finished = [old or new for old, new in zip(finished, _stops(criterion, ids, tokens), strict=True)]
        if all(finished):
            break
        if mask is not None:
            mask = torch.cat([mask, mask.new_ones(len(mask), 1)], dim=1)
        logits = plan.forward(column, None, positions, (lowest, highest), mask, layers, kept=1)
        positions, lowest, highest = positions + 1, lowest + 1, highest + 1
    if streamer is not None:
        streamer.end()
    return ids


def _stops(criterion: Any, ids: torch.Tensor, tokens: torch.Tensor) -> list[bool]:
    if type(criterion) is MaxLengthCriteria:
        return [ids.shape[1] >= criterion.max_length] * len(ids)
    if type(criterion) is EosTokenCriteria:
        ends = criterion.eos_token_id.tolist()
        return [token in ends if isinstance(ends, list) else token == ends for token in tokens.tolist()]
    return torch.as_tensor(criterion(ids, None)).bool().expand(len(ids)).tolist()


def _quicker(processor: Any) -> Processor:
    """The same scores as `processor` gives, for the common ones that do far more work than they need."""
    if type(processor) is MinNewTokensLengthLogitsProcessor:
        return functools.partial(
            _forbid_end, processor.prompt_length_to_skip + processor.min_new_tokens, processor.eos_token_id
        )
    if type(processor) is MinLengthLogitsProcessor:
        return functools.partial(_forbid_end, processor.min_length, processor.eos_token_id)
    if type(processor) is TopPLogitsWarper and processor.filter_value == -torch.inf:
        return functools.partial(_top_p, processor)
    return processor


def _forbid_end(length: int, ends: torch.Tensor, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    if ids.shape[1] >= length:
        return scores
    values = scores.float().numpy().copy()
    values[:, [end for end in ends.flatten().tolist() if 0 <= end < values.shape[1]]] = -torch.inf
    return torch.from_numpy(values)


def _top_p(processor: Any, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    candidates = int((scores != -torch.inf).sum(-1).max())
    if not 0 < candidates <= FEW_CANDIDATES:
        return processor(ids, scores)
    best, places = scores.topk(candidates)
    return torch.full_like(scores, -torch.inf).scatter_(1, places, processor(ids, best))
