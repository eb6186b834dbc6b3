"""The structures of csrc/runtime/decoder.h and encoder.h, field for field."""

from ctypes import POINTER, Structure, c_float, c_int64, c_void_p

from ..kernels.library import Linear, Projection, Vector, fields

PAGE = 32
MAX_HEAD_SIZE = 256
MAX_QUERIES = 48
# Widths are whole numbers of the widest vector.
LANES = 16


class Norm(Structure):
    _fields_ = fields((Vector, "weight bias"), (c_int64, "centered"), (c_float, "epsilon offset"))


class Mlp(Structure):
    _fields_ = fields((Linear, "gate up down"), (c_int64, "up_panel"))


class Layer(Structure):
    _fields_ = fields(
        (Norm, "attention_norm query_norm key_norm attention_out_norm mlp_norm mlp_out_norm"),
        (Linear * 3, "projections"),
        (Linear, "out"),
        (POINTER(Mlp), "mlps"),
        (Vector, "router"),
        (c_int64, "experts chosen_experts renormalize heads key_heads head_size window rotary activation"),
        (c_float, "attention_scale softcap residual_scale"),
    )


class Decoder(Structure):
    _fields_ = fields(
        (POINTER(Layer), "layers"),
        (c_int64, "width rounded"),
        (Norm, "final_norm"),
        (Linear, "head"),
        (c_int64, "head_rounding"),
    )


class Step(Structure):
    _fields_ = fields(
        (c_int64, "batch tokens past mask_width kept first_layer end_layer"),
        (c_void_p, "hidden mask rotaries caches normed logits"),
    )


class EncoderLayer(Structure):
    _fields_ = fields(
        (Norm, "attention_norm mlp_norm"),
        (Projection * 3, "projections"),
        (Projection, "out up down"),
        (c_int64, "rounds_alike norms_first heads head_size activation"),
        (c_float, "attention_scale"),
    )


class Encoding(Structure):
    _fields_ = fields(
        (POINTER(EncoderLayer), "layers"),
        (c_int64, "layer_count batch tokens width first_only"),
        (c_void_p, "input mask output"),
    )
