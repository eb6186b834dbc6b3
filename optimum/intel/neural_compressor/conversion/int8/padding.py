"""Which rows of a layer's input are padding, told from the masks that the modules around it were called with."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel

IGNORED_LABEL = -100


class Frame(NamedTuple):
    """What holds inside one call of a module. Masks are bool [batch, positions], and true for what is real."""

    mask: torch.Tensor | None = None
    is_audio: bool = False  # The mask is over samples of sound, of which layers see fewer frames.
    has_encoder: bool = False  # The mask is the decoder's, and an encoder is called from here too.
    encoded: torch.Tensor | None = None  # What cross-attention reads,
    encoded_mask: torch.Tensor | None = None  # and its mask.


class Padding:
    def __init__(self) -> None:
        self.frames = [Frame()]

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in model.modules():
                names = list(inspect.signature(module.forward).parameters)
                if "attention_mask" in names:
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, names), with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def real_rows(self, x: torch.Tensor) -> torch.Tensor:
        """[..., inputs] to [rows, inputs]."""
        frame = self.frames[-1]
        mask = frame.encoded_mask if x is frame.encoded else frame.mask
        rows = x.detach().reshape(-1, x.shape[-1])
        if mask is not None and frame.is_audio and x.dim() == 3 and len(x) == len(mask):
            mask = F.interpolate(mask[:, None].float(), x.shape[1])[:, 0] > 0
        # Some models put batch and positions in one axis.
        fits = mask is not None and x.shape[:-1] in (mask.shape, (mask.numel(),))
        return rows[mask.flatten()] if mask is not None and fits and not mask.all() else rows

    def _enter(self, names: list[str], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.frames.append(outer := self.frames[-1])
        self.frames[-1] = _frame(module, dict(zip(names, args, strict=False)) | kwargs, names, outer)

    def _leave(self, *call: Any) -> None:
        self.frames.pop()


def _frame(module: nn.Module, given: dict[str, Any], names: list[str], outer: Frame) -> Frame:
    if "decoder_input_ids" in names:
        mask = _mask(given.get("decoder_attention_mask"))
        if mask is None and (labels := _ids(given.get("labels"))) is not None:
            mask = labels != IGNORED_LABEL
        return Frame(outer.mask if mask is None else mask, has_encoder=True)
    frame, encoded = outer, given.get("encoder_hidden_states")
    is_model = isinstance(module, PreTrainedModel)
    if is_model and outer.has_encoder:
        frame = Frame(None if encoded is None else outer.mask)
    if torch.is_tensor(encoded) and encoded is not frame.encoded:
        frame = frame._replace(encoded=encoded, encoded_mask=_mask(given.get("encoder_attention_mask")))
    if (mask := _mask(given.get("attention_mask"))) is not None:
        frame = frame._replace(mask=mask, is_audio=given.get("input_values") is not None)
    if is_model and (ids := _ids(given.get("input_ids"))) is not None:
        frame = frame._replace(mask=_mask_of_ids(module, ids, frame.mask, given))
    return frame


def _mask_of_ids(model: Any, ids: torch.Tensor, mask: torch.Tensor | None, given: dict[str, Any]) -> Any:
    """A mask also covers the tokens in a cache, and does not tell the texts that `generate` has finished."""
    mask = None if mask is None or len(mask) != len(ids) else mask[:, -ids.shape[1] :]
    cache, pad = given.get("past_key_values"), getattr(model.config, "pad_token_id", None)
    goes_on = hasattr(cache, "get_seq_length") and cache.get_seq_length() > 0  # type: ignore[union-attr]
    if not isinstance(pad, int) or (mask is not None and not goes_on):
        return mask
    real = ids != pad
    real[:, 0] |= given.get("encoder_hidden_states") is not None and not goes_on  # A decoder may start from that token.
    return real


def _mask(value: Any) -> torch.Tensor | None:
    return value != 0 if torch.is_tensor(value) and value.dim() == 2 and not (value < 0).any() else None


def _ids(value: Any) -> torch.Tensor | None:
    return value if torch.is_tensor(value) and value.dim() == 2 else None
