// `episode-est`: the span of the top ways - 1 eigenvectors of A = B - rho W, by subspace iteration
// from the class means. No more eigenvalues can be positive, so a positive invariant span is
// theirs.

template <class R>
class Est : public Stage<R> {
 public:
  Est(Capacity most, R rho)
      : rho_(rho),
        scatter_(most.supports, most.supports),
        basis_(most.ways, most.supports),
        products_(most.ways, most.supports),
        next_(most.ways, most.supports),
        next_products_(most.ways, most.supports),
        factor_(most.ways, most.ways),
        coordinates_(most.ways, most.columns()) {}

  bool run(Episode<R>& episode) override {
    constexpr int kMostSteps = 50;
    supports_ = episode.supports, count_ = episode.ways - 1;
    form_scatter(episode);
    multiply<R>(next_.plain(), episode.gram(), next_products_, count_, supports_, supports_);
    take_orthonormal();
    // The length of a step bounds the angle that was left to the true span.
    R error = iterate(episode.gram()), last = kInfinity;
    for (int step = 1; error > 8 * kRounding<R> && error < R(0.8) * last && step < kMostSteps;
         ++step) {
      last = std::exchange(error, iterate(episode.gram()));
    }
    R mix = 0;
    for (int64_t i = 0; i < count_; ++i) mix = std::max(mix, dot(basis_[i], basis_[i], supports_));
    episode.project(basis_.plain(), count_, coordinates_);
    // A turn out of the span moves a coordinate in proportion to the whole row.
    const R gain = error / (std::sqrt(mix) * episode.support_noise());
    adopt_coordinates<R>(episode, coordinates_, mix, 0, gain);
    return error < R(1e-3);
  }

 private:
  // Writes A as a form on the supports' products, and the centred class means into `next_`.
  void form_scatter(const Episode<R>& episode) {
    write_offsets(episode, next_.data, 1, next_.stride);
    multiply<R>(next_.transposed(), next_, scatter_, supports_, count_ + 1, supports_);
    for (int64_t i = 0; i < supports_; ++i) {
      const R weight = rho_ / episode.counts[episode.labels[i]], mean = R{1} / supports_;
      const R* offset = next_[episode.labels[i]];
      for (int64_t at = 0; at < supports_; at += kPack<R>) {
        scatter_.pack(i, at) += weight * (pack_at(offset + at) + mean);
      }
      scatter_[i][i] -= weight;
    }
  }

  // Moves the basis V to (V A V^T)^-1 V A, and returns how far that is.
  R iterate(Matrix<R> gram) {
    multiply<R>(products_.plain(), scatter_, next_, count_, supports_, supports_);
    factorise(next_, products_);
    solve_factored<R>(factor_, next_, count_, supports_);
    multiply<R>(next_.plain(), gram, next_products_, count_, supports_, supports_);
    R change = 0;
    for (int64_t i = 0; i < count_; ++i) {
      add_row(next_[i], supports_, R{-1}, basis_[i]);
      add_row(next_products_[i], supports_, R{-1}, products_[i]);
      change += dot(basis_[i], products_[i], supports_);
    }
    take_orthonormal();
    return std::sqrt(std::abs(change));
  }

  void take_orthonormal() {
    factorise(next_, next_products_);
    copy_matrix<R>(next_, basis_, count_, supports_);
    copy_matrix<R>(next_products_, products_, count_, supports_);
    solve_forward<R>(factor_, basis_, count_, supports_);
    solve_forward<R>(factor_, products_, count_, supports_);
  }

  // Factorises left times right^T, which is symmetric.
  void factorise(Matrix<R> left, Matrix<R> right) {
    for (int64_t i = 0; i < count_; ++i) {
      for (int64_t j = i; j < count_; ++j) factor_[i][j] = dot(left[i], right[j], supports_);
    }
    cholesky<R>(factor_, count_);
  }

  const R rho_;
  OwnedMatrix<R> scatter_;  // [supports, supports]
  // [ways - 1, supports]: directions as mixes of the supports, and their products with them.
  OwnedMatrix<R> basis_, products_, next_, next_products_;
  OwnedMatrix<R> factor_, coordinates_;
  int64_t supports_ = 0, count_ = 0;
};
