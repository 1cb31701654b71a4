// About the inverse of each class's own block of the Hessian, as the specification explains it.

// Subtracts the mean over classes, which changes no probability.
inline void centre_classes(Matrix& values, Matrix& mean) {
  std::fill_n(mean[0], mean.width, 0.0f);
  for (int64_t way = 0; way < values.rows; ++way)
    add_scaled(mean[0], 1.0f / values.rows, values[way], mean.width);
  for (int64_t way = 0; way < values.rows; ++way) add_scaled(values[way], -1, mean[0], mean.width);
}

class Preconditioner {
 public:
  explicit Preconditioner(const Problem& problem)
      : problem_(problem),
        job_(problem.job),
        width_(problem.rows.width),
        means_(job_.ways, width_),
        inverse_diagonal_(job_.ways, width_),
        masses_(job_.ways),
        chosen_(job_.ways * job_.rank),
        factors_(job_.ways * job_.rank * job_.rank) {}

  // Takes the curvatures at the problem's last trial.
  void refresh() {
    share_work(ceil_div(job_.ways, kLanes), problem_.threads, [&](WorkQueue& queue) {
      Matrix scaled(round_up(job_.rank, 4), width_);
      for (int64_t group, end; queue.take(group, end);) {
        for (; group < end; ++group) {
          const int64_t first = group * kLanes, ways = std::min<int64_t>(kLanes, job_.ways - first);
          choose_rows(first, ways);
          for (int64_t way = first; way < first + ways; ++way) factorise(way, scaled);
        }
      }
    });
  }

  void apply(const Matrix& gradient, Matrix& step) const {
    share_work(job_.ways, problem_.threads, [&](WorkQueue& queue) {
      std::vector<double> mixes(job_.rank);
      Matrix correction(1, width_);
      for (int64_t way, end; queue.take(way, end);) {
        for (; way < end; ++way)
          apply_block(way, gradient[way], step[way], mixes.data(), correction[0]);
      }
    });
  }

  double mass() const { return std::accumulate(masses_.begin(), masses_.end(), 0.0); }

