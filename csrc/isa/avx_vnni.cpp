// AVX-VNNI: Alder Lake, Zen 5 and later.
#ifdef __x86_64__
#include "x86.h"

INC_TARGET("avx2,fma,f16c,avxvnni")
namespace inc {
namespace {

#include "ymm.h"

INC_INLINE Ints dot_bytes(Ints sums, Ints weights, Ints codes) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)codes);
}

INC_INLINE void store_bytes(const Ints* span, uint8_t* to) {
  const __m256i quads = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)span[0], (__m256i)span[1]),
                                           _mm256_packs_epi32((__m256i)span[2], (__m256i)span[3]));
  store(to, _mm256_permutevar8x32_epi32(quads, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

#define INC_DOT_BYTES "%{vex%} vpdpbusd"
#include "vnni.h"
#include "x86_rounding.h"
#include "../simd/all.h"

}  // namespace
}  // namespace inc
INC_END_TARGET

const inc::Kernels inc::kAvxVnni = inc::kTable;
#endif
