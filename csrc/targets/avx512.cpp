// A family's kernel body, built for AVX-512.
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(                                                    \
    __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c"))), \
    apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c")
#endif

namespace fastproto::avx512 {

constexpr int kLanes = 16, kRegisters = 32;

// The full masks compile away; without them GCC 12 warns about its own header.
inline __m512 load_halves(const void* from) {
  return _mm512_maskz_cvtph_ps(0xFFFF, _mm256_loadu_si256(static_cast<const __m256i*>(from)));
}

inline __m512 repeat_quad(const float* from) {
  return _mm512_maskz_broadcast_f32x4(0xFFFF, _mm_load_ps(from));
}

#include "body.h"

}  // namespace fastproto::avx512

#if defined(__clang__)
#pragma clang attribute pop
#endif

const fastproto::Kernels fastproto::kAvx512 = avx512::kernels_named("avx512");
#else
const fastproto::Kernels fastproto::kAvx512{};
#endif
