// int8 activations times packed weights. For each block of inputs:
//
//   sum += (dot(codes - center, x) + (center - zero) * sum(x)) * weight scale * activation scale
//
// A few rows unpack the weights in registers, as they stream from memory. Many rows unpack a stretch of the panel once
// into L1 and run every tile over it. Both do the same arithmetic in the same order, so a row's result does not depend
// on its batch.

// With 16 registers, the sums of more than four rows leave none for unpacking.
constexpr int kFewRows = kRegisters == 32 ? 2 * kTileRows : 4;
constexpr int kStretchInputs = 512;
constexpr int kSpanSteps = kSpan / 8;  // A step is 8 inputs.

struct Factors {
  Floats scale, offset;
};

// The next stretch arrives from memory in equal parts while the tiles work on this one.
struct Fetcher {
  const uint8_t *at, *end;  // In the first stream.
  int64_t all_streams_bytes, stream_bytes, bytes_each;

  INC_INLINE void advance() {
    for (const uint8_t* stop = std::min(end, at + bytes_each); at < stop; at += 64) {
      for (int64_t stream = 0; stream < all_streams_bytes; stream += stream_bytes)
        __builtin_prefetch(at + stream, 0, 2);
    }
  }
};

// The arithmetic on unpacked codes, which are kPlanes planes of up to kBits each. Several widths share one.
template <int kBits, int kPlanes>
struct UnpackedProduct {
  static constexpr int kCenter = Dot::center(kBits) * (kPlanes == 2 ? 17 : 1);
  // The dot product's own sums last for this many steps.
  static constexpr int kWindows = Dot::windows(kBits), kWindowSteps = kMaxBlock / 8 / kWindows;

