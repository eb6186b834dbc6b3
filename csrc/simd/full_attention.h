// An encoder's attention, in which every query sees every key. One head's keys are turned once into [dimension, token]
// pages, so that scores come out with one token a lane. Then a tile of queries at a time meets all of them.

constexpr int kKeyPage = kRegisters == 32 ? 4 * kLanes : 2 * kLanes;

// A page holds up to kKeyPage tokens of `padded`. The scale goes into the keys, and makes scores powers of two.
void turn_keys(const Head& head, int64_t padded, float* pages) {
  for (int64_t token = 0; token < padded; token += kLanes) {
    const int64_t page = token / kKeyPage * kKeyPage, width = std::min<int64_t>(kKeyPage, padded - page);
    for (int64_t dimension = 0; dimension < head.size; dimension += kLanes) {
      Floats square[kLanes];
      INC_UNROLL for (int row = 0; row < kLanes; ++row) {
        square[row] = load(head.keys + std::min(token + row, head.key_count - 1) * head.stride + dimension) *
                      (head.scale * 1.44269504f);
      }
      transpose(square);
      INC_UNROLL for (int row = 0; row < kLanes; ++row) {
        store(pages + page * head.size + (dimension + row) * width + token - page, square[row]);
      }
    }
  }
}

// Within 4e-6 of the truth, relatively, for x from -126 to 0.
INC_INLINE Floats power_of_two(Floats x) {
  constexpr float kShift = 0x1.8p23f + 127;
  const Floats shifted = x + kShift, r = x - (shifted - kShift);
  return (0.9999993f + r * (0.6931218f + r * (0.2402474f + r * (0.05591786f + r * 0.00957010f)))) *
         (Floats)((Ints)shifted << 23);
}

// Turns scores into weights, and returns one over their sum. Lanes past `count` repeat the last score.
INC_INLINE float soften(float* scores, int64_t count, int64_t padded) {
  Floats peaks = load(scores), totals = {};
  for (int64_t index = kLanes; index < padded; index += kLanes) peaks = greater(peaks, load(scores + index));
  const float peak = greatest_of(peaks);
  Ints lanes;
  INC_UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  for (int64_t index = 0; index < padded; index += kLanes) {
    // Smaller weights change nothing, and their products could be subnormal.
    Floats weight = power_of_two(greater(splat(-70), load(scores + index) - peak));
    if (index + kLanes > count) weight = lanes < static_cast<int>(count - index) ? weight : Floats{};
    store(scores + index, weight);
    totals += weight;
  }
  return 1 / sum_of(totals);
}

void attend_all(const Head& given, float* out, int64_t out_stride, float* room) {
  const Head head = given;
  const int64_t size = head.size, count = head.key_count, padded = ceil_div(count, kLanes) * kLanes;
  float *const pages = room, *const values = pages + padded * size, *const scores = values + padded * size;
  turn_keys(head, padded, pages);
  for (int64_t token = 0; token < count; ++token) {
    for (int64_t index = 0; index < size; index += kLanes) {
      store(values + token * size + index, load(head.values + token * head.stride + index));
    }
  }
  for (int64_t query = 0; query < head.query_count; query += kTileRows) {
    with_constant<kTileRows>(head.query_count - query, [&](auto rows) {
      const float* queries = head.queries + query * head.stride;
      for (int row = 0; row < rows; ++row) {
        for (int64_t index = 0; index < size; index += 16)
          __builtin_prefetch(queries + (kTileRows + row) * head.stride + index);
      }
      for (int64_t page = 0; page < padded; page += kKeyPage) {
        const int64_t width = std::min<int64_t>(kKeyPage, padded - page);
        float_tiles<rows, false>(queries, head.stride, pages + page * size, width, size, scores + page, padded,
                                 NoPrefetch{});
      }
      float factors[kTileRows] = {};
      for (int row = 0; count && row < rows; ++row) factors[row] = soften(scores + row * padded, count, padded);
      alignas(64) float sums[kTileRows * kMaxHeadSize];
      float_tiles<rows, false>(scores, padded, values, size, count, sums, size, NoPrefetch{});
      for (int row = 0; row < rows; ++row) {
        for (int64_t index = 0; index < size; index += kLanes) {
          store(out + (query + row) * out_stride + index, load(sums + row * size + index) * factors[row]);
        }
      }
    });
  }
}
