// Vectors of kLanes elements, and the arithmetic that the compiler does not supply.

#define FASTPROTO_INLINE inline __attribute__((always_inline))
#define FASTPROTO_OUTLINE __attribute__((noinline))  // for loops that need every register
#define FASTPROTO_UNROLL _Pragma("GCC unroll 16")

template <class T, int kCount = kLanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount = kLanes>
using Vector = typename VectorOf<T, kCount>::type;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Doubles = Vector<double, kLanes / 2>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr auto kEachLane = std::make_index_sequence<kLanes>{};

template <class V>
FASTPROTO_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
FASTPROTO_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

FASTPROTO_INLINE Floats splat(float value) { return value - Floats{}; }
// Both return `b` when either is NaN.
FASTPROTO_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
FASTPROTO_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
FASTPROTO_INLINE Floats abs(Floats x) { return Floats(Ints(x) & 0x7FFFFFFF); }

// Lane i of the result is lane Pick::at(i) of a followed by b.
template <class Pick, size_t... kLane>
FASTPROTO_INLINE Floats shuffle(Floats a, Floats b, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::at(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::at(kLane)...});
#endif
}
template <class Pick>
FASTPROTO_INLINE Floats shuffle(Floats a, Floats b) {
  return shuffle<Pick>(a, b, kEachLane);
}

template <size_t... kLane>
FASTPROTO_INLINE Ints lane_numbers(std::index_sequence<kLane...>) {
  return Ints{kLane...};
}
FASTPROTO_INLINE Ints lane_numbers() { return lane_numbers(kEachLane); }

template <size_t... kLane>
FASTPROTO_INLINE Floats gather(const float* from, Ints at, std::index_sequence<kLane...>) {
  return Floats{from[at[kLane]]...};
}
FASTPROTO_INLINE Floats gather(const float* from, Ints at) { return gather(from, at, kEachLane); }

template <int kDistance>
struct Partner {
  static constexpr int at(int lane) { return lane ^ kDistance; }
};

// Combines all the elements of x pairwise, where each takes kWidth lanes. (A lambda with no capture
// would lose its target in GCC.)
template <int kWidth = 1, int kDistance = kLanes / 2, class Combine>
FASTPROTO_INLINE Floats fold_lanes(Floats x, Combine combine) {
  if constexpr (kDistance < kWidth) {
    return x;
  } else {
    return fold_lanes<kWidth, kDistance / 2>(combine(x, shuffle<Partner<kDistance>>(x, x)),
                                             combine);
  }
}

FASTPROTO_INLINE float sum_lanes(Floats x) {
  return fold_lanes(x, [&](Floats a, Floats b) { return a + b; })[0];
}
FASTPROTO_INLINE double sum_lanes(Doubles x) {
  return Doubles(fold_lanes<2>(
      Floats(x), [&](Floats a, Floats b) { return Floats(Doubles(a) + Doubles(b)); }))[0];
}
FASTPROTO_INLINE float min_lanes(Floats x) {
  return fold_lanes(x, [&](Floats a, Floats b) { return min(a, b); })[0];
}
FASTPROTO_INLINE bool any_lane(Ints mask) {
  return Ints(
      fold_lanes(Floats(mask), [&](Floats a, Floats b) { return Floats(Ints(a) | Ints(b)); }))[0];
}

// A sum of products in four chains, taken in turn, so that none waits for the last one's result.
class DotProduct {
 public:
  FASTPROTO_INLINE void add(Floats x, Floats y) {
    const Floats newest = a_ + x * y;
    a_ = b_, b_ = c_, c_ = d_, d_ = newest;
  }
  FASTPROTO_INLINE float total() const { return sum_lanes((a_ + b_) + (c_ + d_)); }

 private:
  Floats a_ = {}, b_ = {}, c_ = {}, d_ = {};
};

// e^x for x <= 0, to about an ulp. It stops falling at e^-60, so nothing downstream is subnormal.
FASTPROTO_INLINE Floats exp_nonpositive(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  x = max(splat(-60), x);
  const Floats rounded = x * 1.44269504f + kRounder;
  const Floats r = x - (rounded - kRounder) * 0.693147181f;
  // The minimax polynomial for |r| <= log(2) / 2.
  Floats series = r * 0.00829031473f + 0.04189793f;
  series = ((series * r + 0.166676362f) * r + 0.499991495f) * r + 0.999999707f;
  return (series * r + 1.0f) * Floats((Ints(rounded) + 127) << 23);
}

// log(x) for normal x > 0; NaN stays NaN.
FASTPROTO_INLINE Floats log(Floats x) {
  const Ints exponent = (Ints(x) - 0x3F3504F3) >> 23;  // leaves a factor in [sqrt(1/2), sqrt(2))
  const Floats factor = Floats(Ints(x) - (exponent << 23));
  const Floats s = (factor - 1.0f) / (factor + 1.0f), s2 = s * s;
  const Floats atanh = s + s * s2 * (1.f / 3 + s2 * (1.f / 5 + s2 * (1.f / 7 + s2 * (1.f / 9))));
  return __builtin_convertvector(exponent, Floats) * 0.693147181f + 2 * atanh + (x - x);
}
