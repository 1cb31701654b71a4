// TIM-ADM, as fastproto/heads/transductive/tim.py defines it.

template <>
class Rule<TIM> : public RuleBase<TIM> {
 public:
  using RuleBase::RuleBase;

  Preparation preparation() const { return {Scale::unit, Origin::queries}; }
  Demand demand() const { return {1.0 + head.steps, 0}; }

  void run() {
    const View& view = work.view;
    Centroids& centroids = work.centroids;
    const int64_t vectors = vectors_in(view.all.end);
    const float of_support = head.cross_entropy / (1 + head.conditional);
    const float of_query = float(view.supports.size()) / view.queries.size();
    sharp_.resize(work.ways, vectors);
    work.for_each(view.all.end, [&](int64_t k, int64_t v) { sharp_[k][v] = Floats{}; });
    by_class_.assign(work.ways, 1);
    for (PackRow* row : {&r_, &by_row_, &normalisers_}) row->resize(view.all.end);
    for (int64_t v = 0; v < vectors; ++v) {
      r_[v] = lanes_within(view.queries, v) ? splat(of_query) : splat(of_support);
    }
    centroids.start(view.all);
    centroids.closeness(head.tau / 2, work.logits);
    for (int64_t step = 0; step < head.steps; ++step) {
      work.softmax(work.logits, view.all.end, work.weights);
      find_targets();
      // w <- (sum r t z + sum r p (w - z)) / sum r t, where a support's t is its label
      centroids.move(work.weights, [&](int64_t k) {
        const Floats *sharp = sharp_[k], *mean = centroids.means()[k];
        Floats *p = work.weights[k], target_mass = {}, predicted_mass = {};
        const float by_class = by_class_.scalars()[k], labelled = of_support * centroids.shots(k);
        for (int64_t v = 0; v < vectors; ++v) {
          const Floats target = sharp[v] * by_class * by_row_[v] + labelled * mean[v];
          const Floats predicted = r_[v] * p[v];
          target_mass += target, predicted_mass += predicted, p[v] = target - predicted;
        }
        const float rate = 1 / sum_lanes(target_mass);
        return Centroids::Step{rate * sum_lanes(predicted_mass), 0, rate};
      });
      centroids.closeness(head.tau / 2, work.logits);
    }
    // A step may multiply a centroid by more than 1. Where the rows are linearly dependent, the
    // part of its mix that sums to nothing then grows unchecked.
    work.has_lost_digits = centroids.longest_mix() > 100;
  }

 private:
  // Leaves r t = sharp[k][i] by_class[k] by_row[i] for the queries, and 0 for the supports.
  FASTPROTO_OUTLINE void find_targets() {
    const Range queries = work.view.queries;
    const int64_t ways = work.ways, vectors = vectors_in(queries.end);
    const float sharpness = 1 + head.conditional, power = head.marginal / (1 + head.marginal);
    float* by_class = by_class_.scalars();
    for (int64_t v = 0; v < vectors; ++v) {
      normalisers_[v] =
          lanes_within(queries, v) ? work.softmax.log_normaliser(v) : splat(kInfinity);
    }
    for (int64_t k = 0; k < ways; ++k) {
      Floats *logit = work.logits[k], *sharp = sharp_[k];
      by_class[k] = sum_over(vectors, [&](int64_t v) {
        return sharp[v] = exp_nonpositive(sharpness * (logit[v] - normalisers_[v]));
      });
    }
    for (int64_t v = 0; v < vectors_in(ways); ++v) {
      const Floats mean = by_class_[v] / float(queries.size());
      by_class_[v] = 1 / exp_nonpositive(power * log(mean));
    }
    for (int64_t v = 0; v < vectors_in(work.view.all.end); ++v) {
      Floats mass = {};
      for (int64_t k = 0; k < ways; ++k) mass += sharp_[k][v] * by_class[k];
      by_row_[v] = where(lanes_within(queries, v), r_[v] / mass);
    }
  }

  PackMatrix sharp_;  // p^(1 + conditional) [ways, rows]
  PackRow by_class_, by_row_;
  PackRow r_, normalisers_;  // each row's weight, and its logit less its log p
};
