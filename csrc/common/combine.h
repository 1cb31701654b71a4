// Weighted sums of a few rows, in float32 or float64.

// A small matrix, read with any two strides.
template <class R>
struct Coefficients {
  const R* data;
  int64_t row_step, term_step;
};

// Rows of whole vectors, `stride` elements apart.
template <class R>
struct Block {
  R* data;
  int64_t stride;
};

// Adds to sums[row], or sets it to, the sum over terms of weights[row, term] * basis[term], for
// kRows rows of kVectors.
template <bool kAdd, int kRows, int kVectors, class R>
FASTPROTO_INLINE void combine_tile(Coefficients<R> weights, Block<R> basis, int64_t terms,
                                   Block<R> sums) {
  constexpr int kCount = sizeof(Floats) / sizeof(R);
  using V = Vector<R, kCount>;
  V tile[kRows][kVectors] = {};
  do {
    V vectors[kVectors];
    FASTPROTO_UNROLL
    for (int v = 0; v < kVectors; ++v) vectors[v] = load<V>(basis.data + v * kCount);
    FASTPROTO_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const R weight = weights.data[row * weights.row_step];
      FASTPROTO_UNROLL
      for (int v = 0; v < kVectors; ++v) tile[row][v] += weight * vectors[v];
    }
    basis.data += basis.stride, weights.data += weights.term_step;
  } while (--terms);
  FASTPROTO_UNROLL
  for (int row = 0; row < kRows; ++row) {
    FASTPROTO_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      R* to = sums.data + row * sums.stride + v * kCount;
      store(to, kAdd ? load<V>(to) + tile[row][v] : tile[row][v]);
    }
  }
}

// The same for `rows` rows of `width` channels, a multiple of 16.
template <bool kAdd, class R, int kRows = 6>
FASTPROTO_OUTLINE void combine(Coefficients<R> weights, Block<R> basis, int64_t terms,
                               Block<R> sums, int64_t rows, int64_t width) {
  constexpr int kVectors = kRegisters / 8, kCount = sizeof(Floats) / sizeof(R);
  // Fewer than four rows would leave the multiply-adds waiting, so the last tiles are evened out.
  for (; rows >= kRows && (kRows < 5 || rows == kRows || rows >= kRows + 3); rows -= kRows) {
    int64_t at = 0;
    for (; at + kVectors * kCount <= width; at += kVectors * kCount) {
      combine_tile<kAdd, kRows, kVectors>(weights, {basis.data + at, basis.stride}, terms,
                                          {sums.data + at, sums.stride});
    }
    for (; at < width; at += kCount) {
      combine_tile<kAdd, kRows, 1>(weights, {basis.data + at, basis.stride}, terms,
                                   {sums.data + at, sums.stride});
    }
    weights.data += kRows * weights.row_step, sums.data += kRows * sums.stride;
  }
  if constexpr (kRows > 1) {
    if (rows) combine<kAdd, R, kRows - 1>(weights, basis, terms, sums, rows, width);
  }
}
