// One episode's rows, and the passes over them. Rows end in a 1, so the bias is one more weight.
// Work is cut in the same places for any number of threads, so sums do not depend on them.

// Floats [rows, width], zeroed, with a width that is a multiple of 16.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns)
      : rows(rows), width(round_up(columns, 16)), data_(rows * width) {
    std::fill_n(&data_[0], rows * width, 0.0f);
  }
  float* operator[](int64_t row) const { return data_ + row * width; }

  const int64_t rows, width;

 private:
  Buffer<float> data_;
};

FASTPROTO_INLINE float dot(const float* a, const float* b, int64_t width) {
  DotProduct sum;
  for (int64_t i = 0; i < width; i += kLanes) sum.add(load<Floats>(a + i), load<Floats>(b + i));
  return sum.total();
}

// to += scale * from.
FASTPROTO_INLINE void add_scaled(float* to, float scale, const float* from, int64_t width) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) to[i] += scale * from[i];
}

template <class Work>
void for_each_item(int64_t count, int threads, Work work) {
  share_work(count, threads, [&](WorkQueue& queue) {
    for (int64_t item, end; queue.take(item, end);) {
      for (; item < end; ++item) work(item);
    }
  });
}

// The loss's first two derivatives along a direction.
struct Derivatives {
  double slope = 0, curvature = 0;
};

class Problem {
 public:
  Problem(const RegressionJob& job, int threads)
      : job(job),
        threads(threads),
        rows(job.count, job.dim + 1),
        errors(job.count, job.ways),
        variances(1, job.dim + 1),
        margins_(job.count, job.ways),
        change_(job.count, job.ways),
        transposed_(ceil_div(job.ways, kColumns) * (job.dim + 1), std::min(job.ways, kColumns)),
        partials_(ceil_div(job.count, kChunk)) {}

  void load_episode(int64_t episode) {
    labels_ = job.labels + episode * job.count, pending_ = 0;
    std::fill_n(variances[0], variances.width, 0.0f);
    for (int64_t i = 0; i < job.count; ++i) {
      const float* from = job.rows + (episode * job.count + i) * job.dim;
      *std::copy_n(from, job.dim, rows[i]) = 1;
      float *sums = variances[0], share = 1.0f / job.count;
      for (int64_t j = 0; j < job.dim; ++j) sums[j] += share * from[j] * from[j];
      std::fill(std::fill_n(margins_[i], job.ways, 0.0f), margins_[i + 1], -1e30f);
    }
  }

  // Makes the last trial the origin, and aims along `direction`. Returns the curvature there.
  double aim(const Matrix& direction) {
    const int64_t terms = job.dim + 1;
    for (int64_t way = 0; way < job.ways; ++way) {
      float* to = transposed_[way / kColumns * terms] + way % kColumns;
      for (int64_t j = 0; j < terms; ++j) to[j * transposed_.width] = direction[way][j];
    }
    const float taken = std::exchange(pending_, 0.0f);
    return over_chunks([&](int64_t first, int64_t count, Derivatives& sums) {
             add_scaled(margins_[first], taken, change_[first], count * change_.width);
             for (int64_t way = 0; way < job.ways; way += kColumns) {
               combine<false, float>({rows[first], rows.width, 1},
                                     {transposed_[way / kColumns * terms], transposed_.width},
                                     terms, {change_[first] + way, change_.width}, count,
                                     std::min(kColumns, change_.width - way));
             }
             for (int64_t i = first; i < first + count; ++i) {
               // Margins are logits less the row's own, which keeps tiny losses.
               float *change = change_[i], own = change[labels_[i]];
               for (int64_t way = 0; way < change_.width; ++way) change[way] -= own;
               add_derivatives(i, sums);
             }
           })
        .curvature;
  }

  // Sets `errors` to the probabilities less the labels, so far along the direction.
  Derivatives try_step(float length) {
    pending_ = length;
    return over_chunks([&](int64_t first, int64_t count, Derivatives& sums) {
      for (int64_t i = first; i < first + count; ++i)
        find_errors(i, length), add_derivatives(i, sums);
    });
  }

  // The loss's gradient at the last trial.
  void find_gradient(Matrix& gradient) const {
    const int64_t block =
        round_up(ceil_div(job.ways, threads * ceil_div(job.ways, 96 * threads)), 6);
    for_each_item(ceil_div(job.ways, block), threads, [&](int64_t item) {
      const int64_t way = item * block, ways = std::min(block, job.ways - way);
      std::fill_n(gradient[way], ways * gradient.width, 0.0f);
      for (int64_t first = 0; first < job.count; first += kChunk) {
        combine<true, float>({errors[first] + way, 1, errors.width}, {rows[first], rows.width},
                             std::min(kChunk, job.count - first), {gradient[way], gradient.width},
                             ways, gradient.width);
      }
    });
  }

  const RegressionJob& job;
  const int threads;
  Matrix rows, errors, variances;

 private:
  static constexpr int64_t kChunk = 96, kColumns = 80;  // rows and classes, to stay in the caches

  template <class Work>
  Derivatives over_chunks(Work work) {
    for_each_item(partials_.size(), threads, [&](int64_t chunk) {
      Derivatives sums;
      work(chunk * kChunk, std::min(kChunk, job.count - chunk * kChunk), sums);
      partials_[chunk] = sums;
    });
    Derivatives total;
    for (const Derivatives& part : partials_)
      total.slope += part.slope, total.curvature += part.curvature;
    return total;
  }

  FASTPROTO_INLINE void find_errors(int64_t row, float length) {
    const float *margins = margins_[row], *change = change_[row];
    float* to = errors[row];
    const int64_t width = errors.width;
    const int32_t label = labels_[row];
    Floats peaks = {}, sums = {};
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats moved = load<Floats>(margins + i) + length * load<Floats>(change + i);
      store(to + i, moved), peaks = max(peaks, moved);
    }
    const float peak = -min_lanes(-peaks);
    for (int32_t i = 0; i < width; i += kLanes) {
      const Floats odds = exp_nonpositive(load<Floats>(to + i) - peak);
      const Floats wrong = lane_numbers() == label - i ? Floats{} : odds;
      store(to + i, wrong), sums += wrong;
    }
    const float wrong = sum_lanes(sums), share = 1 / (wrong + exp_nonpositive(splat(-peak))[0]);
    for (int32_t i = 0; i < width; i += kLanes) {
      store(to + i, share * (lane_numbers() == label - i ? splat(-wrong) : load<Floats>(to + i)));
    }
  }

  FASTPROTO_INLINE void add_derivatives(int64_t row, Derivatives& sums) const {
    Floats firsts = {}, seconds = {};
    for (int64_t i = 0; i < errors.width; i += kLanes) {
      const Floats change = load<Floats>(change_[row] + i),
                   flow = load<Floats>(errors[row] + i) * change;
      firsts += flow, seconds += flow * change;
    }
    const double mean = sum_lanes(firsts);
    sums.slope += mean, sums.curvature += std::max(0.0, sum_lanes(seconds) - mean * mean);
  }

  Matrix margins_, change_;  // at the origin, and for a unit step [count, ways]
  Matrix transposed_;        // the direction, by blocks of classes [blocks, dim + 1, kColumns]
  std::vector<Derivatives> partials_;
  const int64_t* labels_ = nullptr;
  float pending_ = 0;  // the last trial's length, which `margins_` still lack
};
