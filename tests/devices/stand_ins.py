"""What PyTorch's low-bit ops for CUDA and XPU compute and demand, for the simulated device.

They show that we call the ops as we understand them. Only a GPU shows that we understand them.
"""

import torch


def places(outputs, inputs, inner_tiles):
    """Where CUDA's op keeps each code, as an index and a shift. A tile is 8 outputs by 16 inputs, over 32 lanes."""
    n, k = torch.arange(outputs)[:, None], torch.arange(inputs)[None, :]
    tile, lane = k // 16, n % 8 * 4 + k % 8 // 2
    value = tile % 2 * 4 + k % 16 // 8 * 2 + k % 2
    index = torch.broadcast_tensors(n // 8, tile // inner_tiles, lane, tile % inner_tiles // 2)
    return index, value // 2 * 4 + value % 2 * 16


def convert_for_cuda(pairs, inner_tiles):
    assert pairs.dtype == torch.uint8 and pairs.is_contiguous()
    codes = torch.stack((pairs >> 4, pairs & 15), -1).flatten(1).cpu().int()
    (outputs, inputs), (index, shifts) = codes.shape, places(*codes.shape, inner_tiles)
    packed = torch.zeros(outputs // 8, inputs // 16 // inner_tiles, 32, inner_tiles // 2, dtype=torch.int32)
    return packed.index_put_(index, codes << shifts.int(), accumulate=True).to(pairs.device)


def int4_on_cuda(x, packed, group, parameters):
    assert x.dtype == parameters.dtype == torch.bfloat16 and x.dim() == 2 and group in (32, 64, 128, 256)
    assert all(each.is_contiguous() for each in (x, packed, parameters)) and packed.dtype == torch.int32
    index, shifts = places(8 * len(packed), x.shape[1], 2 * packed.shape[3])
    scales, offsets = parameters.cpu().float().repeat_interleave(group, 0).unbind(-1)
    values = ((packed.cpu()[index] >> shifts & 15) - 8).T * scales + offsets
    return (x.cpu().float() @ values).to(x)


def int4_on_xpu(x, words, group, scales, zeros):
    assert (words.dtype, scales.dtype, zeros.dtype) == (torch.int32, x.dtype, torch.int8) and group % 32 == 0
    assert all(each.is_contiguous() for each in (x, words, scales, zeros)) and x.dim() == 2
    codes = (words.cpu()[..., None] >> 4 * torch.arange(8) & 15).flatten(1).T
    scales, zeros = (each.cpu().float().repeat_interleave(group, 0) for each in (scales, zeros))
    return (x.cpu().float() @ ((codes - zeros) * scales)).to(x)


def int8(x, codes, scales):
    assert codes.dtype == torch.int8 and x.dim() == 2 and scales.dim() == 1
    return (x.cpu().float() @ codes.cpu().float().T * scales.cpu()).to(x.device)


def int8_by_int8(left, right):
    assert left.dtype == right.dtype == torch.int8 and len(left) > 16 and not any(size % 8 for size in right.shape)
    return (left.cpu().int() @ right.cpu().int()).to(left.device)


STAND_INS = {
    "_convert_weight_to_int4pack": convert_for_cuda,
    "_weight_int4pack_mm": int4_on_cuda,
    "_weight_int4pack_mm_with_scales_and_zeros": int4_on_xpu,
    "_weight_int8pack_mm": int8,
    "_int_mm": int8_by_int8,
}
