// The within-class scatter as R^T R. Each support past its way's first gives one row of R, its
// Helmert contrast with the earlier ones. Unlike residuals, these are linearly independent.

template <class R>
class Contrasts {
 public:
  explicit Contrasts(Capacity most)
      : factor(most.supports, most.supports),
        sums_(most.ways, most.columns()),
        transposed_(most.supports, most.supports),
        earlier_(most.supports),
        scales_(most.supports),
        seen_(most.ways) {}

  // If `balanced`, every way counts alike, however many supports it has. With `between`, so many
  // times each way's mean joins the scatter, as further rows of R.
  void define(const Episode<R>& episode, bool balanced, R between = 0) {
    ways_ = episode.ways, later_ = episode.supports - ways_, labels_ = episode.labels + ways_;
    count = between ? episode.supports : later_;
    const R fewest = *std::min_element(episode.counts.begin(), episode.counts.end());
    weight_ = std::max(later_ ? (balanced ? 1 / fewest : 1) : 0, between / fewest);
    std::fill(seen_.begin(), seen_.end(), R{1});
    for (int64_t i = 0; i < later_; ++i) {
      const R seen = earlier_[i] = seen_[labels_[i]]++;
      scales_[i] = 1 / std::sqrt(seen * (seen + 1) * (balanced ? episode.counts[labels_[i]] : 1));
    }
    for (int64_t i = later_; i < count; ++i) scales_[i] = std::sqrt(between) / seen_[i - later_];
  }

  // out [count, columns] = R times `rows` [supports, columns].
  FASTPROTO_OUTLINE void take(Matrix<R> rows, int64_t columns, Matrix<R> out) {
    copy_matrix<R>(rows, sums_, ways_, columns);
    for (int64_t i = 0; i < later_; ++i) {
      R *sum = sums_[labels_[i]], *from = rows[ways_ + i], *to = out[i];
      const R earlier = earlier_[i], scale = scales_[i];
      for (int64_t at = 0; at < columns; at += kPack<R>) {
        pack_at(to + at) = (earlier * pack_at(from + at) - pack_at(sum + at)) * scale;
        pack_at(sum + at) += pack_at(from + at);
      }
    }
    copy_matrix<R>(sums_, out.from(later_, 0), count - later_, columns);
    for (int64_t i = later_; i < count; ++i) scale_row(out[i], columns, scales_[i]);
  }

  // Subtracts `weights` [count, columns] of the contrasts from `mixes` [supports, columns] of the
  // supports. This is the transpose of `take`, without `between`.
  void subtract(Matrix<R> weights, int64_t columns, Matrix<R> mixes) {
    for (int64_t way = 0; way < ways_; ++way) std::fill_n(sums_[way], columns, R{});
    for (int64_t i = later_ - 1; i >= 0; --i) {
      add_row(sums_[labels_[i]], columns, R{1}, mixes[ways_ + i]);
      add_row(weights[i], columns, -earlier_[i] * scales_[i], mixes[ways_ + i]);
      add_row(weights[i], columns, scales_[i], sums_[labels_[i]]);
    }
    for (int64_t way = 0; way < ways_; ++way) add_row(sums_[way], columns, R{1}, mixes[way]);
  }

  // Writes R R^T in `factor`, given the contrasts [count, supports] of the Gram matrix. Returns
  // false if the scatter is lost in rounding.
  bool multiply_out(const Episode<R>& episode, Matrix<R> of_gram) {
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t j = 0; j < episode.supports; ++j) transposed_[j][i] = of_gram[i][j];
    }
    take(transposed_, count, factor);
    trace = 0;
    for (int64_t i = 0; i < count; ++i) trace += factor[i][i];
    const R negligible = R(1e-9) * episode.sum_over_supports(episode.lengths);
    return !count || trace > negligible + 16 * episode.sum_over_supports(episode.noise);
  }

  // Adds `shrinkage` times the scatter's mean eigenvalue to the diagonal, and factorises.
  void factorise(R shrinkage, int64_t dim) {
    const R ridge = shrinkage * trace / dim;
    for (int64_t i = 0; i < count; ++i) factor[i][i] += ridge;
    cholesky<R>(factor, count);
    gain = weight_ * inverse_norm<R>(factor, count, ridge);
  }

  int64_t count = 0;  // rows of R
  OwnedMatrix<R> factor;
  R trace = 0;
  R gain = 0;  // how much solving by `factor` can multiply a support's noise, per squared length

 private:
  OwnedMatrix<R> sums_, transposed_;
  std::vector<R> earlier_, scales_;  // [count]
  std::vector<R> seen_;              // [ways]
  const int64_t* labels_ = nullptr;  // of the supports past each way's first
  int64_t ways_ = 0, later_ = 0;
  R weight_ = 0;  // the most squared length of a row of R, as a mix of the supports
};
