// OSLO, as fastproto/heads/transductive/oslo.py defines it.

FASTPROTO_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_nonpositive(-abs(x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

template <>
class Rule<OSLO> : public RuleBase<OSLO> {
 public:
  using RuleBase::RuleBase;

  Preparation preparation() const { return {Scale::shared, Origin::queries}; }
  Demand demand() const { return {1, double(head.steps)}; }

  void run() {
    const int64_t ways = work.ways, queries = work.episode.queries();
    const PackMatrix &cosines = work.logits, &weights = work.weights;
    work.centre_and_normalise();
    work.centroids.start(work.view.queries);
    work.centroids.project(cosines);
    u_.resize(ways, vectors_in(queries));
    log_odds_.resize(queries);
    work.for_each(queries, [&](int64_t k, int64_t v) { u_[k][v] = splat(1.0f / ways); });
    for (int64_t step = 0; step < head.steps; ++step) {
      for (int64_t v = 0; v < vectors_in(queries); ++v) {
        Floats agreement = {};
        for (int64_t k = 0; k < ways; ++k) agreement += u_[k][v] * cosines[k][v];
        const Floats xi = sigmoid(log_odds_[v] = agreement / head.lam_xi);
        for (int64_t k = 0; k < ways; ++k) u_[k][v] = xi / head.lam_z * cosines[k][v];
      }
      work.softmax(u_, queries, u_);
      for (int64_t v = 0; v < vectors_in(queries); ++v) {
        const Floats xi = sigmoid(log_odds_[v]);
        for (int64_t k = 0; k < ways; ++k) weights[k][v] = xi * u_[k][v];
      }
      work.centroids.pool(weights);
      work.centroids.project(cosines);
    }
  }

  Floats novelty(int64_t v) const { return sigmoid(-log_odds_[v]); }

 private:
  PackMatrix u_;      // [ways, queries]
  PackRow log_odds_;  // of being an inlier
};
