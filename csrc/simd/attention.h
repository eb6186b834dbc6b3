// Attention over the float16 cache: tiles of queries by stretches of tokens, with a running softmax, so that no matrix
// of scores is ever built.

constexpr int kStretchTokens = 4 * kPage;
constexpr float kHidden = -3e38f;  // The score of a token that a query does not see.

// Values past float16's range are held at its edge, rather than made infinite.
INC_INLINE void store_held(uint16_t* to, const float* from, int64_t count) {
  for (int64_t index = 0; index < count; index += kLanes) {
    store_float16(to + index, lesser(splat(65504), greater(splat(-65504), load(from + index))));
  }
}

void remember(const HeadCache& cache, int64_t token, const float* key, const float* value) {
  const int64_t size = cache.key_size;
  uint16_t halves[kMaxHeadSize];
  store_held(halves, key, size);
  uint16_t* page = cache.keys + token / kPage * kPage * size;
  // The rest of a new page is multiplied too, before it is hidden. Stray bits there could be slow subnormals.
  if (token % kPage == 0) __builtin_memset(page, 0, kPage * size * sizeof *page);
  for (int64_t index = 0; index < size; ++index) page[index * kPage + token % kPage] = halves[index];
  store_held(cache.values + token * cache.value_size, value, cache.value_size);
}

// Hides and biases the scores of `width` tokens from `start` on. Biases are multiplied by `unit`.
INC_INLINE void apply_sight(const Sight& sight, int64_t start, int64_t width, float unit, float* __restrict scores) {
  const int64_t first = std::clamp<int64_t>(sight.first - start, 0, width);
  const int64_t end = std::clamp<int64_t>(sight.end - start, first, width), column = start + sight.shift;
  for (int64_t index = 0; index < first; ++index) scores[index] = kHidden;
  for (int64_t index = end; index < width; ++index) scores[index] = kHidden;
  for (int64_t index = first; sight.even && index < end; ++index) scores[index] = 0;
  for (const float* __restrict biases : sight.biases) {
    if (!biases) continue;
    for (int64_t index = first; index < end; ++index) {
      const float score = scores[index] + biases[column + index] * unit;
      scores[index] = score < kHidden ? kHidden : score;
    }
  }
  if (const uint8_t* __restrict mask = sight.mask) {
    for (int64_t index = first; index < end; ++index) scores[index] = mask[column + index] ? scores[index] : kHidden;
  }
}

// From the first token that any of `count` queries sees to the last. Both are zero if there is none.
INC_INLINE std::pair<int64_t, int64_t> seen_by(const Sight* sights, int64_t count) {
  int64_t first = INT64_MAX, end = 0;
  for (const Sight* sight = sights; sight < sights + count; ++sight) {
    if (sight->first < sight->end) first = std::min(first, sight->first), end = std::max(end, sight->end);
  }
  return {std::min(first, end), end};
}

// Turns the scores of `width` tokens from `start` on into weights, and rescales `sums` if the peak rose.
INC_INLINE void weigh(const Queries& queries, int64_t query, int64_t start, int64_t width, float* scores,
                      Softmax& softmax, float* sums, int64_t size) {
  if (const float cap = queries.softcap) {
    for (int64_t index = 0; index < width; index += kLanes) {
      store(scores + index, cap * (2 * sigmoid(load(scores + index) * (2 / cap)) - 1));
    }
  }
  apply_sight(queries.sights[query], start, width, 1, scores);

  Floats peaks = splat(softmax.peak);
  for (int64_t index = 0; index < width; index += kLanes) peaks = greater(peaks, load(scores + index));
  const float peak = greatest_of(peaks);
  Floats totals = {};
  for (int64_t index = 0; index < width; index += kLanes) {
    const Floats score = load(scores + index), below = score - peak;
    // Weights this small change nothing, and their products could be subnormal.
    const Floats weight = (score == kHidden) | (below < -50) ? Floats{} : exponential(below);
    store(scores + index, weight);
    totals += weight;
  }
  if (peak != softmax.peak && softmax.total != 0) {
    const Floats factor = softmax.peak - peak < -50 ? Floats{} : exponential(splat(softmax.peak - peak));
    for (int64_t index = 0; index < size; index += kLanes) store(sums + index, load(sums + index) * factor);
    softmax.total *= factor[0];
  }
  softmax = {peak, softmax.total + sum_of(totals)};
}

