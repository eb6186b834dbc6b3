// An 8-bit weight most of whose blocks of 4 outputs by 1 input are zero. Only the others are kept, four to a quad.
//
// Skipping an input is cheap only if its values for many rows lie together. So rounded rows are turned, a tile at a
// time, into one vector of bytes for each input. A product zips four such vectors, and has one row in each lane.
#pragma once

#include "int8_rows.h"

namespace inc {

constexpr int kBlockOutputs = 4;
constexpr int kSparseRows = 64;  // The most rows of a tile.

// Mirrored by kernels/sparse.py. A block row's last quad is filled with zero weights.
struct SparseQuad {
  uint16_t inputs[4];
  int8_t weights[kBlockOutputs][4];
};

// Mirrored by kernels/library.py. Both arrays cover whole panels.
struct SparseWeight {
  const SparseQuad* quads;
  const int32_t* starts;  // The first quad of each block row, and the end of the last.
  const float* scales;
};

struct SparseRows {
  int64_t rows, width;  // The width is a multiple of 64.
  uint8_t* codes;       // [rows, width]
  uint8_t* turned;      // [tiles, width, rows of a tile]
  RowFacts* facts;
};

struct SparseKernels {
  int64_t tile_rows;
  decltype(Int8Kernels::round) round;  // To one byte a code.
  // Fills `turned` for 64 inputs of a tile.
  void (*turn)(const SparseRows& x, int64_t tile, int64_t first_input);
  // Overwrites sums [rows of the tile, kPanel], and may write on to the tile's full size.
  void (*multiply)(const SparseWeight& weight, int64_t panel, const PanelFacts& facts, const SparseRows& x,
                   int64_t tile, float* sums);
};

}  // namespace inc
