// How weights and rounded activations lie in memory. Every instruction set reads the same layout.
//
// A weight is a row of panels of 32 outputs. Each panel has a header for each group, and its codes in lines:
//
//   header: | 32 scales | 32 zero points, if asymmetric |
//   line:   | word of output 0 | word of output 1 | ... | word of output 31 |      128 bytes
//   word:   8 bits: byte j is input j.  4 bits: byte j has input j low and input j + 4 high.
//
// One vector load therefore holds four inputs for each of its outputs, which is what the byte
// dot-product instructions want, and no sum ever crosses lanes.
//
// Lines are dealt in turn into four streams that lie far apart, with the headers as a fifth:
//
//   | lines 0, 4, 8, ... | lines 1, 5, 9, ... | lines 2, 6, ... | lines 3, 7, ... | headers |
//
// A core's prefetchers keep only so many reads under way for one stream, so several fill the memory bus better.
//
// Activations are rounded to int8 in blocks of at most 64 inputs, and lie in tiles of up to 6 rows:
//
//   codes:  | inputs 0-7 of row 0 | of row 1 | ... | inputs 8-15 of row 0 | ...
//   blocks: | block 0 of row 0 | of row 1 | ... | block 1 of row 0 | ...
#pragma once

#include <algorithm>
#include <cstdint>

#include "floats.h"

namespace inc {

constexpr int kPanel = 32;
constexpr int kLine = 4 * kPanel;
constexpr int kStreams = 4;
constexpr int kPrefetchBytes = 512;  // In each stream.
constexpr int kTileRows = 6;
constexpr int kMaxBlock = 64;

INC_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Mirrored by kernels/library.py.
struct Weight {
  uint8_t* data;
  int64_t outputs, inputs, bits;
  int64_t group;  // A multiple of 8. One group a row may be longer than `inputs`.
  FloatType scale_type;
  int64_t asymmetric;

  int64_t panels() const { return ceil_div(outputs, kPanel); }
  int64_t groups() const { return ceil_div(inputs, group); }
  int64_t padded_inputs() const { return groups() * group; }
  int64_t block() const { return std::min<int64_t>(group & -group, kMaxBlock); }
  int64_t scale_bytes() const { return kPanel * size_of(scale_type); }
  int64_t header_bytes() const { return scale_bytes() + (asymmetric ? kPanel : 0); }
  int64_t group_lines() const { return group * bits / 32; }
  // Of one panel in one stream.
  int64_t run_bytes() const { return ceil_div(groups() * group_lines(), kStreams) * kLine; }
  // The gap keeps long streams out of each other's cache sets.
  int64_t stream_bytes() const { return panels() * run_bytes() + (panels() * run_bytes() < 16384 ? 0 : 5 * kLine); }
  int64_t bytes() const { return kStreams * stream_bytes() + panels() * groups() * header_bytes(); }
};

// Where one panel lies.
struct Panel {
  Panel(const Weight& weight, int64_t index)
      : bits(weight.bits),
        scale_type(weight.scale_type),
        asymmetric(weight.asymmetric),
        header_bytes(weight.header_bytes()),
        stream_bytes(weight.stream_bytes()),
        lines(weight.data + index * weight.run_bytes()),
        headers(weight.data + kStreams * stream_bytes + index * weight.groups() * header_bytes) {}

  int64_t bits;
  FloatType scale_type;
  int64_t asymmetric, header_bytes, stream_bytes;
  uint8_t *lines, *headers;

  uint8_t* line(uint64_t index) const { return lines + index % kStreams * stream_bytes + index / kStreams * kLine; }
  uint8_t* header(int64_t group) const { return headers + group * header_bytes; }

  float scale(int64_t group, int lane) const { return read_float(header(group), scale_type, lane); }
  int zero(int64_t group, int lane) const {
    return asymmetric ? header(group)[header_bytes - kPanel + lane] : 1 << (bits - 1);
  }
  int code(int lane, uint64_t input) const {
    if (bits == 8) return line(input / 4)[lane * 4 + input % 4];
    return line(input / 8)[lane * 4 + input % 4] >> (input & 4) & 15;
  }
};

struct Block {
  float scale;
  float sum;  // Of the codes: it pays for the weights' zero points.
  // -8 times the sum of the codes at places 0 and 1 of each word, and at places 2 and 3. See isa/avx2.cpp.
  int16_t centering[2];
};

// One row inside its tile.
struct RoundedRow {
  int8_t* codes;
  Block* blocks;
  int64_t tile_rows;

  int8_t& code(int64_t input) const { return codes[input / 8 * 8 * tile_rows + input % 8]; }
  Block& block(int64_t index) const { return blocks[index * tile_rows]; }
};

// The left side of a product: `floats` [rows, width] where given, else rounded.
struct Activations {
  int64_t rows, width, block;
  float* floats;
  int8_t* codes;
  Block* blocks;

  // Room for `count` rows that are tiled by themselves.
  Activations part(int64_t first, int64_t count) const {
    if (floats) return {count, width, block, floats + first * width, nullptr, nullptr};
    return {count, width, block, nullptr, codes + first * width, blocks + first * (width / block)};
  }

  RoundedRow row(int64_t index) const {
    const int64_t place = index % kTileRows, first = index - place;
    return {codes + first * width + place * 8, blocks + first * (width / block) + place,
            std::min<int64_t>(kTileRows, rows - first)};
  }
};

}  // namespace inc
