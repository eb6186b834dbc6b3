// int8 activations times 4- or 8-bit weights. For each block of inputs:
//
//   sum += (dot(codes - center, x) + (center - zero) * sum(x)) * weight scale * activation scale
//
// A few rows unpack the weights in registers, as they stream from memory. Many rows unpack a stretch of the panel once
// into L1 and run every tile over it. Both do the same arithmetic in the same order, so a row's result does not depend
// on its batch.

constexpr int kFewRows = 4;
constexpr int kStretchInputs = 512;

template <int kBits>
struct RoundedProduct {
  // Where the dot product takes nibbles only, an 8-bit weight is two planes of them.
  static constexpr int kPlanes = kBits == 8 && Dot::kNibblesOnly ? 2 : 1;
  static constexpr int kCenter = Dot::kCenter * (kPlanes == 2 ? 17 : 1);
  static constexpr int kStepLines = kBits / 4;  // A step is 8 inputs.

  // The line that holds inputs 0-3 (half 0) or 4-7 (half 1) of a step, and one plane of them.
  static constexpr int64_t line_of(int64_t step, int half) { return step * kStepLines + (kBits == 8 ? half : 0); }
  static INC_INLINE Ints unpack(const uint8_t* words, int half, int plane) {
    if (kBits == 8 && kPlanes == 1) return load<Ints>(words);
    return load<Ints>(words) >> 4 * (kBits == 4 ? half : plane) & 0x0f0f0f0f;
  }

  struct Factors {
    Floats scale, offset;
  };

  static INC_INLINE Factors load_factors(const Panel& panel, FloatType type, const uint8_t* header, int vector) {
    return {load_as(type, header, vector * kLanes), float(kCenter) - load_zeros<kBits>(panel, header, vector)};
  }

