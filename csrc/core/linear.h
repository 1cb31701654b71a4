// Linear heads, scored as prototypes are: class j's score is minus its logit, less class 0's.

// Logits in float64, for the queries whose float32 answer is in doubt.
template <class T>
class LinearRescorer : public Deferred {
 public:
  LinearRescorer(const ScoreJob& job, const LinearJob& heads) : Deferred(job), heads_(heads) {}

  FASTPROTO_OUTLINE void settle(int64_t shot, int32_t& correct, double& loss) {
    const int64_t dim = job_.pool.dim, first = (episode_ * job_.shots.size() + shot) * job_.ways;
    settle_each(shot, correct, loss, [&](int64_t row, double* scores) {
      const double* centre = heads_.centre + episode_ * dim;
      wide_.resize(dim);
      for (int64_t i = 0; i < dim; ++i) wide_[i] = -centre[i];
      add_exactly(job_.pool.row<T>(row), dim, wide_.data());
      double divisor = 1;
      if (heads_.length_offset > 0) {
        const double squares = std::inner_product(wide_.begin(), wide_.end(), wide_.begin(), 0.0);
        divisor = std::sqrt(squares) + heads_.length_offset;
      }
      for (int64_t way = 0; way < job_.ways; ++way) {
        const double *query = wide_.data(), *weight = heads_.weight + (first + way) * dim;
        double total = 0;
#pragma omp simd reduction(+ : total)
        for (int64_t i = 0; i < dim; ++i) total += query[i] * weight[i];
        scores[way] = -(total / divisor + heads_.bias[first + way]);
      }
    });
  }

 private:
  const LinearJob& heads_;
  std::vector<double> wide_;
};

// One thread's buffers. It takes a part of one episode's query slots at a time.
template <class T>
class LinearScorer {
 public:
  LinearScorer(const ScoreJob& job, const LinearJob& heads)
      : job_(job),
        heads_(heads),
        shots_(job.shots.size()),
        columns_((job.ways - 1) * shots_),
        vectors_(ceil_div(job.pool.dim, kLanes)),
        group_(GroupProduct<T>::rows_in_group(job.pool.dim, columns_)),
        product_(job.pool.dim, columns_),
        differences_(columns_ * vectors_),
        offsets_(job.ways * shots_),
        centre_(job.pool.dim),
        rows_(heads.part_slots + 2 * group_),
        labels_(heads.part_slots + kLanes),
        slots_(heads.part_slots),
        judge_(job, heads) {}

  void score(int64_t episode, int64_t part) {
    const int64_t count = locate(episode, part);
    if (!count) return;
    if (episode != loaded_) load_heads(loaded_ = episode);
    judge_.start(episode, offsets_, largest_offset_, part);
    for (int64_t first = 0; first < count;) {
      const int64_t panels = ceil_div(std::min(group_, count - first), kLanes);
      product_.multiply(rows_ + first, panels * kLanes, centre_, differences_, vectors_,
                        rows_ + first + group_, group_);
      for (int64_t panel = 0; panel < panels; ++panel, first += kLanes) {
        Floats sizes = product_.lengths(panel);
        for (int lane = 0; lane < kLanes; ++lane) sizes[lane] = std::sqrt(sizes[lane]) + 1e-18f;
        if (heads_.length_offset > 0) {
          const Floats scales = 1 / (sizes + float(heads_.length_offset));
          for (int64_t i = 0; i < columns_; ++i) product_.products(panel)[i] *= scales;
          sizes *= scales;
        }
        // A logit has no squared lengths that could cancel, which an infinite distance says.
        judge_.add({product_.products(panel), sizes * longest_, splat(kInfinity),
                    load<Ints>(labels_ + first), slots_ + first,
                    std::min<int64_t>(kLanes, count - first)});
      }
    }
    judge_.finish();
  }

 private:
  int64_t locate(int64_t episode, int64_t part) {
    const int64_t all = job_.ways * job_.queries, *query = job_.query + episode * all;
    const int64_t begin = part * heads_.part_slots, end = std::min(begin + heads_.part_slots, all);
    int64_t count = 0;
    for (int64_t slot = begin; slot < end; ++slot) {
      if (query[slot] < 0) continue;
      rows_[count] = job_.pool.row<T>(query[slot]);
      labels_[count] = job_.way_of(episode, slot), slots_[count++] = slot;
    }
    std::fill_n(rows_ + count, 2 * group_, job_.pool.row<T>(0));  // for the last panel
    std::fill_n(labels_ + count, kLanes, job_.ways);
    return count;
  }

  void load_heads(int64_t episode) {
    const int64_t dim = job_.pool.dim, ways = job_.ways;
    std::copy_n(heads_.centre + episode * dim, dim, &centre_[0]);
    float* to = reinterpret_cast<float*>(&differences_[0]);
    longest_ = largest_offset_ = 0;
    for (int64_t shot = 0; shot < shots_; ++shot) {
      const double* first = heads_.weight + (episode * shots_ + shot) * ways * dim;
      const double* bias = heads_.bias + (episode * shots_ + shot) * ways;
      offsets_[shot * ways] = 0;
      for (int64_t way = 1; way < ways; ++way, to += vectors_ * kLanes) {
        double squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t i = 0; i < dim; ++i) {
          const double difference = first[way * dim + i] - first[i];
          to[i] = difference / 2, squares += difference * difference;
        }
        std::fill(to + dim, to + vectors_ * kLanes, 0.0f);
        const float offset = offsets_[shot * ways + way] = bias[0] - bias[way];
        // Weights below float32's normal numbers lose digits, so their size has a floor.
        longest_ = std::max<float>(longest_, std::sqrt(squares) + 1e-30);
        largest_offset_ = std::max(largest_offset_, std::abs(offset));
      }
    }
  }

  const ScoreJob& job_;
  const LinearJob& heads_;
  const int64_t shots_, columns_, vectors_, group_;
  GroupProduct<T> product_;
  Buffer<Floats> differences_;  // (w_j - w_0) / 2 [shots, ways - 1, vectors]
  Buffer<float> offsets_;       // b_0 - b_j [shots, ways]
  Buffer<Real<T>> centre_;
  Buffer<const T*> rows_;
  Buffer<int32_t> labels_;
  Buffer<int64_t> slots_;
  Judge<LinearRescorer<T>> judge_;
  int64_t loaded_ = -1;  // the episode whose heads these are
  float longest_ = 0, largest_offset_ = 0;
};

inline void score_linear(const ScoreJob& job, const LinearJob& heads, int threads) {
  const int64_t parts = ceil_div(job.ways * job.queries, heads.part_slots);
  with_element_type(job.pool.dtype, [&](auto element) {
    share_work(job.episodes * parts, threads, [&](WorkQueue& queue) {
      LinearScorer<decltype(element)> scorer(job, heads);
      for (int64_t item, end; queue.take(item, end);) {
        for (; item < end; ++item) scorer.score(item / parts, item % parts);
      }
    });
  });
}
