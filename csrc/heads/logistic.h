// `logistic`. Each shot starts from the one before. Its errors cover what is left to converge.

template <class R>
class Logistic : public Stage<R> {
 public:
  // For two classes scikit-learn fits one vector, which is a softmax at twice the penalty.
  Logistic(Capacity most, R c)
      : penalty_((most.ways == 2 ? 2 : 1) / c),
        solver_(most),
        gram_(most.supports, most.supports),
        to_mean_(1, most.supports),
        weights_(most.ways, most.supports),
        intercepts_(most.ways) {}

  bool run(Episode<R>& episode) override {
    const int64_t supports = episode.supports, ways = episode.ways;
    const R spread = centre(episode), noise = episode.support_noise();
    if (!episode.earlier_supports) solved_ = 0;
    // The solver's exponentials stop falling at e^-60, and the optimum's must be well above that.
    if (!(spread < R(1e18) * penalty_)) return false;
    solver_.define(gram_, episode.labels, supports, penalty_);
    const Matrix<R> mixes = solver_.mixes();
    for (int64_t way = 0; way < ways && solved_; ++way) {
      for (int64_t i = 0; i < supports; ++i) {
        mixes[way][i] = (i < solved_ ? weights_[way][i] : 0) + intercepts_[way] / bias_scale_;
      }
    }
    const R distance = solver_.minimise(kTolerance, noise);

    R size = kUnderflow<R>;
    for (int64_t way = 0; way < ways; ++way) {
      const R mean = std::accumulate(mixes[way], mixes[way] + supports, R{}) / supports;
      for (int64_t i = 0; i < supports; ++i) weights_[way][i] = mixes[way][i] - mean;
      intercepts_[way] = mean * bias_scale_;
      size = std::max(size, dot(weights_[way], weights_[way], supports));
    }
    solved_ = supports;
    score_linear<R>(episode, weights_.plain(), intercepts_.data(), std::sqrt(size),
                    std::sqrt(solver_.mean_error() / penalty_) / 2);
    const R rest = spread + bias_scale_ / supports;
    for (int64_t at = 0; at < episode.offset; at += kPack<R>) {
      pack_at(episode.errors + at) +=
          distance * square_root(abs(pack_at(episode.lengths + at)) + rest) + kRounding<R>;
    }
    return std::isfinite(distance);
  }

 private:
  static constexpr R kTolerance = std::is_same_v<R, float> ? 4e-6 : 1e-11;

  // Writes the solver's Gram matrix, and returns the supports' mean squared length about their
  // mean. The constant feature is so large that the bias curves about as much as the weights do.
  R centre(const Episode<R>& episode) {
    const int64_t supports = episode.supports;
    centre_products<R>(episode.gram(), supports, 0, 1, to_mean_[0], gram_);
    R spread = 0;
    for (int64_t i = 0; i < supports; ++i) spread += std::abs(gram_[i][i]) / supports;
    bias_scale_ = 2 * spread + episode.ways * penalty_;
    for (int64_t i = 0; i < supports; ++i) {
      for (int64_t at = 0; at < supports; at += kPack<R>) {
        gram_.pack(i, at) = zero_from<R>(supports, at, gram_.pack(i, at) + bias_scale_ / supports);
      }
    }
    return spread;
  }

  const R penalty_;
  SoftmaxRegression<R> solver_;
  OwnedMatrix<R> gram_, to_mean_;
  OwnedMatrix<R> weights_;     // mixes [ways, solved] that sum to zero
  std::vector<R> intercepts_;  // the logits at the supports' mean
  int64_t solved_ = 0;
  R bias_scale_ = 0;  // a bias over the mean of its mix
};
