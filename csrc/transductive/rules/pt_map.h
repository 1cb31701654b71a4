// PT-MAP, as fastproto/heads/transductive/pt_map.py defines it.

template <>
class Rule<PTMAP> : public RuleBase<PTMAP> {
 public:
  using RuleBase::RuleBase;

  Preparation preparation() const { return {Scale::unit, Origin::queries, head.beta}; }
  Demand demand() const { return {1, double(head.steps)}; }

  void run() {
    View& view = work.view;
    const PackMatrix& plan = work.weights;
    view.shift(view.supports, -1, 0);  // the queries' mean is zero already
    view.normalise();
    work.centroids.start(view.queries);
    r_.resize(view.queries.end);
    bias_.assign(work.ways, 0);
    for (int64_t step = 0; step < head.steps; ++step) {
      transport();
      work.for_each(view.queries.end,
                    [&](int64_t k, int64_t v) { plan[k][v] *= r_[v] * c_.scalars()[k]; });
      work.centroids.pool(plan, head.rate);
    }
    transport();
    work.for_each(view.queries.end, [&](int64_t k, int64_t v) {
      const Floats logit = log(plan[k][v]) + log(r_[v]) + log(splat(c_.scalars()[k]));
      work.logits[k][v] = where(lanes_within(view.queries, v), logit);
    });
  }

 private:
  // Leaves Sinkhorn's plan as weights[k][i] r[i] c[k].
  FASTPROTO_OUTLINE void transport() {
    const int64_t queries = work.view.queries.end, ways = work.ways, vectors = vectors_in(queries);
    const float quota = float(queries) / ways;
    const PackMatrix& kernel = work.weights;
    work.centroids.closeness(head.lam, work.logits);
    work.for_each(queries, [&](int64_t k, int64_t v) { work.logits[k][v] += bias_.scalars()[k]; });
    work.softmax(work.logits, queries, kernel);
    c_.assign(ways, 1);
    sums_.assign(ways, quota);
    for (int64_t sweep = 0; sweep < head.sweeps; ++sweep) {
      for (int64_t v = 0; v < vectors; ++v) {
        Floats sum = {};
        for (int64_t k = 0; k < ways; ++k) sum += kernel[k][v] * c_.scalars()[k];
        r_[v] = where(sum > 0, 1 / sum);
      }
      for (int64_t k = 0; k < ways; ++k) {
        sums_.scalars()[k] = sum_over(vectors, [&](int64_t v) { return kernel[k][v] * r_[v]; });
      }
      Ints is_moving = {};
      for (int64_t v = 0; v < vectors_in(ways); ++v) {
        is_moving |= abs(sums_[v] * c_[v] - quota) > 3e-7f * quota;
        c_[v] = quota / sums_[v];
      }
      if (!any_lane(is_moving)) break;  // further sweeps would only round differently
    }
    for (int64_t v = 0; v < vectors_in(ways); ++v) bias_[v] += log(c_[v]);
  }

  PackRow r_;                // [queries]
  PackRow c_, sums_, bias_;  // [ways]; the last is the log of the earlier steps' c
};
