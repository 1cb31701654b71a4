// Eigenvectors of a small positive semidefinite matrix, by one-sided Jacobi rotations.

// Makes two rows orthogonal, and returns whether they were not yet.
template <class R>
FASTPROTO_INLINE bool rotate_apart(R* first, R* second, int64_t size) {
  constexpr R kTolerance = 4 * std::numeric_limits<R>::epsilon();
  const R a = dot(first, first, size), b = dot(second, second, size), c = dot(first, second, size);
  // The floor spares a row that is only rounding error.
  if (!(c * c > kTolerance * kTolerance * (a * b + kTolerance * kTolerance))) return false;
  const R half = (b - a) / 2;
  const R tangent = c / (half + std::copysign(std::sqrt(half * half + c * c), half));
  const R cosine = 1 / std::sqrt(1 + tangent * tangent), sine = tangent * cosine;
  for (int64_t at = 0; at < size; at += kPack<R>) {
    const Pack<R> x = pack_at(first + at), y = pack_at(second + at);
    pack_at(first + at) = cosine * x - sine * y, pack_at(second + at) = sine * x + cosine * y;
  }
  return true;
}

// Overwrites each row with a unit eigenvector, and writes the eigenvalues, in no order. The vector
// of a zero eigenvalue is meaningless. Returns false if the rotations did not settle.
template <class R>
FASTPROTO_OUTLINE bool eigenvectors(Matrix<R> matrix, int64_t size, R* values) {
  constexpr int kMostSweeps = 30;
  R trace = 0;
  for (int64_t i = 0; i < size; ++i) trace += matrix[i][i];
  for (int64_t i = 0; i < size; ++i) scale_row(matrix[i], size, 1 / trace);
  bool moved = true;
  for (int sweep = 0; moved && sweep < kMostSweeps; ++sweep) {
    moved = false;
    // In this order most neighbouring rotations share no row, so the processor overlaps them.
    for (int64_t gap = 1; gap < size; ++gap) {
      for (int64_t i = gap; i < size; ++i) moved |= rotate_apart(matrix[i - gap], matrix[i], size);
    }
  }
  for (int64_t i = 0; i < size; ++i) {
    const R length = std::sqrt(dot(matrix[i], matrix[i], size));
    scale_row(matrix[i], size, 1 / length);
    values[i] = length * trace;
  }
  return !moved;
}
