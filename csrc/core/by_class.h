// Arithmetic along one query's classes. Arrays are padded to whole vectors.

FASTPROTO_INLINE float sum_of(const float* values, int64_t count) {
  Floats total = {};
  for (int64_t at = 0; at < count; at += kLanes) total += widen(values + at);
  return sum_lanes(total);
}
FASTPROTO_INLINE double sum_of(const double* values, int64_t count) {
  return std::accumulate(values, values + count, 0.0);
}

FASTPROTO_INLINE float least_of(const float* values, int64_t count) {
  Floats least = splat(kInfinity);
  for (int64_t at = 0; at < count; at += kLanes) least = min(widen(values + at), least);
  return min_lanes(least);
}
FASTPROTO_INLINE double least_of(const double* values, int64_t count) {
  return *std::min_element(values, values + count);
}

// weights = exp((nearest - values) * coldness)
FASTPROTO_INLINE void exponentiate(const float* values, int64_t count, float nearest,
                                   float coldness, float* weights) {
  for (int64_t at = 0; at < count; at += kLanes) {
    store(weights + at, exp_nonpositive((nearest - widen(values + at)) * coldness));
  }
}
FASTPROTO_INLINE void exponentiate(const double* values, int64_t count, double nearest,
                                   double coldness, double* weights) {
  for (int64_t i = 0; i < count; ++i) weights[i] = std::exp((nearest - values[i]) * coldness);
}

// Calls visit(i) for i < count, in a form that becomes whole vectors with no remainder.
template <class Visit>
FASTPROTO_INLINE void for_each_class(int64_t count, Visit visit) {
  const int32_t whole = count / kLanes * kLanes;
#pragma omp simd simdlen(kLanes)
  for (int32_t way = 0; way < whole; ++way) visit(way);
}
