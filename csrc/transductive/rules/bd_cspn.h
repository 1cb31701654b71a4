// BD-CSPN, as fastproto/heads/transductive/bd_cspn.py defines it.

// Shifts the queries onto the supports' mean, and remakes each centroid from the rows that it wins.
inline void rectify(Workspace& work, float tau) {
  View& view = work.view;
  const PackMatrix &logits = work.logits, &weights = work.weights;
  const int64_t ways = work.ways, vectors = vectors_in(view.all.end);
  view.shift(view.queries, 1, -1);
  work.centroids.start(view.all);
  work.centroids.project(logits);
  for (int64_t v = 0; v < vectors; ++v) {
    const Floats scale = tau * view.inverse_lengths(v);
    for (int64_t k = 0; k < ways; ++k) logits[k][v] *= scale;
  }
  work.softmax(logits, view.all.end, weights);
  for (int64_t v = 0; v < vectors; ++v) {
    const Ints best = best_class(logits, ways, v);
    for (int32_t k = 0; k < ways; ++k) weights[k][v] = where(best == k, weights[k][v]);
  }
  work.centroids.move(weights, [&](int64_t k) {
    const float won =
        sum_over(vectors, [&](int64_t v) { return where(weights[k][v] > 0, splat(1)); });
    return won > 0 ? Centroids::Step{0, 0, 1 / won} : Centroids::Step{1, 0, 0};
  });
}

template <>
class Rule<BDCSPN> : public RuleBase<BDCSPN> {
 public:
  using RuleBase::RuleBase;

  Preparation preparation() const { return {Scale::unit, Origin::kept}; }
  Demand demand() const { return {2, 0}; }

  void run() {
    rectify(work, head.tau);
    work.centroids.closeness(1, work.logits);
    // Takes the shift t back out of each query: -|x - w|^2 = -|z - w|^2 + |z|^2 - |x|^2 - 2 w.t
    const Floats *shifted = work.view.lengths(), *unshifted = work.products.lengths();
    for (int64_t k = 0; k < work.ways; ++k) {
      const float along = work.centroids.product_with(k, work.view.along_shift());
      for (int64_t v = 0; v < vectors_in(work.view.queries.end); ++v) {
        work.logits[k][v] += shifted[v] - unshifted[v] - 2 * along;
      }
    }
  }
};
