// Alpha-TIM, as fastproto/heads/transductive/alpha_tim.py defines it.

// Adam scales each channel by itself, so these centroids leave the span of the rows, and are held
// as points.
template <>
class Rule<AlphaTIM> : public RuleBase<AlphaTIM> {
 public:
  using RuleBase::RuleBase;

  Preparation preparation() const { return {Scale::unit, Origin::queries}; }
  Demand demand() const { return {0, 0}; }

  void run() {
    const View& view = work.view;
    const int64_t ways = work.ways, channels = vectors_in(work.dim);
    const int64_t shots = view.supports.size() / ways;
    const float alpha = head.alpha.value_or(shots == 1 ? 2 : shots < 5 ? 5 : 7);
    for (PackMatrix* matrix : {&w_, &gradient_, &mean_, &square_}) matrix->resize(ways, channels);
    by_row_.resize(ways, vectors_in(view.all.end));
    for (PackRow* row : {&normalisers_, &expected_}) row->resize(view.all.end);
    work.for_each(work.dim, [&](int64_t k, int64_t v) { mean_[k][v] = square_[k][v] = Floats{}; });
    work.centroids.start(view.queries);
    mix(work.centroids.means(), ways, view.supports, work.episode.rows, work.dim, w_);
    set_logits();
    double decayed_mean = 1, decayed_square = 1;
    for (int64_t step = 0; step < head.steps; ++step) {
      work.softmax(work.logits, view.all.end, work.weights);
      differentiate(alpha);
      mix(by_row_, ways, view.all, work.episode.rows, work.dim, gradient_);
      descend(1 - (decayed_mean *= 0.9), 1 - (decayed_square *= 0.999));
      set_logits();
    }
  }

 private:
  void set_logits() {
    const int64_t count = work.view.all.end;
    work.products.of_points(w_, work.ways, count, work.logits);
    const Floats* lengths = work.view.lengths();
    for (int64_t k = 0; k < work.ways; ++k) {
      Floats *w = w_[k], *logit = work.logits[k];
      DotProduct square;
      for (int64_t v = 0; v < vectors_in(work.dim); ++v) square.add(w[v], w[v]);
      const float length = square.total();
      for (int64_t v = 0; v < vectors_in(count); ++v) {
        logit[v] = head.tau / 2 * (2 * logit[v] - length - lengths[v]);
      }
    }
  }

  // Sets by_row[k][i], such that the gradient for w_k is the sum of by_row[k][i] (x_i - w_k).
  FASTPROTO_OUTLINE void differentiate(float alpha) {
    const View& view = work.view;
    const int64_t vectors = vectors_in(view.all.end);
    const float queries = view.queries.size(), of_support = head.tau / view.supports.size();
    const float of_query = head.tau / queries * alpha / (alpha - 1);
    Floats *normaliser = &normalisers_[0], *expected = &expected_[0];
    for (int64_t v = 0; v < vectors; ++v) {
      normaliser[v] = work.softmax.log_normaliser(v), expected[v] = Floats{};
    }
    // h is the gradient in a query's probabilities, up to a factor.
    for (int64_t k = 0; k < work.ways; ++k) {
      Floats *p = work.weights[k], *logit = work.logits[k], *h = by_row_[k];
      const float mass =
          sum_over(vectors, [&](int64_t v) { return where(lanes_within(view.queries, v), p[v]); });
      const Floats marginal = exp_nonpositive((alpha - 1) * log(splat(mass / queries)));
      for (int64_t v = 0; v < vectors; ++v) {
        h[v] = marginal - exp_nonpositive((alpha - 1) * (logit[v] - normaliser[v]));
        expected[v] += p[v] * h[v];
      }
    }
    work.for_each(view.all.end, [&](int64_t k, int64_t v) {
      const Floats p = work.weights[k][v];
      const Floats label = where(work.centroids.means()[k][v] > 0, splat(1));
      by_row_[k][v] = lanes_within(view.queries, v) ? of_query * p * (by_row_[k][v] - expected[v])
                                                    : of_support * (p - label);
    });
  }

  // One step of Adam, given its two corrections for bias.
  FASTPROTO_OUTLINE void descend(float of_mean, float of_square) {
    const float root = std::sqrt(of_square), rate = head.rate * root / of_mean;
    for (int64_t k = 0; k < work.ways; ++k) {
      const float total =
          sum_over(vectors_in(work.view.all.end), [&](int64_t v) { return by_row_[k][v]; });
      Floats *w = w_[k], *gradient = gradient_[k], *mean = mean_[k], *square = square_[k];
      for (int64_t v = 0, channels = vectors_in(work.dim); v < channels; ++v) {
        const Floats g = gradient[v] - total * w[v];
        mean[v] = 0.9f * mean[v] + 0.1f * g, square[v] = 0.999f * square[v] + 0.001f * g * g;
        w[v] -= rate * mean[v] / (square_root(square[v]) + 1e-8f * root);
      }
    }
  }

  PackMatrix w_, gradient_, mean_, square_;  // [ways, dim]
  PackMatrix by_row_;                        // [ways, rows]
  PackRow normalisers_, expected_;           // each row's logit less its log p, and its sum of p h
};
