"""A whole model as native code runs it, and the probe that it must pass."""

from typing import Any

import torch
from torch import nn
from transformers import DynamicCache

from ..text.tokenizer import context_length
from ..weight import Rounding
from .blocks import describe_block
from .cache import NativeLayer
from .parts import Parts, is_norm, is_ordered, is_packed, require
from .rotary import RotaryTable
from .step import PreparedStep
from .structs import Decoder, Layer
from .trace import TOKENS, Call, Trace

# How far a native block may be from the model's own, as a share of what the block adds. The two round activations
# differently here and there, and the native cache is float16.
TOLERANCE = 0.04


class Plan:
    """Raises `Unsupported`, with the reason, for a model that the native path would not get right."""

    def __init__(self, model: Any) -> None:
        trace, config = Trace(model), model.config
        self.dtype, self.output_class = model.dtype, type(trace.output)
        self.embedding, self.head = model.get_input_embeddings(), model.get_output_embeddings()
        self.embedding_scale = getattr(config, "embedding_multiplier", 1)
        self.logit_scale = 1 / getattr(config, "logits_scaling", 1)
        self.logit_softcap = getattr(config, "final_logit_softcapping", None)
        self.width = self.embedding.weight.shape[1]
        self.longest = _longest_context(model)

        calls = trace.inside(model.base_model)
        listed = {item for child in model.base_model.children() if isinstance(child, nn.ModuleList) for item in child}
        blocks = [call for call in calls if call.module in listed]
        tables = [call.module for call in calls if isinstance(call.module, nn.Embedding)]
        rotaries = [call for call in calls if isinstance(call.output, tuple) and call.module not in listed]
        plain = blocks and is_norm(calls[-1].module) and len(blocks) + len(tables) + len(rotaries) + 1 == len(calls)
        require(plain and tables[:1] == [self.embedding] and len(tables) <= 2, "it is not a plain stack of blocks")
        self.position_embedding = tables[1] if len(tables) == 2 else None
        require(all(type(table).forward is nn.Embedding.forward for table in tables[1:]), "its positions are unusual")
        self.rotaries = [RotaryTable(call) for call in rotaries]

        self.parts = Parts()
        layers = [describe_block(call.module, trace, self.parts, self.width) for call in blocks]
        for layer, call, window in zip(layers, blocks, _windows(model, trace, len(blocks)), strict=True):
            layer.window, layer.rotary = window, _rotary_index(call, rotaries, trace)
            size = self.rotaries[layer.rotary].size if layer.rotary >= 0 else 0
            require(size <= layer.head_size and size % 2 == 0, "its rotary positions are unusual")
        self.heads = [(layer.key_heads, layer.head_size) for layer in layers]
        final_norm = self.parts.norm(calls[-1].module, self.width)
        self.decoder = Decoder((Layer * len(layers))(*layers), self.width, 0, final_norm)
        self._layers = layers  # They own their arrays of experts.
        roundings = {matrix.rounding for matrix in self.parts.matrices}
        require(max(roundings) < Rounding.TOKEN, "its activations are static, or have one scale a token")
        require(roundings in ({Rounding.NONE}, {Rounding.ONCE}), "its layers round their activations in different ways")
        self.decoder.rounded = roundings.pop()
        head = self.head.weight.matrices[0] if is_packed(self.head) and not is_ordered(self.head) else None
        if head and head.inputs == self.width and head.rounding < Rounding.TOKEN:
            self.decoder.head = self.parts.linear(self.head)
            self.decoder.head_rounding = self.parts.matrices[-1].rounding
        self.vocabulary = self.decoder.head.weight.outputs  # Zero if the head runs in PyTorch.
        self.head_is_final = self.logit_scale == 1 and not self.logit_softcap and self.dtype == torch.float32
        self._probe(trace, [call.input for call in (*blocks, calls[-1])])

    def forward(
        self,
        ids: torch.Tensor | None,
        embeddings: torch.Tensor | None,
        positions: torch.Tensor,
        bounds: tuple[int, int],
        mask: torch.Tensor | None,
        caches: list[NativeLayer],
        kept: int,
    ) -> torch.Tensor:
        """The logits of each sequence's last `kept` tokens. `positions` [batch, tokens] lie within `bounds`.

        `mask` is bool [batch, cached and new tokens], contiguous.
        """
        self.check_context(bounds[1])
        hidden = self.embed(ids, embeddings, positions)
        step = self.prepare(hidden, [rotary.at(positions, *bounds) for rotary in self.rotaries], mask, caches, kept)
        step.run()
        for cache in caches:
            cache.length += step.struct.tokens
        return self.logits(step)

    def check_context(self, position: int) -> None:
        if self.longest and position >= self.longest:
            raise ValueError(f"The text reaches {position + 1} tokens, past the model's context of {self.longest}.")

    def embed(self, ids: torch.Tensor | None, embeddings: torch.Tensor | None, positions: torch.Tensor) -> torch.Tensor:
        """A new float32 [batch, tokens, width]."""
        hidden = self.embedding.forward(ids).float() if embeddings is None else embeddings.to(torch.float32, copy=True)
        if self.embedding_scale != 1:
            hidden *= self.embedding_scale
        if self.position_embedding is not None:
            hidden += self.position_embedding.forward(positions)
        return hidden.contiguous()

    def prepare(
        self,
        hidden: torch.Tensor,
        tables: list[torch.Tensor],
        mask: torch.Tensor | None,
        caches: list[NativeLayer],
        kept: int,
        room: int | None = None,
    ) -> PreparedStep:
        """`room` is how many tokens the caches and the mask must hold beyond the cached ones, if more than these."""
        batch, tokens, _ = hidden.shape
        past = caches[0].length
        total = past + (room or tokens)
        if mask is not None and mask.shape != (batch, total):
            raise ValueError(f"attention_mask is {list(mask.shape)}, but the cache and input make {[batch, total]}.")
        for cache, (heads, size) in zip(caches, self.heads, strict=True):
            if cache.length != past:
                raise ValueError("The layers of the cache hold different numbers of tokens.")
            cache.reserve((batch, heads, size), total)
        return PreparedStep(self.decoder, hidden, tables, mask, caches, kept)

    def logits(self, step: PreparedStep) -> torch.Tensor:
        logits = self.head.forward(step.normed.to(self.head.weight.dtype)) if step.logits is None else step.logits
        if self.logit_scale != 1:
            logits *= self.logit_scale
        if self.logit_softcap:
            logits.div_(self.logit_softcap).tanh_().mul_(self.logit_softcap)
        return logits.to(self.dtype)

    def _probe(self, trace: Trace, states: list[torch.Tensor]) -> None:
        """`states` went into each block and the final norm. Each part starts from its own, so errors can't pile up."""
        noise = 4 * torch.finfo(self.dtype).eps

        def compare(part: str, ours: torch.Tensor, theirs: torch.Tensor, before: torch.Tensor | int = 0) -> None:
            require(ours.shape == theirs.shape, f"its {part} has another shape than the native one")
            ours, theirs = ours.float(), theirs.float()
            allowed = (TOLERANCE + noise) * (theirs - before).norm(dim=-1) + noise * theirs.norm(dim=-1)
            # One token may sit on the edge between two experts.
            require(
                ((ours - theirs).norm(dim=-1) <= allowed).sum() >= TOKENS - is_mixture,
                f"its {part} computes something that the native one does not",
            )

        is_mixture = any(layer.experts > 1 for layer in self._layers)
        compare("embedding", self.embed(trace.ids, None, trace.positions), states[0])
        tables = [rotary.compute(trace.positions) for rotary in self.rotaries]
        caches = [NativeLayer(self.dtype) for _ in self.heads]
        for index, before in enumerate(states):
            hidden = before.to(torch.float32, copy=True).contiguous()
            step = self.prepare(hidden, tables, None, caches, TOKENS)
            step.struct.first_layer, step.struct.end_layer = index, min(index + 1, len(caches))
            if index == len(caches):
                step.run()
                compare("head", self.logits(step), trace.output.logits)
            else:
                step.struct.logits = None
                step.run()
                compare(f"block {index}", hidden, states[index + 1], before)


