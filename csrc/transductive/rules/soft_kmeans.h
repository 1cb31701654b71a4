// Soft k-means, as fastproto/heads/transductive/soft_kmeans.py defines it.

template <>
class Rule<SoftKMeans> : public RuleBase<SoftKMeans> {
 public:
  using RuleBase::RuleBase;

  Preparation preparation() const { return {Scale::shared, Origin::queries}; }
  Demand demand() const { return {1, double(head.steps)}; }

  void run() {
    const int64_t queries = work.episode.queries();
    work.centre_and_normalise();
    work.centroids.start(work.view.queries);
    work.centroids.closeness(head.tau, work.logits);
    last_.resize(work.ways, vectors_in(queries));
    work.for_each(queries, [&](int64_t k, int64_t v) { last_[k][v] = Floats{}; });
    for (int64_t step = 0; step < head.steps; ++step) {
      work.softmax(work.logits, queries, work.weights);
      if (has_settled()) break;
      work.centroids.pool(work.weights);
      work.centroids.closeness(head.tau, work.logits);
    }
  }

 private:
  // Whether the responsibilities are the last step's, to within float32's rounding of the logits.
  bool has_settled() {
    Ints has_moved = {};
    work.for_each(work.episode.queries(), [&](int64_t k, int64_t v) {
      has_moved |= abs(work.weights[k][v] - last_[k][v]) > 2e-6f;
      last_[k][v] = work.weights[k][v];
    });
    return !any_lane(has_moved);
  }

  PackMatrix last_;  // [ways, queries]
};
