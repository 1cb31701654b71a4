// A family's kernel body, built for what every processor of the architecture has: NEON or SSE2.
#include "kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace fastproto::baseline {

constexpr int kLanes = 4;
using Quad = float __attribute__((vector_size(16)));

inline Quad repeat_quad(const float* from) { return *reinterpret_cast<const Quad*>(from); }

#if defined(__aarch64__)
constexpr int kRegisters = 32;
constexpr char kName[] = "neon";

inline float32x4_t load_halves(const void* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(static_cast<const uint16_t*>(from))));
}
#else
constexpr int kRegisters = 16;
constexpr char kName[] = "baseline";

inline Quad load_halves(const void* from) {
  using Ints = int32_t __attribute__((vector_size(16)));
  const uint16_t* halves = static_cast<const uint16_t*>(from);
  const Ints bits = {halves[0], halves[1], halves[2], halves[3]}, size = bits & 0x7FFF;
  const Ints normal = ((size << 13) + ((127 - 15) << 23)) | ((size >= 0x7C00) & 0x7F800000);
  const Ints subnormal = Ints(__builtin_convertvector(size, Quad) * 0x1p-24f);
  return Quad((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}
#endif

#include "body.h"

}  // namespace fastproto::baseline

const fastproto::Kernels fastproto::kBaseline = baseline::kernels_named(baseline::kName);
