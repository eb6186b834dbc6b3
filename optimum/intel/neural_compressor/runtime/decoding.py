"""The token loop of greedy search and sampling.

On a small model, Transformers' own loop takes a third as long as the model. This one gives the same tokens from the
same seed, and leaves every case that it does not know to that one.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import (
    EosTokenCriteria,
    GenerationMixin,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    TopPLogitsWarper,
)

from .cache import adopt
from .forward import CACHE, NativeForward
from .plan import Plan
from .planned import is_switched_on
from .stepper import Stepper

# Generation steps that a model, or a wrapper around it, may have replaced with its own.
STOCK_STEPS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
# Up to this many candidates, top-p sorts them alone rather than the whole vocabulary.
FEW_CANDIDATES = 1024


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
    layers, batch = adopt(output[CACHE], len(plan.heads), plan.dtype), len(ids)
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    starts = [layers[0].length] * batch if positions is None else (positions[:, -1] + 1).expand(batch).tolist()
    step = Stepper(plan, layers, starts, None if mask is None or mask.all() else mask[:, : layers[0].length] != 0)
    processors = [_quicker(processor) for processor in logits_processor]
    criteria = [_quicker_criterion(criterion) for criterion in stopping_criteria]
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    scores, text, finished = output.logits[:, -1].float().numpy(), ids.long().numpy(), [False] * batch

    while True:
        for processor in processors:
            scores = processor(text, scores)
        if generation_config.do_sample:
            tokens = torch.multinomial(torch.from_numpy(scores).softmax(-1), 1).numpy()[:, 0]
        else:
            tokens = scores.argmax(-1)
        if pads and any(finished):
            tokens[finished] = int(generation_config._pad_token_tensor)
        text = np.concatenate([text, tokens[:, None]], axis=1)
        if streamer is not None:
            streamer.put(torch.from_numpy(tokens))
        for criterion in criteria:
            finished = [old or new for old, new in zip(finished, criterion(text), strict=True)]
        if all(finished):
            break
        scores = step(tokens)
    if streamer is not None:
        streamer.end()
    return torch.from_numpy(text)


def _quicker_criterion(criterion: Any) -> Callable[[np.ndarray], list[bool]]:
    if type(criterion) is MaxLengthCriteria:
        return lambda text: [text.shape[1] >= criterion.max_length] * len(text)
    if type(criterion) is EosTokenCriteria:
        ends = set(criterion.eos_token_id.flatten().tolist())
        return lambda text: [token in ends for token in text[:, -1].tolist()]
    return lambda text: torch.as_tensor(criterion(torch.from_numpy(text), None)).bool().expand(len(text)).tolist()


def _quicker(processor: Any) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """The same scores as `processor` gives. The common ones do far more work than they need."""
    if type(processor) is MinNewTokensLengthLogitsProcessor:
        return _forbid_end(processor.prompt_length_to_skip + processor.min_new_tokens, processor.eos_token_id)
    if type(processor) is MinLengthLogitsProcessor:
        return _forbid_end(processor.min_length, processor.eos_token_id)
    if type(processor) is TopPLogitsWarper and processor.filter_value == -torch.inf:
        processor = functools.partial(_top_p, processor)
    return lambda text, scores: processor(torch.from_numpy(text), torch.from_numpy(scores)).float().numpy()


def _forbid_end(length: int, end_tokens: torch.Tensor) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    ends = end_tokens.flatten().tolist()

    def process(text: np.ndarray, scores: np.ndarray) -> np.ndarray:
        if text.shape[1] < length:
            scores = scores.copy()
            scores[:, [end for end in ends if 0 <= end < scores.shape[1]]] = -np.inf
        return scores

    return process


def _top_p(processor: Any, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    candidates = int((scores != -torch.inf).sum(-1).max())
    if not 0 < candidates <= FEW_CANDIDATES:
        return processor(ids, scores)
    best, places = scores.topk(candidates)
    return torch.full_like(scores, -torch.inf).scatter_(1, places, processor(ids, best))
