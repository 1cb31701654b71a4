template <>
class Rule<TIM> : public RuleBase<TIM> {
 public:
  using RuleBase::RuleBase;

  Preparation preparation() const { return {true, true}; }
  Demand demand() const { return {1.0 + head.steps, 0}; }

  void run() {
    const View& view = work.view;
    Centroids& centroids = work.centroids;
    const int64_t vectors = vectors_in(view.all.end);
    const float of_support = head.cross_entropy / (1 + head.conditional);
    const float of_query = float(view.supports.size()) / view.queries.size();
    targets_.resize(work.ways, vectors);
    rows_.resize(3, vectors);
    columns_.resize(1, vectors_in(work.ways));
    std::fill_n(columns_[0], vectors_in(work.ways), splat(1));
    Floats* r = rows_[0];
    for (int64_t v = 0; v < vectors; ++v) {
      r[v] = lanes_within(view.queries, v) ? splat(of_query) : splat(of_support);
    }
    work.for_each(view.all.end, [&](int64_t k, int64_t v) { targets_[k][v] = Floats{}; });
    centroids.start(view.all);
    centroids.closeness(head.tau / 2, work.logits);
    for (int64_t step = 0; step < head.steps; ++step) {
      work.softmax(work.logits, view.all.end, work.weights);
      set_targets();
      // The supports' targets are their labels, so that part of the step goes to their mean.
      centroids.move(work.weights, [&](int64_t k) {
        Floats *p = work.weights[k], *t = targets_[k], target_mass = {}, predicted_mass = {};
        const Floats* share = rows_[2];
        const float factor = columns_.scalars(0)[k], labelled = of_support * centroids.shots(k);
        for (int64_t v = 0; v < vectors; ++v) {
          const Floats target = t[v] * factor * share[v], predicted = r[v] * p[v];
          target_mass += target, predicted_mass += predicted, p[v] = target - predicted;
        }
        const float rate = 1 / (labelled + sum_lanes(target_mass));
        return Centroids::Step{rate * sum_lanes(predicted_mass), rate * labelled, rate};
      });
      centroids.closeness(head.tau / 2, work.logits);
    }
  }

 private:
  FASTPROTO_OUTLINE void set_targets() {
    const Range queries = work.view.queries;
    const int64_t ways = work.ways, vectors = vectors_in(queries.end);
    const float sharpness = 1 + head.conditional, power = head.marginal / (1 + head.marginal);
    Floats *r = rows_[0], *normaliser = rows_[1], *share = rows_[2];
    float* columns = columns_.scalars(0);
    for (int64_t v = 0; v < vectors; ++v) {
      const Floats of_row = work.softmax.top(v) + work.softmax.log_mass(v);
      normaliser[v] = lanes_within(queries, v) ? of_row : splat(kInfinity);
    }
    for (int64_t k = 0; k < ways; ++k) {
      Floats *logit = work.logits[k], *t = targets_[k];
      columns[k] = sum_over(vectors, [&](int64_t v) {
        return t[v] = exp_nonpositive(sharpness * (logit[v] - normaliser[v]));
      });
    }
    for (int64_t v = 0; v < vectors_in(ways); ++v) {
      const Floats mean = columns_[0][v] / float(queries.size());
      columns_[0][v] = 1 / exp_nonpositive(power * log(mean));
    }
    for (int64_t v = 0; v < vectors_in(work.view.all.end); ++v) {
      Floats mass = {};
      for (int64_t k = 0; k < ways; ++k) mass += targets_[k][v] * columns[k];
      share[v] = where(lanes_within(queries, v), r[v] / mass);
    }
  }

  PackMatrix targets_, rows_, columns_;
};
