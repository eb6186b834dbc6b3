"""A packed weight has no float values in memory. Code that looks for them is refused, or it would read address 0."""

from typing import Any, NoReturn

import torch


def refuse_memory(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "A quantized weight has no float values in memory, which safetensors, ONNX, AOTInductor and DLPack need. "
        "Save the whole model with save_pretrained, or take the float copy that weight.dequantize() gives."
    )


class NoStorage(torch.UntypedStorage):
    """On the meta device. Tracers ask a storage only for its size, and which tensors share it."""

    data_ptr = share_memory_ = copy_ = fill_ = resize_ = clone = cpu = tolist = refuse_memory
    __getitem__ = __setitem__ = __reduce__ = refuse_memory
