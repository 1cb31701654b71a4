// Float64, for the rare queries whose float32 answer is in doubt.

// The doubted queries of the episode in hand.
class Deferred {
 public:
  explicit Deferred(const ScoreJob& job) : job_(job), doubtful_(job.shots.size()) {}

  void start(int64_t episode) { episode_ = episode; }
  void defer(int64_t shot, int64_t slot) { doubtful_[shot].push_back(slot); }
  bool has_doubts(int64_t shot) const { return !doubtful_[shot].empty(); }

 protected:
  // Adds a shot's queries to its totals. measure(row, scores) fills minus the logits [ways].
  template <class Measure>
  void settle_each(int64_t shot, int32_t& correct, double& loss, Measure measure) {
    scores_.resize(job_.ways);
    for (const int64_t slot : doubtful_[shot]) {
      const int64_t at = episode_ * job_.ways * job_.queries + slot,
                    label = job_.way_of(episode_, slot);
      measure(job_.query[at], scores_.data());
      const int64_t nearest = std::min_element(scores_.begin(), scores_.end()) - scores_.begin();
      double mass = 0;
      for (const double score : scores_) mass += std::exp(scores_[nearest] - score);
      correct += nearest == label;
      if (job_.predictions) job_.predictions[at * job_.shots.size() + shot] = nearest;
      loss += scores_[label] - scores_[nearest] + std::log(mass);
    }
    doubtful_[shot].clear();
  }

  const ScoreJob& job_;
  int64_t episode_ = 0;

 private:
  std::vector<std::vector<int64_t>> doubtful_;  // for each shot, slots among the episode's queries
  std::vector<double> scores_;
};

// Distances to the prototypes, by direct differences.
template <class T>
class Rescorer : public Deferred {
 public:
  explicit Rescorer(const ScoreJob& job) : Deferred(job), width_(job.table.dim) {}

  void start(int64_t episode) { Deferred::start(episode), summed_ = 0; }

  // Shots come in order.
  FASTPROTO_OUTLINE void settle(int64_t shot, int32_t& correct, double& loss) {
    sum_supports(job_.shots[shot]);
    settle_each(shot, correct, loss,
                [&](int64_t row, double* scores) { measure(job_.pool.row<T>(row), scores); });
  }

 private:
  void sum_supports(int64_t k) {
    const int64_t* support = job_.support + episode_ * job_.ways * job_.shots.back();
    if (summed_ == 0) sums_.assign(job_.ways * width_, 0.0), counts_.assign(job_.ways, 0.0);
    for (; summed_ < k; ++summed_) {
      for (int64_t way = 0; way < job_.ways; ++way) {
        const int64_t row = support[way * job_.shots.back() + summed_];
        if (row < 0) continue;
        add_exactly(job_.table.row<T>(row), width_, &sums_[way * width_]);
        ++counts_[way];
      }
    }
  }

  // Comparing k * query with the sums, not the query with the means, keeps exact ties exact.
  void measure(const T* row, double* distances) {
    wide_.assign(width_, 0.0);
    add_exactly(row, width_, wide_.data());
    for (int64_t way = 0; way < job_.ways; ++way) {
      const double *query = wide_.data(), *sum = &sums_[way * width_], k = counts_[way];
      double total = 0;
#pragma omp simd reduction(+ : total)
      for (int64_t i = 0; i < width_; ++i) {
        const double difference = k * query[i] - sum[i];
        total += difference * difference;
      }
      distances[way] = total / (k * k);
    }
  }

  const int64_t width_;
  int64_t summed_ = 0;  // slots a class in sums_
  std::vector<double> sums_, counts_, wide_;
};