  // The weights' squared length under the Hessian's diagonal.
  double energy(const Matrix& weights) const {
    double total = 0;
    for (int64_t way = 0; way < job_.ways; ++way) {
      const float *weight = weights[way], *variances = problem_.variances[0], mass = masses_[way];
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t j = 0; j < job_.dim; ++j)
        sum += (job_.penalty + mass * variances[j]) * weight[j] * weight[j];
      total += sum;
    }
    return total;
  }

 private:
  using Choice = std::pair<float, int32_t>;  // a row's curvature, and its index

  // Keeps each class's `rank` largest curvatures in a heap, with the least on top.
  void choose_rows(int64_t first, int64_t ways) {
    const int64_t rank = job_.rank;
    Floats masses = {}, least = lane_numbers() < int32_t(ways) ? Floats{} : splat(kInfinity);
    std::fill_n(&chosen_[first * rank], ways * rank, Choice{0, 0});
    for (int64_t row = 0; row < job_.count; ++row) {
      const Floats error = abs(load<Floats>(problem_.errors[row] + first));
      const Floats curvature = error * max(1 - error, splat(1e-2f));
      masses += curvature;
      if (!any_lane(curvature > least)) continue;
      for (int lane = 0; lane < ways; ++lane) {
        if (curvature[lane] <= least[lane]) continue;
        Choice* heap = &chosen_[(first + lane) * rank];
        std::pop_heap(heap, heap + rank, std::greater<>());
        heap[rank - 1] = {float(curvature[lane]), row};
        std::push_heap(heap, heap + rank, std::greater<>());
        least[lane] = heap[0].first;
      }
    }
    for (int lane = 0; lane < ways; ++lane) masses_[first + lane] = masses[lane];
  }

  void factorise(int64_t way, Matrix& scaled) {
    const int64_t rank = job_.rank;
    const Choice* chosen = &chosen_[way * rank];
    float *mean = means_[way], *inverse = inverse_diagonal_[way], rest = masses_[way];
    std::fill_n(mean, width_, 0.0f);
    for (int64_t i = 0; i < rank; ++i) {
      add_scaled(mean, chosen[i].first / masses_[way], problem_.rows[chosen[i].second], width_);
      rest -= chosen[i].first;
    }
    rest = std::max(rest, 1e-4f * masses_[way]);
    for (int64_t j = 0; j < job_.dim; ++j)
      inverse[j] = 1 / std::sqrt(job_.penalty + rest * problem_.variances[0][j]);
    for (int64_t i = 0; i < rank; ++i) {
      const float* row = problem_.rows[chosen[i].second];
      float* to = scaled[i];
#pragma omp simd
      for (int64_t j = 0; j < width_; ++j) to[j] = (row[j] - mean[j]) * inverse[j];
    }
    for (int64_t j = 0; j < width_; ++j) inverse[j] *= inverse[j];

    // The Cholesky factor of the scaled rows' products plus the curvatures' inverses.
    double* factor = &factors_[way * rank * rank];
    for (int64_t i = 0; i < rank; ++i) {
      double* row = factor + i * rank;
      multiply_with_earlier(scaled, i, row);
      // Rounding in the products must not make the matrix indefinite.
      row[i] = row[i] * (1 + 1e-5) + 1 / (chosen[i].first + 1e-30);
      const double least = 1e-6 * row[i];
      for (int64_t j = 0; j < i; ++j)
        row[j] = (row[j] - dot_before(row, factor + j * rank, j)) * factor[j * rank + j];
      row[i] = 1 / std::sqrt(std::max(least, row[i] - dot_before(row, row, i)));  // kept inverted
    }
  }

  FASTPROTO_INLINE void multiply_with_earlier(const Matrix& rows, int64_t i,
                                              double* products) const {
    for (int64_t first = 0; first <= i; first += 4) {
      Floats sums[4][2] = {};
      for (int64_t at = 0; at < width_; at += kLanes) {
        const Floats own = load<Floats>(rows[i] + at);
        FASTPROTO_UNROLL
        for (int j = 0; j < 4; ++j) {  // two chains each, taken in turn
          const Floats newest = sums[j][0] + own * load<Floats>(rows[first + j] + at);
          sums[j][0] = sums[j][1], sums[j][1] = newest;
        }
      }
      FASTPROTO_UNROLL
      for (int j = 0; j < 4; ++j) {
        if (first + j <= i) products[first + j] = sum_lanes(sums[j][0] + sums[j][1]);
      }
    }
  }

  static FASTPROTO_INLINE double dot_before(const double* a, const double* b, int64_t count) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
    return sum;
  }

  void apply_block(int64_t way, const float* gradient, float* step, double* mixes,
                   float* correction) const {
    const int64_t rank = job_.rank;
    const Choice* chosen = &chosen_[way * rank];
    const double* factor = &factors_[way * rank * rank];
    const float *mean = means_[way], *inverse = inverse_diagonal_[way],
                of_bias = gradient[job_.dim];
    for (int64_t j = 0; j < width_; ++j) step[j] = (gradient[j] - of_bias * mean[j]) * inverse[j];
    const float at_mean = dot(step, mean, width_);
    for (int64_t i = 0; i < rank; ++i) {
      const double product = dot(step, problem_.rows[chosen[i].second], width_) - at_mean;
      mixes[i] = (product - dot_before(factor + i * rank, mixes, i)) * factor[i * rank + i];
    }
    float total = 0;
    std::fill_n(correction, width_, 0.0f);
    for (int64_t i = rank - 1; i >= 0; --i) {
      const double mix = mixes[i] * factor[i * rank + i];
      for (int64_t j = 0; j < i; ++j) mixes[j] -= mix * factor[i * rank + j];
      add_scaled(correction, mix, problem_.rows[chosen[i].second], width_), total += mix;
    }
    for (int64_t j = 0; j < width_; ++j) step[j] -= (correction[j] - total * mean[j]) * inverse[j];
    step[job_.dim] = of_bias / masses_[way] - dot(step, mean, width_);
  }

  const Problem& problem_;
  const RegressionJob& job_;
  const int64_t width_;
  Matrix means_, inverse_diagonal_;  // the latter is 0 for the bias and the padding
  std::vector<float> masses_;
  std::vector<Choice> chosen_;   // [ways, rank]
  std::vector<double> factors_;  // [ways, rank, rank]
};
