// SGD on the linear heads of many episodes, with one episode in each lane.
// fastproto/kernels/reference_descent.py is the specification.

class HeadTrainer {
 public:
  explicit HeadTrainer(const DescentJob& job)
      : job_(job),
        features_(job.rows * job.dim),
        labels_(job.rows),
        weights_(job.ways * (job.dim + 1)),
        velocities_(job.ways * (job.dim + 1)),
        scales_(job.ways),
        norms_(job.ways),
        products_(job.ways * kBatch),
        slopes_(job.ways * kBatch) {}

  // Gives up as soon as `interrupted` says so.
  void train(int64_t first, Interruption& interrupted) {
    const int64_t size = job_.ways * (job_.dim + 1);
    gather(job_.features, first, job_.rows * job_.dim, features_);
    gather(job_.labels, first, job_.rows, labels_);
    gather(job_.weights, first, size, weights_);
    std::fill_n(&velocities_[0], size, Floats{});
    float intake = 1;  // the first step fills the momentum undamped
    for (const int32_t* order = job_.order; order < job_.order + job_.epochs * job_.rows;
         order += job_.rows) {
      for (int64_t at = 0; at < job_.rows; at += kBatch, intake = 1 - job_.dampening) {
        if (interrupted.after(size)) return;
        step(order + at, std::min<int64_t>(kBatch, job_.rows - at), intake);
      }
    }
    for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, job_.episodes - first); ++lane) {
      for (int64_t i = 0; i < size; ++i) {
        job_.weights[(first + lane) * size + i] = weights_[i][lane];
      }
    }
  }

 private:
  static constexpr int kBatch = 4;

  template <class T>
  void gather(const T* from, int64_t first, int64_t size, Floats* to) const {
    for (int lane = 0; lane < kLanes; ++lane) {
      const T* episode = from + std::min(first + lane, job_.episodes - 1) * size;
      for (int64_t i = 0; i < size; ++i) to[i][lane] = episode[i];
    }
  }

  void step(const int32_t* numbers, int64_t count, float intake) {
    const Floats* rows[kBatch];
    for (int i = 0; i < kBatch; ++i) rows[i] = features_ + numbers[i < count ? i : 0] * job_.dim;
    for (int64_t way = 0; way < job_.ways; ++way) multiply(way, rows);
    for (int i = 0; i < kBatch; ++i) {
      differentiate(i, labels_[numbers[i < count ? i : 0]], i < count ? 1.0f / count : 0);
    }
    for (int64_t way = 0; way < job_.ways; ++way) update(way, rows, intake);
  }

  FASTPROTO_INLINE void multiply(int64_t way, const Floats* (&rows)[kBatch]) {
    const Floats* weights = weights_ + way * (job_.dim + 1);
    Floats sums[kBatch] = {}, squares = {};
    for (int64_t channel = 0; channel < job_.dim; ++channel) {
      FASTPROTO_UNROLL
      for (int i = 0; i < kBatch; ++i) sums[i] += weights[channel] * rows[i][channel];
      squares += weights[channel] * weights[channel];
    }
    std::copy_n(sums, kBatch, products_ + way * kBatch);
    scales_[way] = splat(1);
    if (job_.cosine_scale == 0) return;
    for (int lane = 0; lane < kLanes; ++lane) squares[lane] = std::sqrt(squares[lane]);
    norms_[way] = squares;
    scales_[way] = job_.cosine_scale * weights[job_.dim] / squares;
  }

  // The gradient of `share` times row i's loss with respect to its logits.
  FASTPROTO_INLINE void differentiate(int i, Floats label, float share) {
    const Floats* products = products_ + i;
    Floats *slopes = slopes_ + i, top = splat(-kInfinity), mass = {};
    const int64_t ways = job_.ways;
    for (int64_t way = 0; way < ways; ++way) {
      top = max(slopes[way * kBatch] = products[way * kBatch] * scales_[way], top);
    }
    for (int64_t way = 0; way < ways; ++way) {
      mass += slopes[way * kBatch] = exp_nonpositive(slopes[way * kBatch] - top);
    }
    const Floats weight = share / mass;
    for (int64_t way = 0; way < ways; ++way) {
      const Floats wanted = label == float(way) ? splat(share) : Floats{};
      slopes[way * kBatch] = slopes[way * kBatch] * weight - wanted;
    }
  }

  FASTPROTO_INLINE void update(int64_t way, const Floats* (&rows)[kBatch], float intake) {
    const int64_t dim = job_.dim;
    const float rate = job_.rate, momentum = job_.momentum;
    Floats *weights = weights_ + way * (dim + 1), *velocities = velocities_ + way * (dim + 1);
    auto move = [&](int64_t channel, Floats push) __attribute__((always_inline)) {
      weights[channel] -= rate * (velocities[channel] = momentum * velocities[channel] + push);
    };
    Floats slopes[kBatch], along = {}, decay = splat(job_.decay);
    FASTPROTO_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      along += slopes_[way * kBatch + i] * products_[way * kBatch + i];
      slopes[i] = slopes_[way * kBatch + i] * scales_[way] * intake;
    }
    if (job_.cosine_scale != 0) {
      move(dim, intake * (job_.cosine_scale * along / norms_[way] + decay * weights[dim]));
      decay -= scales_[way] * along / (norms_[way] * norms_[way]);
    }
    decay *= intake;
    for (int64_t channel = 0; channel < dim; ++channel) {
      Floats push = decay * weights[channel];
      FASTPROTO_UNROLL
      for (int i = 0; i < kBatch; ++i) push += slopes[i] * rows[i][channel];
      move(channel, push);
    }
  }

  const DescentJob& job_;
  Buffer<Floats> features_, labels_, weights_, velocities_;
  Buffer<Floats> scales_, norms_;     // [ways]
  Buffer<Floats> products_, slopes_;  // [ways, kBatch]
};

inline void train_heads(const DescentJob& job, int threads) {
  std::atomic<bool> stop{false};
  const auto caller = std::this_thread::get_id();
  share_work(ceil_div(job.episodes, kLanes), threads, [&](WorkQueue& queue) {
    Interruption interrupted(stop, std::this_thread::get_id() == caller ? job.poll : nullptr);
    HeadTrainer trainer(job);
    for (int64_t group, end; queue.take(group, end);) {
      for (; group < end; ++group) trainer.train(group * kLanes, interrupted);
    }
  });
}
