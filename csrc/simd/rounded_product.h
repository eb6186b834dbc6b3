// int8 activations times 4- or 8-bit weights. For each block of inputs:
//
//   sum += (dot(codes - center, x) + (center - zero) * sum(x)) * weight scale * activation scale
//
// A few rows unpack the weights in registers, as they stream from memory. Many rows unpack a stretch of the panel once
// into L1 and run every tile over it. Both do the same arithmetic in the same order, so a row's result does not depend
// on its batch.

#ifndef FEW
#define FEW 4
#endif
#ifndef PF
#define PF 2048
#endif
#ifndef STRETCH
#define STRETCH 512
#endif
constexpr int kFewRows = FEW;
constexpr int kPrefetchBytes = PF;

template <int kBits>
struct RoundedProduct {
  // Where the dot product takes nibbles only, an 8-bit weight is two planes of them.
  static constexpr int kPlanes = kBits == 8 && Dot::kNibblesOnly ? 2 : 1;
  static constexpr int kCenter = Dot::kCenter * (kPlanes == 2 ? 17 : 1);
  static constexpr int kStepBytes = kBits * kPanel;  // Of a panel, for 8 inputs.

  // One plane of inputs 0-3 (half 0) or 4-7 (half 1) of a step.
  static INC_INLINE Ints unpack(const uint8_t* step, int vector, int half, int plane) {
    const Ints words = load<Ints>(step + (kBits == 8 ? half * kLine : 0) + vector * kVectorBytes);
    if (kBits == 8 && kPlanes == 1) return words;
    return words >> 4 * (kBits == 4 ? half : plane) & 0x0f0f0f0f;
  }

