"""A whole model as native code runs it, and the probe that it must pass."""

import ctypes
from array import array
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache

from ..kernels import library
from ..kernels.native import address
from ..text.tokenizer import context_length
from .blocks import describe_block
from .cache import NativeLayer
from .parts import Parts, is_norm, is_packed, require
from .rotary import RotaryTable
from .structs import Decoder, Layer, Step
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
        for layer, call, window in zip(layers, blocks, _windows(config, len(blocks)), strict=True):
            layer.window, layer.rotary = window, _rotary_index(call, rotaries, trace)
            size = self.rotaries[layer.rotary].size if layer.rotary >= 0 else 0
            require(size <= layer.head_size and size % 2 == 0, "its rotary positions are unusual")
        self.heads = [(layer.key_heads, layer.head_size) for layer in layers]
        final_norm = self.parts.norm(calls[-1].module, self.width)
        self.decoder = Decoder((Layer * len(layers))(*layers), len(layers), self.width, 0, final_norm)
        self._layers = layers  # They own their arrays of experts.
        if is_packed(self.head) and self.head.weight.matrices[0].inputs == self.width:
            self.decoder.head = self.parts.linear(self.head)
        self.vocabulary = self.decoder.head.weight.outputs  # Zero if the head runs in PyTorch.
        roundings = {matrix.round_activations for matrix in self.parts.matrices}
        require(len(roundings) == 1, "only some of its layers round their activations")
        self.decoder.rounded = roundings.pop()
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
        if self.longest and bounds[1] >= self.longest:
            raise ValueError(f"The text reaches {bounds[1] + 1} tokens, past the model's context of {self.longest}.")
        hidden = self._embed(ids, embeddings, positions)
        tables = [rotary.at(positions, *bounds) for rotary in self.rotaries]
        logits = self._logits(hidden, tables, mask, caches, kept, range(len(caches)))
        tokens = hidden.shape[1]
        for cache in caches:
            cache.length += tokens
        return logits

    def _embed(
        self, ids: torch.Tensor | None, embeddings: torch.Tensor | None, positions: torch.Tensor
    ) -> torch.Tensor:
        """A new float32 [batch, tokens, width]."""
        hidden = self.embedding.forward(ids).float() if embeddings is None else embeddings.to(torch.float32, copy=True)
        if self.embedding_scale != 1:
            hidden *= self.embedding_scale
        if self.position_embedding is not None:
            hidden += self.position_embedding.forward(positions)
        return hidden.contiguous()

    def _logits(
        self,
        hidden: torch.Tensor,
        tables: list[torch.Tensor],
        mask: torch.Tensor | None,
        caches: list[NativeLayer],
        kept: int,
        layers: range,
    ) -> torch.Tensor:
        """Runs `layers` and the head, for each sequence's last `kept` tokens."""
        logits = hidden.new_empty(len(hidden), kept, self.vocabulary) if self.vocabulary else None
        normed = self._step(hidden, tables, mask, caches, kept, layers, logits)
        if logits is None:
            logits = self.head.forward(normed.to(self.head.weight.dtype))
        if self.logit_scale != 1:
            logits *= self.logit_scale
        if self.logit_softcap:
            logits.div_(self.logit_softcap).tanh_().mul_(self.logit_softcap)
        return logits.to(self.dtype)

    def _step(
        self,
        hidden: torch.Tensor,
        tables: list[torch.Tensor],
        mask: torch.Tensor | None,
        caches: list[NativeLayer],
        kept: int,
        layers: range,
        logits: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The one native call. It changes `hidden`, writes past the caches' ends, and returns the final norm."""
        batch, tokens, _ = hidden.shape
        past = caches[0].length
        if mask is not None and mask.shape != (batch, past + tokens):
            raise ValueError(
                f"attention_mask is {list(mask.shape)}, but the cache and input make {[batch, past + tokens]}."
            )
        fields = array("q")
        for cache, (heads, size) in zip(caches, self.heads, strict=True):
            if cache.length != past:
                raise ValueError("The layers of the cache hold different numbers of tokens.")
            cache.reserve((batch, heads, size), past + tokens)
            fields.extend(cache.fields)
        rotaries = array("q", [field for table in tables for field in (table.data_ptr(), table.shape[-1])])
        normed = hidden.new_empty(batch, kept, self.width)
        step = Step(
            *(batch, tokens, past, kept, layers.start, layers.stop, hidden.data_ptr(), address(mask)),
            *(rotaries.buffer_info()[0], fields.buffer_info()[0], normed.data_ptr(), address(logits)),
        )
        library.check(
            library.load().c.inc_step(ctypes.byref(self.decoder), ctypes.byref(step), torch.get_num_threads())
        )
        return normed

    def _probe(self, trace: Trace, states: list[torch.Tensor]) -> None:
        """`states` went into each block and the final norm. Each part starts afresh from one, so errors can't pile up."""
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
        compare("embedding", self._embed(trace.ids, None, trace.positions), states[0])
        tables = [rotary.compute(trace.positions) for rotary in self.rotaries]
        caches = [NativeLayer(self.dtype) for _ in self.heads]
        for index, before in enumerate(states):
            hidden = before.to(torch.float32, copy=True).contiguous()
            if index == len(caches):
                compare("head", self._logits(hidden, tables, None, caches, TOKENS, range(0)), trace.output.logits)
            else:
                self._step(hidden, tables, None, caches, TOKENS, range(index, index + 1))
                compare(f"block {index}", hidden, states[index + 1], before)


def _windows(config: Any, count: int) -> list[int]:
    """Each layer's sliding window, or zero. No short probe could show one, so the model's own cache is asked."""
    kinds = set(getattr(config, "layer_types", None) or ())
    plain = kinds <= {"full_attention", "sliding_attention"} and not getattr(config, "attention_chunk_size", None)
    layers = DynamicCache(config=config).layers
    require(plain and len(layers) == count, "its attention is neither full nor sliding")
    return [getattr(layer, "sliding_window", 0) for layer in layers]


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