  // Adds one block of kRows by kVectors to `sums`, kSteps at a time.
  // weights(first step, later quad, vector, plane) yields the unpacked codes, and factors(vector) their Factors.
  template <int kRows, int kVectors, int kSteps, class Weights, class GetFactors>
  static INC_INLINE void add_block(const Weights& weights, const GetFactors& factors, int64_t steps,
                                   const int8_t* codes, const Block* blocks, float* sums) {
    constexpr int kColumns = kVectors * kPlanes;
    Ints dots[kRows][kColumns], earlier[kRows][kColumns];
    INC_UNROLL for (int row = 0; row < kRows; ++row) {
      INC_UNROLL for (int column = 0; column < kColumns; ++column) {
        dots[row][column] = Dot::start(blocks[row], kBits, 0);
        earlier[row][column] = Ints{};
      }
    }
    uint64_t step = 0;
    const int8_t* x_at = codes;
    _Pragma("GCC unroll 1") do {
      INC_UNROLL for (int quad = 0; quad < 2 * kSteps; ++quad) {
        const uint64_t now = step + quad / 2;
        if (kWindows > 1 && quad % 2 == 0 && (kSteps < kWindowSteps ? now : quad / 2) % kWindowSteps == 0 &&
            (quad || step)) {
          INC_UNROLL for (int row = 0; row < kRows; ++row) {
            INC_UNROLL for (int column = 0; column < kColumns; ++column) {
              earlier[row][column] += Dot::finish(dots[row][column], 1);
              dots[row][column] = Dot::start(blocks[row], kBits, now / kWindowSteps);
            }
          }
        }
        Ints columns[kColumns];
        INC_UNROLL for (int column = 0; column < kColumns; ++column) {
          columns[column] = weights(step, quad, column / kPlanes, column % kPlanes);
        }
        INC_UNROLL for (int row = 0; row < kRows; ++row) {
          const Ints x = broadcast(x_at + (quad / 2 * kRows + row) * 8 + quad % 2 * 4);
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
        if constexpr (kWindows > 1) dot += earlier[row][vector];
        float* at = sums + row * kPanel + vector * kLanes;
        store(at, load(at) + (to_floats(dot) + weight.offset * sum) * (weight.scale * scale));
      }
    }
  }

  // A tile is 6 rows by a strip of two registers: two vectors of outputs, or the two planes of one.
  static constexpr int kStripVectors = 2 / kPlanes, kStrips = kPanelVectors / kStripVectors;
  static constexpr int kStretchSteps = kStretchInputs / 8 / kPlanes, kStretchBlocks = 16;

  struct Strip {
    Ints codes[kStretchSteps * 2][2];  // [quad, column]
    Factors factors[kStretchBlocks][kStripVectors];
  };

  template <int kRows>
  static __attribute__((noinline)) void tile(const Strip& strip, int64_t count, int64_t steps, const int8_t* codes,
                                             const Block* blocks, float* sums, Fetcher& fetcher) {
    for (int64_t block = 0; block < count; ++block) {
      if (fetcher.at < fetcher.end) fetcher.advance();
      const auto weights = [&](int64_t step, int quad, int vector, int plane) {
        return strip.codes[(block * steps + step) * 2 + quad][vector + plane];
      };
      const auto factors = [&](int vector) -> const Factors& { return strip.factors[block][vector]; };
      add_block<kRows, kStripVectors, 1>(weights, factors, steps, codes + block * steps * 8 * kRows,
                                         blocks + block * kRows, sums);
    }
  }

  // Fills the strips with `count` blocks of `steps` each, from block `first` on, which starts a span.
  using UnpackStretch = void(const Panel& panel, int64_t group_blocks, int64_t steps, int64_t first, int64_t count,
                             Strip* strips);

  static __attribute__((noinline)) void many_rows(const Panel& panel, int64_t group_blocks, const Activations& x,
                                                  float* sums, UnpackStretch* unpack_stretch) {
    Strip strips[kStrips];
    const int64_t steps = x.block / 8, row_blocks = x.width / x.block, streams = streams_of(panel.bits);
    const int64_t stretches = ceil_div(row_blocks, std::min<int64_t>(kStretchBlocks, kStretchSteps / steps));
    const int64_t span_blocks = ceil_div(kSpanSteps, steps);
    const int64_t stretch_blocks = ceil_div(row_blocks, stretches * span_blocks) * span_blocks;
    const int64_t block_bytes = x.block * panel.bits * kPanel / 8 / streams;
    const int64_t bytes_each = ceil_div(block_bytes, 64 * kStrips * ceil_div(x.rows, kTileRows)) * 64;
    for (int64_t first = 0; first < row_blocks; first += stretch_blocks) {
      const int64_t count = std::min(stretch_blocks, row_blocks - first);
      unpack_stretch(panel, group_blocks, steps, first, count, strips);
      const uint8_t* next = panel.lines + (first + count) * block_bytes;
      Fetcher fetcher = {next, next + stretch_blocks * block_bytes, streams * panel.stream_bytes, panel.stream_bytes,
                         bytes_each};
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
};

template <int kBits>
struct RoundedProduct {
  // Where the dot product can't take a whole 8-bit code, that is two planes of nibbles.
  static constexpr int kPlanes = kBits > Dot::kMostBits ? 2 : 1;
  using Unpacked = UnpackedProduct<Dot::bits_for(kBits / kPlanes), kPlanes>;
  // At these widths a step has lines of its own, and can be unpacked without the rest of its span.
  static constexpr bool kWholeSteps = kBits % 4 == 0;

  static INC_INLINE Ints unpack(const Panel& panel, uint64_t span, int quad, int vector, int plane) {
    const Ints codes = load_quad<kBits>(panel, span, quad, vector * kVectorBytes);
    return kPlanes == 2 ? codes >> 4 * plane & 0x0f0f0f0f : Dot::operand(codes, kBits);
  }

  static INC_INLINE Factors load_factors(const Panel& panel, FloatType type, const uint8_t* header, int vector) {
    return {load_as(type, header, vector * kLanes),
            float(Unpacked::kCenter) - load_zeros<kBits>(panel, header, vector)};
  }

  // As many vectors as leave half of the registers for unpacking.
  static constexpr int few_rows_vectors(int rows) {
    int vectors = kPanelVectors;
    while (vectors > 1 && rows * vectors * kPlanes > kRegisters / (rows == 1 ? 4 : 2)) vectors /= 2;
    return vectors;
  }

  // kUsual is for float16 scales and blocks of at least 32: those take a line from every stream, at fixed offsets.
  template <int kRows, bool kUsual>
  static __attribute__((noinline)) void few_rows(const Panel& source, int64_t group_blocks, const Activations& given,
                                                 float* __restrict sums) {
    const Panel panel = source;  // Copies stay in registers. As arguments, they would be copied slowly.
    const Activations x = given;
    constexpr int kSteps = !kUsual && kWholeSteps ? 1 : kSpanSteps * streams_of(kBits) / kBits;
    const int64_t steps = x.block / 8, row_blocks = x.width / x.block;
    const uint8_t* header = panel.headers;
    for (uint64_t block = 0, first_step = 0, left = group_blocks; block < row_blocks; ++block, first_step += steps) {
      __builtin_prefetch(header + kPrefetchBytes);
      __builtin_prefetch(header + kPrefetchBytes + 64);
      const auto add_tile = [&](auto rows, int row) __attribute__((always_inline)) {
        constexpr int kVectors = few_rows_vectors(rows);
        const int8_t* codes = x.codes + row * x.width + first_step * 8 * rows;
        const Block* blocks = x.blocks + row * row_blocks + block * rows;
        INC_UNROLL for (int first = 0; first < kPanelVectors; first += kVectors) {
          const auto weights = [&](uint64_t step, int quad, int vector, int plane) __attribute__((always_inline)) {
            // The panel as if it began at this step.
            Panel rest = panel;
            rest.lines = kSteps == 1 ? panel.line<kBits>(0, (first_step + step) * (kBits / 4))
                                     : panel.lines + (first_step + step) * (kLine / kSteps);
            const int offset = (first + vector) * kVectorBytes;
            const Piece& piece = kQuadsOf<kBits>[quad].pieces[0];
            if (row == 0 && offset % 64 == 0 && plane == 0 && piece.shift == 0) {  // Once for each cache line.
              __builtin_prefetch(rest.line<kBits>(0, piece.line) + offset + prefetch_bytes(kBits));
            }
            return unpack(rest, 0, quad, first + vector, plane);
          };
          const auto factors = [&](int vector) __attribute__((always_inline)) {
            return load_factors(panel, kUsual ? kFloat16 : panel.scale_type, header, first + vector);
          };
          Unpacked::template add_block<rows, kVectors, kSteps>(weights, factors, steps, codes, blocks,
                                                               sums + row * kPanel + first * kLanes);
        }
      };
      add_tile(std::integral_constant<int, std::min(kRows, kTileRows)>{}, 0);
      // The second tile unpacks the block again, so that memory is read at an even pace.
      if constexpr (kRows > kTileRows) add_tile(std::integral_constant<int, kRows - kTileRows>{}, kTileRows);
      if (--left == 0) left = group_blocks, header += panel.header_bytes;
    }
  }

  static void unpack_stretch(const Panel& source, int64_t group_blocks, int64_t steps, int64_t first, int64_t count,
                             typename Unpacked::Strip* __restrict strips) {
    const Panel panel = source;
    const uint8_t* header = panel.header(first / group_blocks);
    for (int64_t block = 0, place = first % group_blocks; block < count; ++block) {
      __builtin_prefetch(header + kPrefetchBytes);
      __builtin_prefetch(header + kPrefetchBytes + 64);
      INC_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        strips[vector / Unpacked::kStripVectors].factors[block][vector % Unpacked::kStripVectors] =
            load_factors(panel, panel.scale_type, header, vector);
      }
      if (++place == group_blocks) place = 0, header += panel.header_bytes;
    }
    for (int64_t span = 0; span * kSpanSteps < count * steps; ++span) {
      _Pragma("GCC unroll 1") for (int strip = 0; strip < Unpacked::kStrips; ++strip) {
        INC_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
          INC_UNROLL for (int column = 0; column < 2; ++column) {
            strips[strip].codes[span * kQuads + quad][column] =
                unpack(panel, first * steps / kSpanSteps + span, quad,
                       strip * Unpacked::kStripVectors + column / kPlanes, column % kPlanes);
          }
        }
      }
    }
  }

  static void multiply(const Weight& weight, int64_t index, const Activations& x, float* sums) {
    const Panel panel(weight, index);
    const int64_t group_blocks = weight.group / x.block;
    for (int64_t at = 0; at < x.rows * kPanel; at += kLanes) store(sums + at, Floats{});
    if (x.rows <= kFewRows && x.block >= kSpan && weight.scale_type == kFloat16) {
      with_constant<kFewRows>(x.rows, [&](auto rows) { few_rows<rows, true>(panel, group_blocks, x, sums); });
    } else if (x.rows <= 2 && (kWholeSteps || x.block >= kSpan)) {  // One token of a head is two rows.
      with_constant<2>(x.rows, [&](auto rows) { few_rows<rows, false>(panel, group_blocks, x, sums); });
    } else {
      Unpacked::many_rows(panel, group_blocks, x, sums, unpack_stretch);
    }
  }
};

void multiply_rounded(const Weight& weight, int64_t panel, const Activations& x, float* sums) {
  with_bits(weight.bits, [&](auto bits) { RoundedProduct<bits>::multiply(weight, panel, x, sums); });
}
