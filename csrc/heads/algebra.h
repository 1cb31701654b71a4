// Products, Cholesky factors and triangular solves of small matrices, a tile of registers at a
// time.

constexpr int kTileRows = 4, kTilePacks = kRegisters == 32 ? 4 : 3;

// What becomes of a tile of `out`. `solve` subtracts, and then goes on through the triangle of
// `left` that follows its `terms` columns, whose diagonal holds reciprocals.
enum class Update { assign, subtract, solve };

template <Update kUpdate, int kRows, int kPacks, class R>
FASTPROTO_INLINE void update_tile(Strided<R> left, Matrix<R> right, int64_t terms, Matrix<R> out) {
  Pack<R> tile[kRows][kPacks] = {};
  for (int64_t term = 0; term < terms; ++term) {
    Pack<R> packs[kPacks];
    FASTPROTO_UNROLL
    for (int j = 0; j < kPacks; ++j) packs[j] = right.pack(term, j * kPack<R>);
    FASTPROTO_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const R weight = left(i, term);
      FASTPROTO_UNROLL
      for (int j = 0; j < kPacks; ++j) tile[i][j] += weight * packs[j];
    }
  }
  FASTPROTO_UNROLL
  for (int i = 0; i < kRows; ++i) {
    FASTPROTO_UNROLL
    for (int j = 0; j < kPacks; ++j) {
      if (kUpdate != Update::assign) tile[i][j] = out.pack(i, j * kPack<R>) - tile[i][j];
      if constexpr (kUpdate == Update::solve) {
        FASTPROTO_UNROLL
        for (int above = 0; above < i; ++above)
          tile[i][j] -= left(i, terms + above) * tile[above][j];
        tile[i][j] *= left(i, terms + i);
      }
      out.pack(i, j * kPack<R>) = tile[i][j];
    }
  }
}

// Rows `row`..`rows` of a strip of kPacks packs.
template <Update kUpdate, int kPacks, int kRows = kTileRows, class R>
FASTPROTO_INLINE void update_strip(Strided<R> left, Matrix<R> right, int64_t terms, Matrix<R> out,
                                   int64_t row, int64_t rows) {
  // A tile of one row has too few accumulators to hide their latency, so none is left over.
  for (; rows - row >= kRows && (kRows < kTileRows || rows - row != kRows + 1); row += kRows) {
    update_tile<kUpdate, kRows, kPacks>(left.from(row, 0), right,
                                        kUpdate == Update::solve ? row : terms, out.from(row, 0));
  }
  if constexpr (kRows > 1)
    update_strip<kUpdate, kPacks, kRows - 1>(left, right, terms, out, row, rows);
}

// A strip of `right` stays in the first-level cache while it serves every row.
template <Update kUpdate, int kPacks = kTilePacks, class R>
FASTPROTO_OUTLINE void update(Strided<R> left, Matrix<R> right, int64_t terms, Matrix<R> out,
                              int64_t rows, int64_t columns) {
  int64_t packs = ceil_div(columns, kPack<R>);
  for (; packs >= kPacks && (kPacks < kTilePacks || packs != kPacks + 1); packs -= kPacks) {
    update_strip<kUpdate, kPacks>(left, right, terms, out, 0, rows);
    right.data += kPacks * kPack<R>, out.data += kPacks * kPack<R>;
  }
  if constexpr (kPacks > 1) {
    if (packs) update<kUpdate, kPacks - 1>(left, right, terms, out, rows, packs * kPack<R>);
  }
}

// out [rows, columns] = left [rows, terms] times right [terms, columns].
template <class R>
inline void multiply(Strided<R> left, Matrix<R> right, Matrix<R> out, int64_t rows, int64_t terms,
                     int64_t columns) {
  update<Update::assign>(left, right, terms, out, rows, columns);
}

// out -= left times right.
template <class R>
inline void subtract_product(Strided<R> left, Matrix<R> right, Matrix<R> out, int64_t rows,
                             int64_t terms, int64_t columns) {
  update<Update::subtract>(left, right, terms, out, rows, columns);
}

// Overwrites the upper triangle of a symmetric matrix with the U for which it is U^T U, but with
// reciprocals on the diagonal. These are not finite unless it was positive definite. The factor of
// a leading block is the leading block of the factor.
template <class R>
FASTPROTO_OUTLINE void cholesky(Matrix<R> matrix, int64_t size) {
  for (int64_t top = 0; top < size; top += kTileRows) {
    const int64_t bottom = std::min(top + kTileRows, size), first = top - top % kPack<R>;
    subtract_product(matrix.transposed().from(top, 0), matrix.from(0, first),
                     matrix.from(top, first), bottom - top, top, size - first);
    for (int64_t row = top; row < bottom; ++row) {
      const R reciprocal = 1 / std::sqrt(matrix[row][row]);
      for (int64_t at = first; at < size; at += kPack<R>) matrix.pack(row, at) *= reciprocal;
      for (int64_t below = row + 1; below < bottom; ++below) {
        const R weight = matrix[row][below];
        for (int64_t at = first; at < size; at += kPack<R>) {
          matrix.pack(below, at) -= weight * matrix.pack(row, at);
        }
      }
      matrix[row][row] = reciprocal;
    }
  }
}

// values [size, columns] become U^-T values, for a factor from `cholesky`.
template <class R>
inline void solve_forward(Matrix<R> factor, Matrix<R> values, int64_t size, int64_t columns) {
  update<Update::solve>(factor.transposed(), values, 0, values, size, columns);
}

// values become U^-1 values: the same substitution, from the last row up.
template <class R>
inline void solve_backward(Matrix<R> factor, Matrix<R> values, int64_t size, int64_t columns) {
  const Strided<R> reversed{&factor[size - 1][size - 1], -factor.stride, -1};
  const Matrix<R> upward{values[size - 1], -values.stride};
  update<Update::solve>(reversed, upward, 0, upward, size, columns);
}

// values become (U^T U)^-1 values.
template <class R>
inline void solve_factored(Matrix<R> factor, Matrix<R> values, int64_t size, int64_t columns) {
  if (!size) return;
  solve_forward(factor, values, size, columns);
  solve_backward(factor, values, size, columns);
}

// An estimate of the norm of (a matrix + `ridge`)^-1, from its Cholesky factor; NaN if that failed.
template <class R>
inline R inverse_norm(Matrix<R> factor, int64_t size, R ridge) {
  R trace = 0;
  for (int64_t i = 0; i < size; ++i) trace += factor[i][i] * factor[i][i];
  return std::min(trace, 1 / ridge);
}
