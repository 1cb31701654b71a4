// `kernel`: ridge regression with a Gaussian kernel.

template <class R>
class KernelRidge : public Stage<R> {
 public:
  KernelRidge(Capacity most, R gamma, R alpha)
      : gamma_(gamma),
        alpha_(alpha),
        factor_(most.supports, most.supports),
        weights_(most.supports, most.ways),
        kernel_(most.supports, most.queries),
        peaks_(1, most.queries) {}

  bool run(Episode<R>& episode) override {
    const int64_t supports = episode.supports, ways = episode.ways;
    fit(episode);
    for (int64_t at = 0; at < episode.offset; at += kPack<R>) compare_queries(episode, at);
    multiply<R>(weights_.transposed(), kernel_, episode.logits, ways, supports, episode.queries);

    const R size = longest_column<R>(weights_, supports, ways), noise = episode.support_noise();
    const R inverse = inverse_norm<R>(factor_, supports, alpha_);
    for (int64_t at = 0; at < episode.offset; at += kPack<R>) {
      const Pack<R> peak = peaks_.pack(0, at);
      for (int64_t way = 0; way < ways; ++way) episode.logits.pack(way, at) *= peak;
      const Pack<R> length = peak * square_root(column_squares<R>(kernel_, supports, at));
      const Pack<R> direct = gamma_ * (pack_at(episode.noise + at) + noise) + kRounding<R>;
      const Pack<R> through_fit = min(length * inverse, filled(std::sqrt(inverse) / 2));
      pack_at(episode.errors + at) = size * (length * direct / std::sqrt(R(supports) / 2) +
                                             through_fit * (gamma_ * noise / 2 + kRounding<R>));
    }
    return true;
  }

 protected:
  R gamma_;

 private:
  // The kernel's exponents, less a term in each column's own length.
  FASTPROTO_INLINE Pack<R> exponents(const Episode<R>& episode, int64_t i, int64_t at) const {
    return gamma_ * (episode.products.pack(i, at) - episode.lengths[episode.offset + i] / 2);
  }

  FASTPROTO_OUTLINE void fit(const Episode<R>& episode) {
    const int64_t supports = episode.supports, ways = episode.ways, offset = episode.offset;
    for (int64_t i = 0; i < supports; ++i) {
      for (int64_t at = i - i % kPack<R>; at < supports; at += kPack<R>) {
        const Pack<R> own = gamma_ / 2 * pack_at(episode.lengths + offset + at);
        factor_.pack(i, at) =
            exp_nonpositive(min(Pack<R>{}, exponents(episode, i, offset + at) - own));
      }
      factor_[i][i] = 1 + alpha_;
      for (int64_t at = 0; at < ways; at += kPack<R>) weights_.pack(i, at) = filled(R{-1} / ways);
      weights_[i][episode.labels[i]] += 1;
    }
    cholesky<R>(factor_, supports);
    solve_factored<R>(factor_, weights_, supports, ways);
  }

  // Writes a pack of queries' kernel values over their largest, which counts as at least e^-60.
  FASTPROTO_OUTLINE void compare_queries(const Episode<R>& episode, int64_t at) {
    const int64_t supports = episode.supports;
    const Matrix<R> kernel = kernel_;
    Pack<R> top = filled(-R{kInfinity});
    for (int64_t i = 0; i < supports; ++i) {
      top = max(top, kernel.pack(i, at) = exponents(episode, i, at));
    }
    for (int64_t i = 0; i < supports; ++i) {
      kernel.pack(i, at) = exp_nonpositive(kernel.pack(i, at) - top);
    }
    top -= gamma_ / 2 * pack_at(episode.lengths + at);
    peaks_.pack(0, at) = exp_nonpositive(max(filled(R{-60}), min(Pack<R>{}, top)));
  }

  const R alpha_;
  OwnedMatrix<R> factor_, weights_;
  OwnedMatrix<R> kernel_, peaks_;  // [supports, queries] and [queries]
};
