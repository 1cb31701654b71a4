// What a head does to each row whatever the shots, in R: float64 for rows of float64, or else
// float32.

// Each row gets L2, or else all share a scale, for a head that ignores it.
enum class Scale { unit, shared };
// Centring on the queries' mean saves digits, for a head that ignores the origin.
enum class Origin { kept, queries };

struct Preparation {
  Scale scale;
  Origin origin;
  std::optional<float> power = {};  // which comes first
};

// Combines term(pack) over a row's packs, of which the last is padded with zeros.
template <class R, class Term, class Combine>
FASTPROTO_INLINE Pack<R> reduce_row(const R* values, int64_t dim, Term term, Combine combine) {
  Pack<R> chains[4] = {}, last = {};
  int64_t at = 0;
  for (; at + 4 * kPack<R> <= dim; at += 4 * kPack<R>) {
    FASTPROTO_UNROLL
    for (int i = 0; i < 4; ++i) {
      chains[i] = combine(chains[i], term(load<Pack<R>>(values + at + i * kPack<R>)));
    }
  }
  for (; at + kPack<R> <= dim; at += kPack<R>) {
    chains[0] = combine(chains[0], term(load<Pack<R>>(values + at)));
  }
  for (int lane = 0; at + lane < dim; ++lane) last[lane] = values[at + lane];
  return combine(combine(combine(chains[0], term(last)), chains[1]), combine(chains[2], chains[3]));
}

template <class R>
inline R peak_of(const R* values, int64_t dim) {
  const Pack<R> peaks = reduce_row(
      values, dim, [&](Pack<R> x) { return abs(x); },
      [&](Pack<R> a, Pack<R> b) { return max(a, b); });
  R peak = 0;
  for (int lane = 0; lane < kPack<R>; ++lane) peak = std::max(peak, peaks[lane]);
  return peak;
}

// The power of two that brings `peak` near 1.
template <class R>
inline R scale_for_peak(R peak) {
  return std::ldexp(R(1), -std::ilogb(std::max(peak, std::numeric_limits<R>::min())));
}

// 1 / |values|, or 0 for a row of zeros.
template <class R>
inline R unit_scale(const R* values, int64_t dim) {
  auto squares = [&](R scale) {
    return sum_lanes(reduce_row(
        values, dim, [&](Pack<R> x) { return (x * scale) * (x * scale); },
        [&](Pack<R> a, Pack<R> b) { return a + b; }));
  };
  R scale = 1, sum = squares(1);
  if (!(1e-30 < sum && sum < 1e30)) sum = squares(scale = scale_for_peak(peak_of(values, dim)));
  return sum > 0 ? std::min(scale / std::sqrt(sum), std::numeric_limits<R>::max()) : 0;
}

// Returns `out`, which may be `values`.
template <class R>
inline const R* signed_power(const R* values, int64_t dim, float power, R* out) {
  auto apply = [&](auto function) {
#pragma omp simd
    for (int64_t at = 0; at < dim; ++at) {
      const R x = values[at] + R(1e-6);
      out[at] = std::copysign(function(std::abs(x)), x);
    }
  };
  if (power == 0.5f) {
    apply([&](R x) { return std::sqrt(x); });
  } else {
    apply([&](R x) { return std::pow(x, R(power)); });
  }
  return out;
}
