// `kernel`: ridge regression with a Gaussian kernel. Shots share its factor as in ridge.h.

template <class R>
class KernelRidge : public Stage<R> {
 public:
  KernelRidge(Capacity most, R gamma, R alpha)
      : gamma_(gamma),
        alpha_(alpha),
        factor_(most.supports, most.supports),
        forward_(most.supports, most.ways),
        weights_(most.supports, most.ways),
        kernel_(most.supports, most.queries),
        tops_(1, most.queries),
        peaks_(1, most.queries) {}

  bool run(Episode<R>& episode) override {
    const int64_t supports = episode.supports, ways = episode.ways;
    const int64_t first = episode.first_new_support();
    if (!first) factorise(episode);
    copy_matrix<R>(forward_, weights_, supports, ways);
    solve_backward<R>(factor_, weights_, supports, ways);
    for (int64_t at = 0; at < episode.offset; at += kPack<R>) {
      peaks_.pack(0, at) = compare(episode, first, at);
    }
    multiply<R>(weights_.transposed(), kernel_, episode.logits, ways, supports, episode.queries);

    const R size = longest_column<R>(weights_, supports, ways), noise = episode.support_noise();
    const R inverse = inverse_norm<R>(factor_, supports, alpha_);
    for (int64_t at = 0; at < episode.offset; at += kPack<R>) {
      const Pack<R> peak = peaks_.pack(0, at);
      for (int64_t way = 0; way < ways; ++way) episode.logits.pack(way, at) *= peak;
      // Noise reaches a logit through the query's own kernel values, and through the weights.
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
  FASTPROTO_OUTLINE void factorise(const Episode<R>& episode) {
    const int64_t supports = episode.valid_supports(), ways = episode.ways, offset = episode.offset;
    const R *lengths = episode.lengths + offset, gamma = gamma_;
    const Matrix<R> gram = episode.gram(), factor = factor_;
    for (int64_t i = 0; i < supports; ++i) {
      for (int64_t at = i - i % kPack<R>; at < supports; at += kPack<R>) {
        const Pack<R> closeness = gram.pack(i, at) - (pack_at(lengths + at) + lengths[i]) / 2;
        factor.pack(i, at) = exp_nonpositive(min(Pack<R>{}, gamma * closeness));
      }
      factor[i][i] = 1 + alpha_;
      for (int64_t at = 0; at < ways; at += kPack<R>) forward_.pack(i, at) = filled(R{-1} / ways);
      forward_[i][episode.labels[i]] += 1;
    }
    cholesky(factor, supports);
    solve_forward<R>(factor, forward_, supports, ways);
  }

  // Writes a pack of queries' kernel values over their largest, for the supports from `first` on.
  // Returns that largest, which counts as at least e^-60.
  FASTPROTO_OUTLINE Pack<R> compare(const Episode<R>& episode, int64_t first, int64_t at) {
    const int64_t supports = episode.supports;
    const R *lengths = episode.lengths + episode.offset, gamma = gamma_;
    const Matrix<R> products = episode.products, kernel = kernel_;
    const Pack<R> earlier = first ? tops_.pack(0, at) : filled(-R{kInfinity});
    Pack<R> top = earlier;  // of the exponents, which lack a term in the query's own length
    for (int64_t i = first; i < supports; ++i) {
      top = max(top, kernel.pack(i, at) = gamma * (products.pack(i, at) - lengths[i] / 2));
    }
    const Pack<R> shrink = exp_nonpositive(earlier - top), least = filled(R(1e-26));
    for (int64_t i = 0; i < first; ++i) {
      kernel.pack(i, at) = max(least, kernel.pack(i, at) * shrink);
    }
    for (int64_t i = first; i < supports; ++i) {
      kernel.pack(i, at) = exp_nonpositive(kernel.pack(i, at) - top);
    }
    tops_.pack(0, at) = top;
    top -= gamma / 2 * pack_at(episode.lengths + at);
    return exp_nonpositive(max(filled(R{-60}), min(Pack<R>{}, top)));
  }

  const R alpha_;
  OwnedMatrix<R> factor_;
  OwnedMatrix<R> forward_, weights_;  // [supports, ways]: the targets solved forward, and then back
  OwnedMatrix<R> kernel_;             // [supports, queries]
  OwnedMatrix<R> tops_, peaks_;       // [queries]
};
