// Rounds activations to int8, eight at a time: the smallest block, and one step of the layout.

// Like _mm_hadd_epi32, but each 32 bits are two separate sums.
INC_INLINE __m128i add_neighbors(__m128i low, __m128i high) {
  return _mm_add_epi16((__m128i)_mm_shuffle_ps((__m128)low, (__m128)high, 0x88),
                       (__m128i)_mm_shuffle_ps((__m128)low, (__m128)high, 0xdd));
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

    __m128i totals[4] = {};  // For each 16 inputs.
    INC_UNROLL for (int input = 0; input < kMaxBlock; input += 8) {
      if (input == block) break;
      const __m256i wide = _mm256_cvtps_epi32(_mm256_mul_ps(load<__m256>(values + input), inverse));
      const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
      totals[input / 16] = _mm_add_epi16(totals[input / 16], shorts);
      _mm_storel_epi64((__m128i*)codes, _mm_packs_epi16(shorts, shorts));
      codes += step;
    }
    // Each 32 bits of these hold a pair of sums: of places 0 and 1, and of places 2 and 3.
    const __m128i quarters = add_neighbors(_mm_hadd_epi16(totals[0], totals[1]), _mm_hadd_epi16(totals[2], totals[3]));
    const __m128i halves = add_neighbors(quarters, quarters), whole = add_neighbors(halves, halves);
    facts->scale = peak / 127;
    facts->sum = _mm_cvtsi128_si32(_mm_madd_epi16(whole, _mm_set1_epi16(1)));
    store(facts->centering[0], _mm_cvtsi128_si32(_mm_mullo_epi16(whole, _mm_set1_epi16(-8))));
    store(facts->centering[1], _mm_cvtsi128_si64(_mm_mullo_epi16(halves, _mm_set1_epi16(-16))));
    store(facts->centering[3], _mm_mullo_epi16(quarters, _mm_set1_epi16(-32)));
  }
}
