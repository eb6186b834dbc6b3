// Float activations times packed weights: a stretch of the panel is dequantized into L1, and tiles run over it.

INC_INLINE Floats load_values(const float* from) { return load(from); }
INC_INLINE Floats load_values(const uint16_t* from) { return load_float16(from); }

// out [kRows, kVectors] += left [kRows, depth] times right [depth, kVectors], which is float32 or float16.
// With kAhead, `right` streams from memory, and is prefetched that many bytes ahead.
template <int kRows, int kVectors, int kAhead = 0, class Value>
INC_INLINE void float_tile(const float* left, int64_t left_stride, const Value* right, int64_t right_stride,
                           int64_t depth, float* out, int64_t out_stride) {
  Floats sums[kRows][kVectors];
  INC_UNROLL for (int row = 0; row < kRows; ++row) {
    INC_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      sums[row][vector] = load(out + row * out_stride + vector * kLanes);
    }
  }
  for (int64_t index = 0; index < depth; ++index, right += right_stride) {
    Floats columns[kVectors];
    INC_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      columns[vector] = load_values(right + vector * kLanes);
      if (kAhead && vector * kLanes * sizeof(Value) % 64 == 0) {
        __builtin_prefetch((const char*)(right + vector * kLanes) + kAhead);
      }
    }
    INC_UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats x = splat(left[row * left_stride + index]);
      INC_UNROLL for (int vector = 0; vector < kVectors; ++vector) sums[row][vector] += x * columns[vector];
    }
  }
  INC_UNROLL for (int row = 0; row < kRows; ++row) {
    INC_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      store(out + row * out_stride + vector * kLanes, sums[row][vector]);
    }
  }
}

// The same over `width` columns, a multiple of kLanes, in the widest tiles that fit the registers.
template <int kRows, int kAhead = 0,
          int kVectors = (kRows == 1               ? 8
                          : kRows * 5 < kRegisters ? 4
                                                   : 2),
          class Value>
INC_INLINE void float_tiles(const float* left, int64_t left_stride, const Value* right, int64_t width, int64_t depth,
                            float* out, int64_t out_stride, int64_t column = 0) {
  for (; column + kVectors * kLanes <= width; column += kVectors * kLanes) {
    float_tile<kRows, kVectors, kAhead>(left, left_stride, right + column, width, depth, out + column, out_stride);
  }
  if constexpr (kVectors > 1) {
    float_tiles<kRows, kAhead, kVectors / 2>(left, left_stride, right, width, depth, out, out_stride, column);
  }
}

// values [count, kPanel]; `first` and `count` are multiples of 8.
template <int kBits>
void dequantize_stretch(const Weight weight, int64_t panel, int64_t first, int64_t count, float* __restrict values) {
  constexpr int kWordInputs = 32 / kBits;
  for (const int64_t end = first + count; first < end;) {
    const uint8_t* header = weight.header(panel, first / weight.group);
    const int64_t place = first % weight.group, inputs = std::min(end - first, weight.group - place);
    const uint8_t* lines = header + weight.header_bytes() + place / kWordInputs * kLine;
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      const Floats scales = load_scales(weight, header, vector), offsets = -load_zeros(weight, header, vector) * scales;
      for (int64_t line = 0; line < inputs / kWordInputs; ++line) {
        const uint8_t* at = lines + line * kLine + vector * kVectorBytes;
        __builtin_prefetch(at + kPrefetchBytes);
        const Ints words = load<Ints>(at);
        INC_UNROLL for (int input = 0; input < kWordInputs; ++input) {
          const Ints codes = words >> (input % 4 * 8 + input / 4 * 4) & ((1 << kBits) - 1);
          store(values + (line * kWordInputs + input) * kPanel + vector * kLanes, to_floats(codes) * scales + offsets);
        }
      }
    }
    first += inputs;
    values += inputs * kPanel;
  }
}

void multiply_floats(const Weight& weight, int64_t panel, const Activations& x, float* sums) {
  constexpr int64_t kStretch = 128;
  alignas(64) float values[kStretch * kPanel];
  std::fill_n(sums, x.rows * kPanel, 0.f);
  for (int64_t first = 0; first < x.width; first += kStretch) {
    const int64_t count = std::min(kStretch, x.width - first);
    (weight.bits == 4 ? dequantize_stretch<4> : dequantize_stretch<8>)(weight, panel, first, count, values);
    for (int64_t row = 0; row < x.rows; row += kTileRows) {
      with_constant<kTileRows>(x.rows - row, [&](auto rows) {
        float_tiles<rows>(x.floats + row * x.width + first, x.width, values, kPanel, count, sums + row * kPanel,
                          kPanel);
      });
    }
  }
}
