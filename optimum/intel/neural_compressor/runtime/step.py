"""The one native call."""

import ctypes
from array import array

import torch

from ..kernels import library
from ..kernels.native import address
from .cache import NativeLayer
from .structs import Decoder, Step


class PreparedStep:
    """A `Step` over all layers, with everything that it points to. `Plan.prepare` checks the shapes."""

    def __init__(
        self,
        decoder: Decoder,
        hidden: torch.Tensor,
        tables: list[torch.Tensor],
        mask: torch.Tensor | None,
        caches: list[NativeLayer],
        kept: int,
    ) -> None:
        batch, tokens, width = hidden.shape
        vocabulary = decoder.head.weight.outputs  # Zero if the head runs in PyTorch.
        self.decoder = decoder
        self.normed = hidden.new_empty(batch, kept, width)
        self.logits = hidden.new_empty(batch, kept, vocabulary) if vocabulary else None
        self.rotaries = array("q", [field for table in tables for field in (table.data_ptr(), table.shape[-1])])
        self._caches = array("q", [field for cache in caches for field in cache.fields])
        self._held = hidden, tables, mask, [cache.store for cache in caches]
        self.struct = Step(
            batch=batch,
            tokens=tokens,
            past=caches[0].length,
            mask_width=0 if mask is None else mask.shape[1],
            kept=kept,
            end_layer=len(caches),
            hidden=hidden.data_ptr(),
            mask=address(mask),
            rotaries=self.rotaries.buffer_info()[0],
            caches=self._caches.buffer_info()[0],
            normed=self.normed.data_ptr(),
            logits=address(self.logits),
        )

    def run(self) -> None:
        """Changes the hidden states, and writes past the caches' ends without moving them."""
        arguments = ctypes.byref(self.decoder), ctypes.byref(self.struct), torch.get_num_threads()
        library.check(library.load().c.inc_step(*arguments))