def _windows(model: Any, trace: Trace, count: int) -> list[int]:
    """Each layer's sliding window, or zero. No short probe could show one, so the model's own cache is asked."""
    config = model.config
    kinds = set(getattr(config, "layer_types", None) or ())
    plain = kinds <= {"full_attention", "sliding_attention"} and not getattr(config, "attention_chunk_size", None)
    layers = DynamicCache(config=config).layers
    require(plain and len(layers) == count, "its attention is neither full nor sliding")
    windows = [getattr(layer, "sliding_window", 0) for layer in layers]
    require(not any(windows) or _masks_by_window(model, trace), "its config has a sliding_window that its code ignores")
    return windows


def _masks_by_window(model: Any, trace: Trace) -> bool:
    """The cache obeys a window in any config, such as one left over in a Llama's, where the mask does not."""
    window = model.config.sliding_window
    try:
        model.config.sliding_window = 2 if window == 1 else 1
        return not torch.equal(Trace(model).output.logits, trace.output.logits)
    finally:
        model.config.sliding_window = window


def _rotary_index(block: Call, rotaries: list[Call], trace: Trace) -> int:
    if not all(getattr(call.module, "use_rope", True) for call in trace.inside(block.module)):
        return -1
    given = [*block.args, *block.kwargs.values()]
    return next((index for index, call in enumerate(rotaries) if any(value is call.output for value in given)), -1)


def _longest_context(model: Any) -> int | None:
    """These scalings stretch the context past what the config states."""
    rope = getattr(model.config, "rope_parameters", None) or {}
    stretch = (rope.get("factor") or 1) if rope.get("rope_type") in ("linear", "dynamic", "yarn") else 1
    length = context_length(model)
    return length and int(length * stretch)
