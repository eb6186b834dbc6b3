// Rounds activations to int8. Eight of them are the smallest block, and one step of the layout.

// Like _mm_hadd_epi32, but each 32 bits are two separate sums.
INC_INLINE __m128i add_neighbors(__m128i low, __m128i high) {
  return _mm_add_epi16((__m128i)_mm_shuffle_ps((__m128)low, (__m128)high, 0x88),
                       (__m128i)_mm_shuffle_ps((__m128)low, (__m128)high, 0xdd));
}

// Rounds a span, or the `count` inputs of a smaller block, into steps that lie `step` bytes apart.
// Each 32 bits of the result are two sums over one step: of places 0 and 1 of its quads, and of places 2 and 3.
INC_INLINE __m128i round_span(const float* values, int64_t count, __m256 inverse, int8_t* codes, int64_t step) {
  __m256i wide[4] = {};
  INC_UNROLL for (int part = 0; part < 4; ++part) {
    if (part * 8 < count) wide[part] = _mm256_cvtps_epi32(_mm256_mul_ps(load<__m256>(values + part * 8), inverse));
  }
  // The first quad of each step is in the low half, and the second in the high half.
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(wide[0], wide[1]), _mm256_packs_epi32(wide[2], wide[3]));
  const __m128i low = _mm256_castsi256_si128(bytes), high = _mm256_extracti128_si256(bytes, 1);
  const __m128i steps[2] = {_mm_unpacklo_epi32(low, high), _mm_unpackhi_epi32(low, high)};
  INC_UNROLL for (int part = 0; part < 4; ++part) {
    if (part * 8 < count) store(codes + part * step, steps[part / 2][part % 2]);
  }
  return _mm_add_epi16(_mm_maddubs_epi16(_mm_set1_epi8(1), low), _mm_maddubs_epi16(_mm_set1_epi8(1), high));
}

void round(const float* values, const Activations& x, int64_t index, int64_t first, int64_t count) {
  const RoundedRow row = x.row(index);
  const int64_t block = x.block, step = 8 * row.tile_rows;
  int8_t* codes = &row.code(first);
  Block* facts = &row.block(first / block);
  for (const float* end = values + count; values < end; values += block, facts += row.tile_rows) {
    // Magnitudes order as their bits do, with NaN above all: it reaches the scale, and so the result.
    __m256i bits = _mm256_setzero_si256();
    for (int64_t input = 0; input < block; input += 8) {
      bits = _mm256_max_epi32(bits, _mm256_and_si256(load<__m256i>(values + input), _mm256_set1_epi32(0x7fffffff)));
    }
    __m128i top = _mm_max_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
    top = _mm_max_epi32(top, _mm_shuffle_epi32(top, 0x4e));
    top = _mm_max_epi32(top, _mm_shuffle_epi32(top, 0xb1));
    const float peak = _mm_cvtss_f32(_mm_castsi128_ps(top));
    const __m256 inverse = _mm256_set1_ps(peak >= kSmallestPeak ? 127 / peak : 0);

    const __m128i front = round_span(values, block, inverse, codes, step);
    const __m128i back = block > kSpan ? round_span(values + kSpan, kSpan, inverse, codes + 4 * step, step) : __m128i{};
    codes += block / 8 * step;
    const __m128i quarters = add_neighbors(front, back);
    const __m128i halves = add_neighbors(quarters, quarters), whole = add_neighbors(halves, halves);
    facts->scale = peak / 127;
    facts->sum = _mm_cvtsi128_si32(_mm_madd_epi16(whole, _mm_set1_epi16(1)));
    store(facts->centering[0], _mm_cvtsi128_si32(_mm_mullo_epi16(whole, _mm_set1_epi16(-8))));
    store(facts->centering[1], _mm_cvtsi128_si64(_mm_mullo_epi16(halves, _mm_set1_epi16(-16))));
    store(facts->centering[3], _mm_mullo_epi16(quarters, _mm_set1_epi16(-32)));
  }
}