// Fetches keys and values side by side, a fixed way ahead of their use: two streams fill the bus better than one.
struct CachePrefetch {
  const char *keys, *values;
  int64_t offset, end;

  INC_INLINE void operator()(int64_t bytes_used) {
    if (offset >= end) return;
    for (int64_t line = 0; line < bytes_used / 2; line += 64) {
      __builtin_prefetch(keys + offset + line);
      __builtin_prefetch(values + offset + line);
    }
    offset += bytes_used / 2;
  }
};

template <int kRows, class Prefetch>
__attribute__((noinline)) Prefetch attend_tile(const HeadCache& cache, const Queries& queries, int64_t query,
                                               int64_t start, int64_t end, float* sums, Softmax* softmaxes,
                                               Prefetch prefetch) {
  alignas(64) float scores[kRows][kStretchTokens];
  const int64_t size = cache.key_size, value_size = cache.value_size, width = ceil_div(end - start, kPage) * kPage;
  for (int64_t page = 0; page < width; page += kPage) {
    float_tiles<kRows, false>(queries.vectors + query * size, size, cache.keys + (start + page) * size, kPage, size,
                              &scores[0][page], kStretchTokens, prefetch);
  }
  for (int row = 0; row < kRows; ++row) {
    weigh(queries, query + row, start, width, scores[row], softmaxes[query + row], sums + (query + row) * value_size,
          value_size);
  }
  float_tiles<kRows>(scores[0], kStretchTokens, cache.values + start * value_size, value_size, end - start,
                     sums + query * value_size, value_size, prefetch);
  return prefetch;
}

void attend(const HeadCache& cache, const Queries& queries, float* sums, Softmax* softmaxes) {
  for (int64_t index = 0; index < queries.count * cache.value_size; index += kLanes) store(sums + index, Floats{});
  for (int64_t query = 0; query < queries.count; ++query) softmaxes[query] = {kHidden, 0};
  const auto [earliest, last] = seen_by(queries.sights, queries.count);
  const int64_t begin = earliest / kPage * kPage;
  // A few queries wait for memory, not arithmetic. Short stretches keep what is fetched ahead in the first-level cache.
  const int64_t stretch = queries.count <= kTileRows ? kStretchTokens / 2 : kStretchTokens,
                token_bytes = 2 * cache.key_size;
  CachePrefetch prefetch = {(const char*)cache.keys, (const char*)cache.values, begin * token_bytes,
                            cache.key_size == cache.value_size ? ceil_div(last, kPage) * kPage * token_bytes : 0};
  for (int64_t bytes = 0; bytes < stretch / 2 * token_bytes; bytes += 64) prefetch(128);
  for (int64_t start = begin; start < last; start += stretch) {
    for (int64_t query = 0; query < queries.count; query += kTileRows) {
      with_constant<kTileRows>(queries.count - query, [&](auto rows) {
        const auto seen = seen_by(queries.sights + query, rows);
        const int64_t first = std::max(start, seen.first / kPage * kPage), end = std::min(start + stretch, seen.second);
        if (first >= end) return;
        // The first tile brings the stretch in from memory; the others find it in the cache.
        if (query == 0) {
          prefetch = attend_tile<rows>(cache, queries, query, first, end, sums, softmaxes, prefetch);
        } else {
          attend_tile<rows>(cache, queries, query, first, end, sums, softmaxes, NoPrefetch{});
        }
      });
    }
  }
}
