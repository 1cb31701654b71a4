// LaplacianShot, as fastproto/heads/transductive/laplacian_shot.py defines it.

template <>
class Rule<LaplacianShot> : public RuleBase<LaplacianShot> {
 public:
  using RuleBase::RuleBase;

  Preparation preparation() const { return {Scale::unit, Origin::kept}; }
  Demand demand() const { return {2, 0, true}; }

  // Finds each query's nearest others. A shift moves all the queries alike, so every shot count has
  // the same neighbours.
  void start_episode() {
    const int64_t queries = work.episode.queries(), vectors = vectors_in(queries);
    const int64_t count = count_ = std::min(head.neighbours, queries - 1);
    const float* lengths = reinterpret_cast<const float*>(work.products.lengths());
    neighbours_.resize(count, vectors);
    distances_.resize(count, vectors);
    for (int64_t n = 0; n < count; ++n) std::fill_n(distances_[n], vectors, splat(kInfinity));
    for (int32_t j = 0; j < queries; ++j) {
      const Floats* products = work.products.gram()[j];
      for (int64_t v = 0; v < vectors; ++v) {
        // Less a term in the query alone. Row j is inserted into each lane's sorted list.
        Floats distance =
            lanes_within({j, j + 1}, v) ? splat(kInfinity) : lengths[j] - 2 * products[v];
        Floats row = Floats(Ints{} + j);
        for (int64_t n = 0; n < count; ++n) {
          const Floats held_distance = distances_[n][v], held_row = neighbours_[n][v];
          const Ints is_nearer = distance < held_distance;
          distances_[n][v] = min(distance, held_distance), distance = max(distance, held_distance);
          neighbours_[n][v] = is_nearer ? row : held_row, row = is_nearer ? held_row : row;
        }
      }
    }
  }

  void run() {
    const int64_t queries = work.view.queries.end;
    const PackMatrix &logits = work.logits, &u = work.weights;
    rectify(work, head.tau);
    for (PackMatrix* matrix : {&closeness_, &votes_}) {
      matrix->resize(work.ways, vectors_in(work.view.all.end));
    }
    work.centroids.closeness(1, closeness_);
    work.centroids.closeness(1, logits);
    work.softmax(logits, queries, u);
    count_votes();
    double last = 0;
    for (int64_t step = 0; step < head.steps; ++step) {
      work.for_each(queries,
                    [&](int64_t k, int64_t v) { logits[k][v] = closeness_[k][v] + votes_[k][v]; });
      work.softmax(logits, queries, u);
      count_votes();
      const double now = energy();
      if (step >= 2 && std::abs(now - last) <= 1e-6 * std::abs(last)) break;
      last = now;
    }
  }

 private:
  // votes = lam A u
  void count_votes() {
    work.for_each(work.view.queries.end, [&](int64_t k, int64_t v) {
      Floats sum = {};
      for (int64_t n = 0; n < count_; ++n) {
        sum += gather(work.weights.scalars(k), Ints(neighbours_[n][v]));
      }
      votes_[k][v] = head.lam * sum;
    });
  }

  // The sum of u (log u + d - lam A u), in float64 because its sixth digit decides when to stop.
  double energy() const {
    double total = 0;
    for (int64_t v = 0; v < vectors_in(work.view.queries.end); ++v) {
      const Floats normaliser = work.softmax.log_normaliser(v);
      Floats sum = {};
      for (int64_t k = 0; k < work.ways; ++k) {
        const Floats log_u = work.logits[k][v] - normaliser;
        sum += work.weights[k][v] * (log_u - closeness_[k][v] - votes_[k][v]);
      }
      total += sum_lanes(sum);
    }
    return total;
  }

  int64_t count_ = 0;                  // of neighbours
  PackMatrix neighbours_, distances_;  // [count, queries], nearest first. The first holds Ints.
  PackMatrix closeness_, votes_;       // [ways, rows]
};
