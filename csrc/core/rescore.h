// Direct differences in float64, for the rare queries whose float32 answer is in doubt.

template <class T>
class Rescorer {
 public:
  explicit Rescorer(const ScoreJob& job)
      : job_(job), width_(job.table.dim), doubtful_(job.shots.size()) {}

  void defer(int64_t shot, int64_t slot) { doubtful_[shot].push_back(slot); }

  void start(const int64_t* support, const int64_t* query, int32_t* predictions) {
    support_ = support, query_ = query, predictions_ = predictions, summed_ = 0;
  }

  bool has_doubts(int64_t shot) const { return !doubtful_[shot].empty(); }

  // Adds a shot's deferred queries to its totals. Shots come in order.
  FASTPROTO_OUTLINE void settle(int64_t shot, int32_t& correct, double& loss) {
    for (const int64_t slot : doubtful_[shot]) {
      sum_supports(job_.shots[shot]);
      measure(job_.pool.row<T>(query_[slot]));
      const int64_t label = slot / job_.queries;
      const auto nearest = std::min_element(distances_.begin(), distances_.end());
      double mass = 0;
      for (const double distance : distances_) mass += std::exp(*nearest - distance);
      correct += nearest - distances_.begin() == label;
      if (predictions_)
        predictions_[slot * job_.shots.size() + shot] = nearest - distances_.begin();
      loss += distances_[label] - *nearest + std::log(mass);
    }
    doubtful_[shot].clear();
  }

 private:
  void sum_supports(int64_t k) {
    if (summed_ == 0) sums_.assign(job_.ways * width_, 0.0), counts_.assign(job_.ways, 0.0);
    for (; summed_ < k; ++summed_) {
      for (int64_t way = 0; way < job_.ways; ++way) {
        const int64_t row = support_[way * job_.shots.back() + summed_];
        if (row < 0) continue;
        add_exactly(job_.table.row<T>(row), width_, &sums_[way * width_]);
        ++counts_[way];
      }
    }
  }

  // Comparing k * query with the sums, not the query with the means, keeps exact ties exact.
  void measure(const T* row) {
    wide_.assign(width_, 0.0);
    add_exactly(row, width_, wide_.data());
    distances_.resize(job_.ways);
    for (int64_t way = 0; way < job_.ways; ++way) {
      const double *query = wide_.data(), *sum = &sums_[way * width_], k = counts_[way];
      double total = 0;
#pragma omp simd reduction(+ : total)
      for (int64_t i = 0; i < width_; ++i) {
        const double difference = k * query[i] - sum[i];
        total += difference * difference;
      }
      distances_[way] = total / (k * k);
    }
  }

  const ScoreJob& job_;
  const int64_t width_;
  std::vector<std::vector<int64_t>> doubtful_;  // for each shot, slots among the episode's queries
  const int64_t *support_ = nullptr, *query_ = nullptr;
  int32_t* predictions_ = nullptr;
  int64_t summed_ = 0;  // slots a class in sums_
  std::vector<double> sums_, counts_, wide_, distances_;
};
