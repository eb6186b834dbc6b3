import pytest
import torch

from optimum.intel.neural_compressor.weight import BITS, SLICE_CODES, QuantizedWeight, Scheme, pack_bits, unpack_bits


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("count", [1, 3, 8, 13, 33, 64, 67])
def test_each_row_is_one_little_endian_bit_stream(bits, count):
    codes = torch.randint(2**bits, (5, count), dtype=torch.uint8, generator=torch.Generator().manual_seed(count))
    words = pack_bits(codes, bits)
    for row, packed in zip(codes.tolist(), words, strict=True):
        assert int.from_bytes(packed.numpy().tobytes(), "little") == sum(code << i * bits for i, code in enumerate(row))
    assert torch.equal(unpack_bits(words, bits, count), codes)


@pytest.mark.parametrize("bits", BITS)
def test_large_and_transposed_codes_pack_like_their_rows(bits):
    generator = torch.Generator().manual_seed(bits)
    codes = torch.randint(2**bits, (SLICE_CODES // 2 - 3, 5), dtype=torch.uint8, generator=generator).T
    words = pack_bits(codes, bits)
    assert torch.equal(words, torch.cat([pack_bits(row[None].contiguous(), bits) for row in codes]))
    assert torch.equal(unpack_bits(words.T.contiguous().T, bits, codes.shape[1]), codes)


@pytest.mark.parametrize(("inputs", "size"), [(256, 128), (576, 64), (96, 32), (48, 16), (24, 8), (50, -1)])
def test_a_group_size_that_does_not_divide_gives_way_to_the_largest_that_does(inputs, size):
    assert Scheme(4, 128, False).fitted(inputs).group_size == size


def test_a_weight_whose_parts_disagree_can_not_be_made():
    with pytest.raises(ValueError, match="the scales"):
        QuantizedWeight(Scheme(4, 32, True), 64, torch.zeros(3, 8, dtype=torch.int32), torch.ones(3, 1), None)


@pytest.mark.parametrize("rows", [slice(None, None, 3), slice(None, None, 9)])
def test_some_rows_of_a_weight_of_one_word_a_row_give_their_codes(rows):
    codes = torch.arange(24, dtype=torch.uint8).view(6, 4)
    weight = QuantizedWeight.from_codes(Scheme(8, -1, True), codes, torch.ones(6, 1), None)
    assert torch.equal(weight.select(rows).codes(), codes[rows])
