// Between the neutral form of a weight (each row one little-endian bit stream) and the panels of layout.h.
#include "layout.h"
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

// Copies one panel in either direction. Padding is all zeros, scales included.
template <bool kPack>
void copy_panel(const Weight& weight, int64_t index, uint32_t* words, uint8_t* scales, uint8_t* zeros) {
  const Panel panel(weight, index);
  const int64_t row_words = ceil_div(weight.inputs * weight.bits, 32), groups = weight.groups();
  const int64_t first = index * kPanel, lanes = std::min<int64_t>(kPanel, weight.outputs - first);

  const auto copy_header = [&](auto* neutral, int64_t offset) {
    for (int64_t group = 0; group < groups; ++group) {
      auto* packed = reinterpret_cast<decltype(neutral)>(panel.header(group) + offset);
      for (int64_t lane = 0; lane < lanes; ++lane) {
        auto& value = neutral[(first + lane) * groups + group];
        kPack ? packed[lane] = value : value = packed[lane];
      }
      if (kPack) std::fill(packed + lanes, packed + kPanel, 0);
    }
  };
  if (weight.scale_type == kFloat32) {
    copy_header(reinterpret_cast<uint32_t*>(scales), 0);
  } else {
    copy_header(reinterpret_cast<uint16_t*>(scales), 0);
  }
  if (zeros) copy_header(zeros, weight.scale_bytes());

  // Through a square of words, so that both sides are touched a cache line at a time.
  constexpr int kSquareLines = 16;
  const int64_t lines = groups * weight.group_lines();
  for (int64_t start = 0; start < lines; start += kSquareLines) {
    uint32_t square[kSquareLines][kPanel] = {};
    const int64_t count = std::min<int64_t>(kSquareLines, lines - start), real = std::min(count, row_words - start);
    for (int64_t line = 0; !kPack && line < count; ++line) {
      std::memcpy(square[line], panel.line(start + line), kLine);
      for (int lane = 0; weight.bits == 4 && lane < kPanel; ++lane)
        square[line][lane] = deinterleave(square[line][lane]);
    }
    for (int64_t lane = 0; lane < lanes; ++lane) {
      uint32_t* row = words + (first + lane) * row_words + start;
      for (int64_t line = 0; line < real; ++line)
        kPack ? square[line][lane] = row[line] : row[line] = square[line][lane];
    }
    for (int64_t line = 0; kPack && line < count; ++line) {
      if (weight.bits == 4) {
        for (int lane = 0; lane < kPanel; ++lane) square[line][lane] = interleave(square[line][lane]);
      }
      std::memcpy(panel.line(start + line), square[line], kLine);
    }
  }
}

template <bool kPack>
Status copy_weight(const Weight& weight, uint32_t* words, uint8_t* scales, uint8_t* zeros, int threads) {
  return guarded([&] {
    run_team(threads, [&](Member& member) {
      if (kPack) {
        // Each fresh huge page is touched by one thread first. Two that met on one would both clear it.
        constexpr int64_t kHugePage = 2 << 20;
        member.share(ceil_div(weight.bytes(), kHugePage),
                     [&](int64_t page) { weight.data[std::min((page + 1) * kHugePage, weight.bytes()) - 1] = 0; });
      }
      member.share(weight.panels(), [&](int64_t panel) { copy_panel<kPack>(weight, panel, words, scales, zeros); });
    });
  });
}

void dequantize_row(const Weight& weight, int64_t output, float* values) {
  const Panel panel(weight, output / kPanel);
  const int lane = output % kPanel;
  for (int64_t group = 0; group < weight.groups(); ++group) {
    const float scale = panel.scale(group, lane);
    const int zero = panel.zero(group, lane);
    const int64_t end = std::min((group + 1) * weight.group, weight.inputs);
    for (int64_t input = group * weight.group; input < end; ++input)
      values[input] = (panel.code(lane, input) - zero) * scale;
  }
}

}  // namespace

INC_EXPORT int64_t inc_packed_bytes(const Weight* weight) { return weight->bytes(); }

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
