// The product of turned rows and a sparse weight. Turned codes are unsigned: 128 more than those of the rows.

constexpr int kTurnedRows = kVectorBytes;

// Between four vectors that each hold one input of all rows, and four that hold all four inputs of kLanes rows each.
INC_INLINE void to_quads(Bytes* vectors) { shuffle<4, 2, 16, Bytes>(vectors); }
INC_INLINE void from_quads(Bytes* vectors) { shuffle<4, 4, 16, Bytes>(vectors); }

void turn_rows(const SparseRows& x, int64_t tile, int64_t first_input) {
  const int64_t first = tile * kTurnedRows, rows = std::min<int64_t>(kTurnedRows, x.rows - first);
  for (int64_t input = first_input; input < first_input + 64; input += kVectorBytes) {
    Ints quads[4][kLanes] = {};
    for (int part = 0; part * kLanes < rows; ++part) {
      Ints square[kLanes];
      INC_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        square[lane] =
            load<Ints>(x.codes + (first + std::min<int64_t>(part * kLanes + lane, rows - 1)) * x.width + input);
      }
      transpose(square);
      INC_UNROLL for (int quad = 0; quad < kLanes; ++quad) quads[part][quad] = square[quad];
    }
    uint8_t* to = x.turned + (tile * x.width + input) * kTurnedRows;
    for (int quad = 0; quad < kLanes; ++quad) {
      Bytes vectors[4];
      INC_UNROLL for (int part = 0; part < 4; ++part) vectors[part] = (Bytes)quads[part][quad] ^ 128;
      from_quads(vectors);
      INC_UNROLL for (int index = 0; index < 4; ++index) store(to + (4 * quad + index) * kTurnedRows, vectors[index]);
    }
  }
}

// dots [part of the tile, output of the panel], for kParts parts from kFirst on.
template <int kFirst, int kParts>
__attribute__((noinline)) void sparse_tile(const SparseQuad* quads, const int32_t* starts, const uint8_t* turned,
                                           Ints (*dots)[kPanel]) {
  for (int output = 0; output < kPanel; output += kBlockOutputs, ++starts) {
    Ints sums[kBlockOutputs][kParts] = {};
    for (const SparseQuad *quad = quads + starts[0], *end = quads + starts[1]; quad < end; ++quad) {
      __builtin_prefetch(quad + 64);
      Bytes x[4];
      INC_UNROLL for (int index = 0; index < 4; ++index) x[index] =
          load<Bytes>(turned + quad->inputs[index] * int64_t{kTurnedRows});
      to_quads(x);
      INC_UNROLL for (int word = 0; word < WholeDot::kCodeBytes; ++word) {
        Ints codes[kParts];
        INC_UNROLL for (int part = 0; part < kParts; ++part) codes[part] =
            WholeDot::of_unsigned((Ints)x[kFirst + part], word);
        INC_UNROLL for (int row = 0; row < kBlockOutputs; ++row) {
          const Ints weights = WholeDot::of_signed(broadcast(quad->weights[row]), word);
          INC_UNROLL for (int part = 0; part < kParts; ++part) sums[row][part] =
              WholeDot::add(sums[row][part], codes[part], weights);
        }
      }
    }
    INC_UNROLL for (int row = 0; row < kBlockOutputs; ++row) {
      INC_UNROLL for (int part = 0; part < kParts; ++part) dots[kFirst + part][output + row] = sums[row][part];
    }
  }
}

void multiply_sparse(const SparseWeight& weight, int64_t panel, const PanelFacts& facts, const SparseRows& x,
                     int64_t tile, float* sums) {
  constexpr int kMostParts = kRegisters == 32 ? 4 : 2;
  const int64_t first = tile * kTurnedRows, rows = std::min<int64_t>(kTurnedRows, x.rows - first);
  const int64_t parts = ceil_div(rows, kLanes);
  const int32_t* starts = weight.starts + panel * (kPanel / kBlockOutputs);
  const uint8_t* turned = x.turned + tile * x.width * kTurnedRows;
  Ints dots[4][kPanel];
  with_constant<kMostParts>(parts, [&](auto count) { sparse_tile<0, count>(weight.quads, starts, turned, dots); });
  if constexpr (kMostParts == 2) {
    if (parts > 2)
      with_constant<2>(parts - 2, [&](auto count) { sparse_tile<2, count>(weight.quads, starts, turned, dots); });
  }
  for (int64_t part = 0; part < parts; ++part) {
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      const Floats totals = load(facts.totals + lane), scales = load(facts.scales + lane);
      const Ints surplus = __builtin_convertvector(totals, Ints) * WholeDot::kSurplus;
      Ints square[kLanes];
      INC_UNROLL for (int index = 0; index < kLanes; ++index) square[index] = dots[part][lane + index];
      transpose(square);
      INC_UNROLL for (int index = 0; index < kLanes; ++index) {
        const int64_t row = part * kLanes + index;
        const Grid grid = x.facts[first + std::min(row, rows - 1)].grid;
        const Floats dot = to_floats(square[index] - surplus) - totals * grid.zero;
        store(sums + row * kPanel + lane, dot * grid.scale * scales + load(facts.biases + lane));
      }
    }
  }
}
