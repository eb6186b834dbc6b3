"""GPTQ's `qzeros`. Version 1 stores one less than each zero point, and each tool and release subtracts in its own way.

A convention takes int32 [groups, words], the layer's bits and its outputs, and gives uint8 [groups, outputs].
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from ...weight import pack_bits, unpack_bits
from ..pickles import UnsupportedFile
from .layer import read_version, section

Convention = Callable[[torch.Tensor, int, int], torch.Tensor]

# What is subtracted from successive words. It is a one in each field, except at 3 bits, where GPTQModel had it wrong.
SUBTRACTED = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}
# GPTQModel shifts 3 bits field by field from 7.0, and from somewhere in the builds before it that say 6.1.
LAST_BY_WORD, FIRST_BY_FIELD = (6, 1), (7,)
# Until then, a layer with `dynamic` bits was shifted as if it had the model's.
FIRST_BY_OWN_BITS = (7, 3, 2)

exact: Convention = unpack_bits


def wrapped(words: torch.Tensor, bits: int, outputs: int) -> torch.Tensor:
    """Each field on its own, so 0 is stored as the highest code."""
    return unpack_bits(words, bits, outputs) + 1 & 2**bits - 1


def unnamed(words: torch.Tensor, bits: int, outputs: int) -> torch.Tensor:
    """All conventions agree until a zero point is 0. AutoGPTQ then overwrites the later ones of its word."""
    if (middle := _symmetric(words, bits, outputs)) is not None:
        return middle
    if not (values := wrapped(words, bits, outputs)).all():
        raise UnsupportedFile(
            "it has zero points of 0 in version 1 of GPTQ, where AutoGPTQ and early auto-round lose those beside them, "
            "and its config names no tool that keeps them. Quantize the float model again"
        )
    return values


def convention_of(settings: Mapping[str, Any]) -> Convention:
    """For the tensors of version 1, by the tool and the release that the config names."""
    meta = section(settings, "meta")
    if found := re.search(r"gptqmodel:?([\w.]*)", f"{meta.get('packer')} {meta.get('quantizer')}".lower()):
        return partial(_gptqmodel, read_version(found[1]), settings.get("bits"))
    # auto-round sums a word's fields, and so borrows: from 0.6 in its own format, and from 0.13 in AutoGPTQ's.
    first = (0, 6) if "packing_format" in settings else (0, 13)
    return _auto_round if read_version(settings.get("autoround_version")) >= first else unnamed


def _auto_round(words: torch.Tensor, bits: int, outputs: int) -> torch.Tensor:
    return unnamed(words, bits, outputs) if bits == 3 else unpack_bits(_by_word(words, bits), bits, outputs)


def _gptqmodel(version: tuple[int, ...], model_bits: Any, words: torch.Tensor, bits: int, outputs: int) -> torch.Tensor:
    # Saving a loaded model again changes the version in its config, but not its tensors.
    if (values := _symmetric(words, bits, outputs)) is not None:
        return values
    eras = [
        (version < FIRST_BY_FIELD, _by_word, model_bits),
        (not version or LAST_BY_WORD <= version < FIRST_BY_OWN_BITS, _by_field_at_3_bits, model_bits),
        (not version or version >= FIRST_BY_OWN_BITS, _by_field_at_3_bits, bits),
    ]
    first, *others = (restore(words, shifted_as) for is_possible, restore, shifted_as in eras if is_possible)
    if not all(torch.equal(first, other) for other in others):
        raise UnsupportedFile(
            "releases of GPTQModel store its zero points in different ways, and the meta.quantizer of its config "
            "names no release, or a build between two"
        )
    return unpack_bits(first, bits, outputs)


def _symmetric(words: torch.Tensor, bits: int, outputs: int) -> torch.Tensor | None:
    """The middle code throughout, if some convention makes that of the words. None does so by chance."""
    if bool((words == words[:1]).all()):
        for restored in (_by_field_at_3_bits(words[:1], 3), *(_by_word(words[:1], each) for each in SUBTRACTED)):
            if bool(((values := unpack_bits(restored, bits, outputs)) == 2 ** (bits - 1)).all()):
                return values.repeat(len(words), 1)
    return None


def _by_word(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Undoes one subtraction for a whole word, in which a field of 0 borrows from the next."""
    constants = torch.tensor(SUBTRACTED[bits])
    return (words.long() + constants[torch.arange(words.shape[1]) % len(constants)]).int()


def _by_field_at_3_bits(words: torch.Tensor, bits: int) -> torch.Tensor:
    if bits != 3:
        return _by_word(words, bits)
    width = words.shape[1]
    return pack_bits(wrapped(words, 3, -(-width * 32 // 3)), 3)[:, :width]
