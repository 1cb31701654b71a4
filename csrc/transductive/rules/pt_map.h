template <>
class Rule<PTMAP> : public RuleBase<PTMAP> {
 public:
  using RuleBase::RuleBase;

  Preparation preparation() const { return {true, true, head.beta}; }
  Demand demand() const { return {1, double(head.steps)}; }

  void run() {
    View& view = work.view;
    const PackMatrix& plan = work.weights;
    view.shift(view.supports, -1, 0);  // the queries' mean is zero already
    view.normalise();
    work.centroids.start(view.queries);
    rows_.resize(1, vectors_in(view.queries.end));
    columns_.resize(3, vectors_in(work.ways));
    std::fill_n(columns_[2], vectors_in(work.ways), Floats{});
    const Floats* r = rows_[0];
    const float* c = columns_.scalars(0);
    for (int64_t step = 0; step < head.steps; ++step) {
      transport();
      work.for_each(view.queries.end, [&](int64_t k, int64_t v) { plan[k][v] *= r[v] * c[k]; });
      work.centroids.pool(plan, head.rate);
    }
    transport();
    work.for_each(view.queries.end, [&](int64_t k, int64_t v) {
      const Floats logit = log(plan[k][v]) + log(r[v]) + log(splat(c[k]));
      work.logits[k][v] = where(lanes_within(view.queries, v), logit);
    });
  }

 private:
  // Sinkhorn's plan is weights[k][i] r_i c_k.
  FASTPROTO_OUTLINE void transport() {
    const Range queries = work.view.queries;
    const int64_t ways = work.ways, vectors = vectors_in(queries.end), columns = vectors_in(ways);
    const PackMatrix& kernel = work.weights;
    Floats *r = rows_[0], *c = columns_[0], *sums = columns_[1], *bias = columns_[2];
    work.centroids.closeness(head.lam, work.logits);
    work.for_each(queries.end,
                  [&](int64_t k, int64_t v) { work.logits[k][v] += columns_.scalars(2)[k]; });
    work.softmax(work.logits, queries.end, kernel);
    const float quota = float(queries.size()) / ways;
    for (int64_t v = 0; v < columns; ++v) c[v] = splat(1), sums[v] = splat(quota);
    for (int64_t sweep = 0; sweep < head.sweeps; ++sweep) {
      for (int64_t v = 0; v < vectors; ++v) {
        Floats sum = {};
        for (int64_t k = 0; k < ways; ++k) sum += kernel[k][v] * columns_.scalars(0)[k];
        r[v] = where(sum > 0, 1 / sum);
      }
      for (int64_t k = 0; k < ways; ++k) {
        columns_.scalars(1)[k] = sum_over(vectors, [&](int64_t v) { return kernel[k][v] * r[v]; });
      }
      Ints is_moving = {};
      for (int64_t v = 0; v < columns; ++v) {
        is_moving |= abs(sums[v] * c[v] - quota) > 3e-7f * quota;
        c[v] = quota / sums[v];
      }
      if (!any_lane(is_moving)) break;  // further sweeps would only round differently
    }
    for (int64_t v = 0; v < columns; ++v) bias[v] += log(c[v]);
  }

  PackMatrix rows_, columns_;
};