  // Adds one block of kRows by kVectors to `sums`, kSteps at a time.
  // weights(first step, later step, vector, half, plane) yields the unpacked codes, and factors(vector) their Factors.
  template <int kRows, int kVectors, int kSteps, class Weights, class GetFactors>
  static INC_INLINE void add_block(const Weights& weights, const GetFactors& factors, int64_t steps,
                                   const int8_t* codes, const Block* blocks, float* sums) {
    constexpr int kColumns = kVectors * kPlanes;
    Ints dots[kRows][kColumns];
    INC_UNROLL for (int row = 0; row < kRows; ++row) {
      INC_UNROLL for (int column = 0; column < kColumns; ++column) dots[row][column] = Dot::start(blocks[row]);
    }
    int64_t step = 0;
    const int8_t* x_at = codes;
    _Pragma("GCC unroll 1") do {
      INC_UNROLL for (int part = 0; part < 2 * kSteps; ++part) {
        Ints columns[kColumns];
        INC_UNROLL for (int column = 0; column < kColumns; ++column) {
          columns[column] = weights(step, part / 2, column / kPlanes, part % 2, column % kPlanes);
        }
        INC_UNROLL for (int row = 0; row < kRows; ++row) {
          const Ints x = broadcast(x_at + (part / 2 * kRows + row) * 8 + part % 2 * 4);
          INC_UNROLL for (int column = 0; column < kColumns; ++column) {
            dots[row][column] = Dot::add(dots[row][column], columns[column], x);
          }
        }
      }
      x_at += kSteps * kRows * 8;
    }
    while ((step += kSteps) < steps);
    INC_UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats sum = splat(blocks[row].sum), scale = splat(blocks[row].scale);
      INC_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        const Factors& weight = factors(vector);
        Ints dot = Dot::finish(dots[row][vector * kPlanes], 1);
        if constexpr (kPlanes == 2) dot += Dot::finish(dots[row][vector * kPlanes + 1], 16);
        float* at = sums + row * kPanel + vector * kLanes;
        store(at, load(at) + (to_floats(dot) + weight.offset * sum) * (weight.scale * scale));
      }
    }
  }

  // As many vectors as leave half of the registers for unpacking.
  static constexpr int few_rows_vectors(int rows) {
    int vectors = kPanelVectors;
    while (vectors > 1 && rows * vectors * kPlanes > kRegisters / (rows == 1 ? 4 : 2)) vectors /= 2;
    return vectors;
  }

  // kUsual is for float16 scales and blocks of at least 32: those take a line from every stream, at fixed offsets.
  template <int kRows, bool kUsual>
  static __attribute__((noinline)) void few_rows(const Panel panel, int64_t group_blocks, const Activations x,
                                                 float* __restrict sums) {
    constexpr int kVectors = few_rows_vectors(kRows), kSteps = kUsual ? kStreams / kStepLines : 1;
    const int64_t steps = x.block / 8;
    const uint8_t* header = panel.headers;
    const int8_t* codes = x.codes;
    const Block* blocks = x.blocks;
    for (uint64_t first_step = 0, left = group_blocks; first_step < x.width / 8; first_step += steps) {
      __builtin_prefetch(header + kPrefetchBytes);
      __builtin_prefetch(header + kPrefetchBytes + 64);
      INC_UNROLL for (int first = 0; first < kPanelVectors; first += kVectors) {
        const auto weights = [&](uint64_t step, int later, int vector, int half, int plane) {
          const uint8_t* line = kUsual ? panel.lines + (first_step + step) * (kStepLines * kLine / kStreams) +
                                             line_of(later, half) * panel.stream_bytes
                                       : panel.line(line_of(first_step + step, half));
          const int offset = (first + vector) * kVectorBytes;
          if (offset % 64 == 0 && plane == 0 && (kBits == 8 || half == 0)) {  // Once for each cache line.
            __builtin_prefetch(line + offset + kPrefetchBytes);
          }
          return unpack(line + offset, half, plane);
        };
        const auto factors = [&](int vector) {
          return load_factors(panel, kUsual ? kFloat16 : panel.scale_type, header, first + vector);
        };
        add_block<kRows, kVectors, kSteps>(weights, factors, steps, codes, blocks, sums + first * kLanes);
      }
      codes += steps * 8 * kRows;
      blocks += kRows;
      if (--left == 0) left = group_blocks, header += panel.header_bytes;
    }
  }

  // A tile is 6 rows by a strip of two registers: two vectors of outputs, or the two planes of one.
  static constexpr int kStripVectors = 2 / kPlanes, kStrips = kPanelVectors / kStripVectors;
  static constexpr int kStretchSteps = kStretchInputs / 8 / kPlanes, kStretchBlocks = 16;

  struct Strip {
    Ints codes[kStretchSteps][2][2];  // [step, half, column]
    Factors factors[kStretchBlocks][kStripVectors];
  };

  // Unpacks `count` blocks of `steps` each, from block `first` on.
  static void unpack_stretch(const Panel panel, int64_t group_blocks, int64_t steps, int64_t first, int64_t count,
                             Strip* __restrict strips) {
    const uint8_t* header = panel.header(first / group_blocks);
    for (int64_t block = 0, place = first % group_blocks; block < count; ++block) {
      __builtin_prefetch(header + kPrefetchBytes);
      __builtin_prefetch(header + kPrefetchBytes + 64);
      INC_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        strips[vector / kStripVectors].factors[block][vector % kStripVectors] =
            load_factors(panel, panel.scale_type, header, vector);
      }
      if (++place == group_blocks) place = 0, header += panel.header_bytes;
    }
    for (int64_t step = 0; step < count * steps; ++step) {
      INC_UNROLL for (int half = 0; half < 2; ++half) {
        const uint8_t* line = panel.line(line_of(first * steps + step, half));
        INC_UNROLL for (int column = 0; column < kPanelVectors * kPlanes; ++column) {
          strips[column / 2].codes[step][half][column % 2] =
              unpack(line + column / kPlanes * kVectorBytes, half, column % kPlanes);
        }
      }
    }
  }

  // The next stretch arrives from memory in equal parts while the tiles work on this one.
  struct Fetcher {
    const uint8_t *at, *end;  // In the first stream.
    int64_t stream_bytes, bytes_each;

    INC_INLINE void advance() {
      for (const uint8_t* stop = std::min(end, at + bytes_each); at < stop; at += 64) {
        INC_UNROLL for (int stream = 0; stream < kStreams; ++stream)
            __builtin_prefetch(at + stream * stream_bytes, 0, 2);
      }
    }
  };

  template <int kRows>
  static __attribute__((noinline)) void tile(const Strip& strip, int64_t count, int64_t steps, const int8_t* codes,
                                             const Block* blocks, float* sums, Fetcher& fetcher) {
    for (int64_t block = 0; block < count; ++block) {
      if (fetcher.at < fetcher.end) fetcher.advance();
      const auto weights = [&](int64_t step, int, int vector, int half, int plane) {
        return strip.codes[block * steps + step][half][vector + plane];
      };
      const auto factors = [&](int vector) -> const Factors& { return strip.factors[block][vector]; };
      add_block<kRows, kStripVectors, 1>(weights, factors, steps, codes + block * steps * 8 * kRows,
                                         blocks + block * kRows, sums);
    }
  }

  static void many_rows(const Panel& panel, int64_t group_blocks, const Activations& x, float* sums) {
    Strip strips[kStrips];
    const int64_t steps = x.block / 8, row_blocks = x.width / x.block;
    const int64_t stretches = ceil_div(row_blocks, std::min<int64_t>(kStretchBlocks, kStretchSteps / steps));
    const int64_t stretch_blocks = ceil_div(row_blocks, stretches), block_bytes = steps * kStepLines * kLine / kStreams;
    const int64_t bytes_each = ceil_div(block_bytes, 64 * kStrips * ceil_div(x.rows, kTileRows)) * 64;
    for (int64_t first = 0; first < row_blocks; first += stretch_blocks) {
      const int64_t count = std::min(stretch_blocks, row_blocks - first);
      unpack_stretch(panel, group_blocks, steps, first, count, strips);
      const uint8_t* next = panel.lines + (first + count) * block_bytes;
      Fetcher fetcher = {next, next + stretch_blocks * block_bytes, panel.stream_bytes, bytes_each};
      for (int64_t row = 0; row < x.rows; row += kTileRows) {
        with_constant<kTileRows>(x.rows - row, [&](auto rows) {
          for (int strip = 0; strip < kStrips; ++strip) {
            tile<rows>(strips[strip], count, steps, x.codes + row * x.width + first * x.block * rows,
                       x.blocks + row * row_blocks + first * rows, sums + row * kPanel + strip * kStripVectors * kLanes,
                       fetcher);
          }
        });
      }
    }
  }

  static void multiply(const Weight& weight, int64_t index, const Activations& x, float* sums) {
    const Panel panel(weight, index);
    const int64_t group_blocks = weight.group / x.block;
    for (int64_t at = 0; at < x.rows * kPanel; at += kLanes) store(sums + at, Floats{});
    if (x.rows <= kFewRows && x.block >= 32 && weight.scale_type == kFloat16) {
      with_constant<kFewRows>(x.rows, [&](auto rows) { few_rows<rows, true>(panel, group_blocks, x, sums); });
    } else if (x.rows == 1) {
      few_rows<1, false>(panel, group_blocks, x, sums);
    } else {
      many_rows(panel, group_blocks, x, sums);
    }
  }
};

void multiply_rounded(const Weight& weight, int64_t panel, const Activations& x, float* sums) {
  (weight.bits == 4 ? RoundedProduct<4>::multiply : RoundedProduct<8>::multiply)(weight, panel, x, sums);
}
