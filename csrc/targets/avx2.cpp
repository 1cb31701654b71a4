// A family's kernel body, built for AVX2.
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

namespace fastproto::avx2 {

constexpr int kLanes = 8, kRegisters = 16;

inline __m256 load_halves(const void* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}

inline __m256 repeat_quad(const float* from) {
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
}

#include "body.h"

}  // namespace fastproto::avx2

#if defined(__clang__)
#pragma clang attribute pop
#endif

const fastproto::Kernels fastproto::kAvx2 = avx2::kernels_named("avx2");
#else
const fastproto::Kernels fastproto::kAvx2{};
#endif