  // Adds one block of kRows by kVectors to `sums`. weights(step, vector, half, plane) yields the unpacked codes.
  template <int kRows, int kVectors, class Weights>
  static INC_INLINE void add_block(const Weights& weights, int64_t steps, const Floats* scales, const Floats* offsets,
                                   const int8_t* codes, const Block* blocks, float* sums) {
    constexpr int kColumns = kVectors * kPlanes;
    Ints dots[kRows][kColumns];
    INC_UNROLL for (int row = 0; row < kRows; ++row) {
      INC_UNROLL for (int column = 0; column < kColumns; ++column) dots[row][column] = Dot::start(blocks[row]);
    }
    int64_t step = 0;
    do {
      INC_UNROLL for (int half = 0; half < 2; ++half) {
        Ints columns[kColumns];
        INC_UNROLL for (int column = 0; column < kColumns; ++column) {
          columns[column] = weights(step, column / kPlanes, half, column % kPlanes);
        }
        INC_UNROLL for (int row = 0; row < kRows; ++row) {
          const Ints x = broadcast(codes + (step * kRows + row) * 8 + half * 4);
          INC_UNROLL for (int column = 0; column < kColumns; ++column) {
            dots[row][column] = Dot::add(dots[row][column], columns[column], x);
          }
        }
      }
    } while (++step < steps);
    INC_UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats sum = splat(blocks[row].sum), scale = splat(blocks[row].scale);
      INC_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        Ints dot = Dot::finish(dots[row][vector * kPlanes], 1);
        if constexpr (kPlanes == 2) dot += Dot::finish(dots[row][vector * kPlanes + 1], 16);
        float* at = sums + row * kPanel + vector * kLanes;
        store(at, load(at) + (to_floats(dot) + offsets[vector] * sum) * (scales[vector] * scale));
      }
    }
  }

  // As many vectors as leave half of the registers for unpacking.
  static constexpr int few_rows_vectors(int rows) {
    int vectors = kPanelVectors;
    while (vectors > 1 && rows * vectors * kPlanes > kRegisters / 2) vectors /= 2;
    return vectors;
  }

  template <int kRows>
  static void few_rows(const Weight weight, int64_t panel, const Activations& x, float* __restrict sums) {
    constexpr int kVectors = few_rows_vectors(kRows);
    const int64_t steps = x.block / 8, group_blocks = weight.group / x.block, header_bytes = weight.header_bytes();
    const uint8_t* at = weight.header(panel, 0);
    const int8_t* codes = x.codes;
    const Block* blocks = x.blocks;
    for (int64_t group = weight.groups(); group > 0; --group) {
      Floats scales[kPanelVectors], offsets[kPanelVectors];
      INC_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        scales[vector] = load_scales(weight, at, vector);
        offsets[vector] = float(kCenter) - load_zeros(weight, at, vector);
      }
      __builtin_prefetch(at + kPrefetchBytes);
      __builtin_prefetch(at + kPrefetchBytes + 64);
      at += header_bytes;
      for (int64_t block = 0; block < group_blocks; ++block) {
        INC_UNROLL for (int first = 0; first < kPanelVectors; first += kVectors) {
          const auto weights = [&](int64_t step, int vector, int half, int plane) {
            const uint8_t* line = at + step * kStepBytes;
            // Once for each cache line.
            if ((first + vector) * kVectorBytes % 64 == 0 && plane == 0 && (kBits == 8 || half == 0)) {
              __builtin_prefetch(line + half * kLine + (first + vector) * kVectorBytes + kPrefetchBytes);
            }
            return unpack(line, first + vector, half, plane);
          };
          add_block<kRows, kVectors>(weights, steps, scales + first, offsets + first, codes, blocks,
                                     sums + first * kLanes);
        }
        at += steps * kStepBytes;
        codes += steps * 8 * kRows;
        blocks += kRows;
      }
    }
  }

  // A tile is 6 rows by a strip of two registers: two vectors of outputs, or the two planes of one.
  static constexpr int kStripVectors = 2 / kPlanes, kStrips = kPanelVectors / kStripVectors;
  static constexpr int kStretchSteps = STRETCH / 8 / kPlanes, kStretchBlocks = 16;

  struct Strip {
    Ints codes[kStretchSteps][2][2];  // [step, half, column]
    Floats scales[kStretchBlocks][kStripVectors], offsets[kStretchBlocks][kStripVectors];
  };

  // Unpacks `count` blocks from block `first` on. Returns the end of what it read.
  static const uint8_t* unpack_stretch(const Weight weight, int64_t panel, int64_t first, int64_t count,
                                       Strip* __restrict strips) {
    const int64_t steps = weight.block() / 8, group_blocks = weight.group / weight.block();
    const uint8_t* header = weight.header(panel, first / group_blocks);
    int64_t place = first % group_blocks;
    const uint8_t* at = header + weight.header_bytes() + place * steps * kStepBytes;
    for (int64_t block = 0; block < count; ++block, ++place) {
      if (place == group_blocks) place = 0, header = at, at += weight.header_bytes();
      INC_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        Strip& strip = strips[vector / kStripVectors];
        strip.scales[block][vector % kStripVectors] = load_scales(weight, header, vector);
        strip.offsets[block][vector % kStripVectors] = float(kCenter) - load_zeros(weight, header, vector);
      }
      for (int64_t step = block * steps; step < (block + 1) * steps; ++step, at += kStepBytes) {
        INC_UNROLL for (int column = 0; column < kPanelVectors * kPlanes; ++column) {
          INC_UNROLL for (int half = 0; half < 2; ++half) {
            strips[column / 2].codes[step][half][column % 2] = unpack(at, column / kPlanes, half, column % kPlanes);
          }
        }
      }
    }
    return at;
  }

  // Prefetches `lines` cache lines from `ahead` on for each block.
  template <int kRows>
  static __attribute__((noinline)) void tile(const Strip& strip, int64_t count, int64_t steps, const int8_t* codes,
                                             const Block* blocks, float* __restrict sums, const uint8_t* ahead,
                                             int64_t lines) {
    for (int64_t block = 0; block < count; ++block) {
      for (int64_t line = 0; line < lines; ++line, ahead += 64) __builtin_prefetch(ahead, 0, 2);
      const auto weights = [&](int64_t step, int vector, int half, int plane) {
        return strip.codes[block * steps + step][half][vector + plane];
      };
      add_block<kRows, kStripVectors>(weights, steps, strip.scales[block], strip.offsets[block],
                                      codes + block * steps * 8 * kRows, blocks + block * kRows, sums);
    }
  }

  static void many_rows(const Weight& weight, int64_t panel, const Activations& x, float* sums) {
    Strip strips[kStrips];
    const int64_t steps = x.block / 8, row_blocks = x.width / x.block;
    const int64_t stretches = ceil_div(row_blocks, std::min<int64_t>(kStretchBlocks, kStretchSteps / steps));
    const int64_t stretch_blocks = ceil_div(row_blocks, stretches);
    // The next stretch arrives from memory in equal parts while the tiles work on this one.
    const int64_t lines = ceil_div(weight.panel_bytes(), 64 * row_blocks * kStrips * ceil_div(x.rows, kTileRows));
    for (int64_t first = 0; first < row_blocks; first += stretch_blocks) {
      const int64_t count = std::min(stretch_blocks, row_blocks - first);
      const uint8_t* ahead = unpack_stretch(weight, panel, first, count, strips);
      for (int64_t row = 0; row < x.rows; row += kTileRows) {
        with_constant<kTileRows>(x.rows - row, [&](auto rows) {
          for (int strip = 0; strip < kStrips; ++strip, ahead += count * lines * 64) {
            tile<rows>(strips[strip], count, steps, x.codes + row * x.width + first * x.block * rows,
                       x.blocks + row * row_blocks + first * rows, sums + row * kPanel + strip * kStripVectors * kLanes,
                       ahead, lines);
          }
        });
      }
    }
  }

  static void multiply(const Weight& weight, int64_t panel, const Activations& x, float* sums) {
    for (int64_t index = 0; index < x.rows * kPanel; index += kLanes) store(sums + index, Floats{});
    if (x.rows > kFewRows) return many_rows(weight, panel, x, sums);
    with_constant<kFewRows>(x.rows, [&](auto rows) { few_rows<rows>(weight, panel, x, sums); });
  }
};

void multiply_rounded(const Weight& weight, int64_t panel, const Activations& x, float* sums) {
  (weight.bits == 4 ? RoundedProduct<4>::multiply : RoundedProduct<8>::multiply)(weight, panel, x, sums);
}
