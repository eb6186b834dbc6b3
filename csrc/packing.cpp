// Between the neutral form of a weight (each row one little-endian bit stream) and the panels of layout.h.
#include "packing.h"

#include "kernels.h"
#include "scratch.h"
#include "team.h"

namespace inc {
namespace {

INC_INLINE uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
  const uint32_t difference = (word ^ word >> distance) & mask;
  return word ^ difference ^ difference << distance;
}

// Nibbles 0 1 2 3 4 5 6 7 become 0 4 1 5 2 6 3 7, and back.
INC_INLINE uint32_t interleave(uint32_t word) { return swap_bits(swap_bits(word, 0x0000ff00, 8), 0x00f000f0, 4); }
INC_INLINE uint32_t deinterleave(uint32_t word) { return swap_bits(swap_bits(word, 0x00f000f0, 4), 0x0000ff00, 8); }

// Copies one group of one panel in either direction. Padding is all zeros, scales included.
template <bool kPack>
void copy_group(const Weight& weight, int64_t panel, int64_t group, uint32_t* words, uint8_t* scales, uint8_t* zeros) {
  const int64_t row_words = ceil_div(weight.inputs * weight.bits, 32), group_words = weight.group * weight.bits / 32;
  const int64_t lanes = std::min<int64_t>(kPanel, weight.outputs - panel * kPanel);
  const int64_t lines = std::min(group_words, row_words - group * group_words);
  const int64_t scale_size = size_of(weight.scale_type), groups = weight.groups();
  const auto copy = [](auto& neutral, auto& packed) { kPack ? packed = neutral : neutral = packed; };

  uint8_t* header = weight.header(panel, group);
  uint8_t* packed_zeros = header + weight.scale_bytes();
  uint32_t* packed = reinterpret_cast<uint32_t*>(header + weight.header_bytes());
  if (kPack && (lanes < kPanel || lines < group_words)) std::memset(header, 0, weight.group_bytes());
  for (int64_t lane = 0; lane < lanes; ++lane) {
    const int64_t output = panel * kPanel + lane, place = output * groups + group;
    for (int byte = 0; byte < scale_size; ++byte)
      copy(scales[place * scale_size + byte], header[lane * scale_size + byte]);
    if (zeros) copy(zeros[place], packed_zeros[lane]);
    uint32_t* row = words + output * row_words + group * group_words;
    for (int64_t line = 0; line < lines; ++line) copy(row[line], packed[line * kPanel + lane]);
    for (int64_t line = 0; !kPack && weight.bits == 4 && line < lines; ++line) row[line] = deinterleave(row[line]);
  }
  if (kPack && weight.bits == 4) {
    for (int64_t word = 0; word < lines * kPanel; ++word) packed[word] = interleave(packed[word]);
  }
}

template <bool kPack>
Status copy_weight(const Weight& weight, uint32_t* words, uint8_t* scales, uint8_t* zeros, int threads) {
  return guarded([&] {
    run_team(threads, [&](Member& member) {
      member.share(weight.panels(), [&](int64_t panel) {
        for (int64_t group = 0; group < weight.groups(); ++group) {
          copy_group<kPack>(weight, panel, group, words, scales, zeros);
        }
      });
    });
  });
}

}  // namespace

void dequantize_row(const Weight& weight, int64_t output, float* values) {
  const int lane = output % kPanel;
  for (int64_t first = 0; first < weight.inputs; first += weight.group) {
    const uint8_t* header = weight.header(output / kPanel, first / weight.group);
    const float scale = weight.scale(header, lane);
    const int zero = weight.zero(header, lane);
    const int64_t count = std::min(weight.group, weight.inputs - first);
    for (int64_t input = 0; input < count; ++input) {
      values[first + input] = (weight.code(header, lane, input) - zero) * scale;
    }
  }
}

INC_EXPORT int64_t inc_packed_bytes(const Weight* weight) { return weight->panels() * weight->panel_bytes(); }

// words [outputs, ceil(inputs * bits / 32)]; scales and zeros [outputs, groups], zeros null if symmetric.
INC_EXPORT int inc_pack(const Weight* weight, uint32_t* words, uint8_t* scales, uint8_t* zeros, int threads) {
  return copy_weight<true>(*weight, words, scales, zeros, threads);
}

INC_EXPORT int inc_unpack(const Weight* weight, uint32_t* words, uint8_t* scales, uint8_t* zeros, int threads) {
  return copy_weight<false>(*weight, words, scales, zeros, threads);
}

// An embedding lookup: values [count, inputs].
INC_EXPORT int inc_rows(const Weight* weight, const int64_t* ids, int64_t count, float* values, int threads) {
  return guarded([&] {
    run_team(count < 16 ? 1 : threads, [&](Member& member) {
      member.share(count, [&](int64_t row) { dequantize_row(*weight, ids[row], values + row * weight->inputs); });
    });
  });
}

}  // namespace inc
