// Direct differences in float64, for the rare queries whose float32 answer is in doubt.

template <class T>
class Rescorer {
 public:
  explicit Rescorer(const ScoreJob& job)
      : job_(job), width_(job.table.dim), doubtful_(job.shots.size()) {}

  void defer(int64_t shot, int64_t query) { doubtful_[shot].push_back(query); }

  void start(const int64_t* support, const int64_t* query) {
    support_ = support, query_ = query, summed_ = 0;
  }

  // The correct count and the summed loss of a shot's deferred queries. Shots come in order.
  std::pair<int32_t, double> settle(int64_t shot) {
    int32_t correct = 0;
    double loss = 0;
    for (const int64_t number : doubtful_[shot]) {
      sum_supports(job_.shots[shot]);
      measure(job_.table.row<T>(query_[number]), job_.shots[shot]);
      const int64_t label = number / job_.queries;
      const auto nearest = std::min_element(distances_.begin(), distances_.end());
      double mass = 0;
      for (const double distance : distances_) mass += std::exp(*nearest - distance);
      correct += nearest - distances_.begin() == label;
      loss += distances_[label] - *nearest + std::log(mass);
    }
    doubtful_[shot].clear();
    return {correct, loss};
  }

 private:
  void sum_supports(int64_t k) {
    if (summed_ == 0) sums_.assign(job_.ways * width_, 0.0);
    for (; summed_ < k; ++summed_) {
      for (int64_t way = 0; way < job_.ways; ++way) {
        const int64_t row = support_[way * job_.shots.back() + summed_];
        add_exactly(job_.table.row<T>(row), job_.table.dim, &sums_[way * width_]);
      }
    }
  }

  // Comparing k * query with the sums, not the query with the means, keeps exact ties exact.
  void measure(const T* row, double k) {
    scaled_.assign(width_, 0.0);
    add_exactly(row, job_.table.dim, scaled_.data());
    for (double& value : scaled_) value *= k;
    distances_.resize(job_.ways);
    for (int64_t way = 0; way < job_.ways; ++way) {
      const double *query = scaled_.data(), *sum = &sums_[way * width_];
      double total = 0;
#pragma omp simd reduction(+ : total)
      for (int64_t i = 0; i < width_; ++i) total += (query[i] - sum[i]) * (query[i] - sum[i]);
      distances_[way] = total / (k * k);
    }
  }

  const ScoreJob& job_;
  const int64_t width_;
  std::vector<std::vector<int64_t>> doubtful_;  // for each shot, queries' numbers in the episode
  const int64_t *support_ = nullptr, *query_ = nullptr;
  int64_t summed_ = 0;  // supports a class in sums_
  std::vector<double> sums_, scaled_, distances_;
};
