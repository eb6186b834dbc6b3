"""The structures of csrc/runtime/decoder.h, field for field."""

from ctypes import POINTER, Structure, c_float, c_int64, c_void_p
from typing import Any

from ..kernels.library import Weight

PAGE = 32
PANEL = 32
MAX_HEAD_SIZE = 256
MAX_QUERIES = 48
# Widths are whole numbers of the widest vector.
LANES = 16


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Vector(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "type"))


class Norm(Structure):
    _fields_ = _fields((Vector, "weight bias"), (c_int64, "centered"), (c_float, "epsilon offset"))


class Linear(Structure):
    _fields_ = _fields((Weight, "weight"), (Vector, "bias"))


class Mlp(Structure):
    _fields_ = _fields((Linear, "gate up down"), (c_int64, "up_panel"))


class Layer(Structure):
    _fields_ = _fields(
        (Norm, "attention_norm query_norm key_norm attention_out_norm mlp_norm mlp_out_norm"),
        (Linear * 3, "projections"),
        (Linear, "out"),
        (POINTER(Mlp), "mlps"),
        (Vector, "router"),
        (c_int64, "experts chosen_experts renormalize heads key_heads head_size window rotary activation"),
        (c_float, "attention_scale softcap residual_scale"),
    )


class Decoder(Structure):
    _fields_ = _fields(
        (POINTER(Layer), "layers"),
        (c_int64, "width rounded"),
        (Norm, "final_norm"),
        (Linear, "head"),
        (c_int64, "head_rounding"),
    )


class Step(Structure):
    _fields_ = _fields(
        (c_int64, "batch tokens past mask_width kept first_layer end_layer"),
        (c_void_p, "hidden mask rotaries caches normed logits"),
    )
