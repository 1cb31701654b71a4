// Prototypes, logits and losses. fastproto/kernels/batch.py describes the saved state.

constexpr double kSmallestNorm = 1e-8;  // the cosine's divisor

template <class R>
FASTPROTO_INLINE R inverse_norm(R squared) {
  return 1 / std::max(std::sqrt(squared), R(kSmallestNorm));
}

// The sum of term(i) for i < count, in many short chains, which is faster and more accurate.
template <class R, class Term>
FASTPROTO_INLINE R sum_terms(int64_t count, Term term) {
  constexpr int kChains = 32;
  R total = 0;
  int64_t i = 0;
  if (count >= kChains) {
    R chains[kChains] = {};
    for (; i + kChains <= count; i += kChains) {
#pragma omp simd
      for (int chain = 0; chain < kChains; ++chain) chains[chain] += term(i + chain);
    }
    FASTPROTO_UNROLL
    for (int half = kChains / 2; half; half /= 2) {
      for (int chain = 0; chain < half; ++chain) chains[chain] += chains[chain + half];
    }
    total = chains[0];
  }
  R rest = 0;
  for (; i < count; ++i) rest += term(i);
  return total + rest;
}

// One thread's buffers, and the steps from queries to logits or losses.
template <class T>
class QueryScorer {
  using R = Real<T>;
  static constexpr bool kExpanded = std::is_same_v<R, float>;  // float64 takes direct differences

 public:
  QueryScorer(const Batch& batch, R* output)
      : batch_(batch),
        output_(output),
        dim_(batch.query.table.dim),
        width_(batch.layout.width),
        ways_(batch.ways),
        group_(GroupProduct<T>::rows_in_group(dim_, ways_)),
        coldness_(1 / batch.temperature),
        saved_(batch, 0),
        product_(dim_, ways_),
        rows_(2 * group_),
        centred_(width_),
        padded_(round_up(ways_, kLanes)),
        mean_lengths_(padded_),
        mean_scales_(padded_),
        weights_(padded_) {}

  // Scores the first group of the `left` queries whose numbers start at `numbers`.
  void score(int64_t episode, const int64_t* numbers, int64_t left, bool is_first) {
    if (episode != episode_) enter(episode);
    if (is_first) std::copy_n(&mean_lengths_[0], ways_, saved_.mean_lengths);
    const int64_t count = std::min(left, group_), ahead = std::min(left - count, group_);
    for (int64_t i = 0; i < 2 * group_; ++i) {
      rows_[i] = batch_.query.row<T>(episode, numbers[std::min(i, left - 1)]);
    }
    if constexpr (kExpanded) {
      product_.multiply(rows_, count, saved_.centre, reinterpret_cast<const Floats*>(saved_.means),
                        width_ / kLanes, rows_ + group_, ahead);
    }
    // Step by step over the group, so that one query's latency hides behind the next one's work.
    auto values = [&](int64_t i) { return saved_.values + numbers[i] * padded_; };
    for (int64_t i = 0; i < count; ++i) saved_.lengths[numbers[i]] = multiply(i, values(i));
    for (int64_t i = 0; i < count; ++i) measure(i, saved_.lengths[numbers[i]], values(i));
    for (int64_t i = 0; i < count; ++i) {
      batch_.is_loss() ? find_loss(numbers[i], values(i)) : write_logits(numbers[i], values(i));
    }
  }

 private:
  void enter(int64_t episode) {
    episode_ = episode;
    saved_ = Saved<R>(batch_, episode);
    // An infinite length puts a class with no support, and the padding, infinitely far away.
    std::fill_n(&mean_lengths_[0], padded_, kInfinity);
    for (int64_t way = 0; way < ways_; ++way) {
      if (saved_.counts[way] == 0) continue;
      const R* mean = saved_.means + way * width_;
      mean_lengths_[way] = sum_terms<R>(width_, [&](int64_t i) { return mean[i] * mean[i]; });
    }
    for (int64_t way = 0; way < padded_; ++way) {
      mean_scales_[way] = inverse_norm(mean_lengths_[way]);
    }
  }

  const R* centre_row(int64_t query) {
    R* centred = centred_;
    const R *values = read_row(rows_[query], dim_, centred), *centre = saved_.centre;
#pragma omp simd
    for (int64_t i = 0; i < dim_; ++i) centred[i] = values[i] - centre[i];
    std::fill(centred + dim_, centred + width_, R{0});
    return centred;
  }

  // Writes q.p for each class, where `measure` needs it, and returns |q|^2.
  R multiply(int64_t query, R* products) {
    if constexpr (kExpanded) {
      store(products + padded_ - kLanes, Floats{});
      const float* lane =
          reinterpret_cast<float*>(product_.products(query / kLanes)) + query % kLanes;
      FASTPROTO_UNROLL
      for (int64_t way = 0; way < ways_; ++way) products[way] = lane[way * kLanes];
      return product_.lengths(query / kLanes)[query % kLanes];
    } else {
      const R *q = centre_row(query), *mean = saved_.means;
      std::fill_n(products, padded_, R{0});
      for (int64_t way = 0; batch_.metric == Metric::cosine && way < ways_; ++way, mean += width_) {
        products[way] = sum_terms<R>(width_, [&](int64_t i) { return q[i] * mean[i]; });
      }
      return sum_terms<R>(width_, [&](int64_t i) { return q[i] * q[i]; });
    }
  }

  // Turns a query's products into the values whose negatives, over the temperature, are its logits.
  void measure(int64_t query, R length, R* values) {
    const R *sizes = mean_lengths_, *scales = mean_scales_;
    if (batch_.metric == Metric::cosine) {
      const R scale = -inverse_norm(length);
      for_each_class(padded_, [&](int32_t way) {
        values[way] = scales[way] == 0 ? kInfinity : values[way] * scale * scales[way];
      });
      return;
    }
    // The expanded form loses the digits of a distance that is small beside the lengths.
    R* slack = weights_;
    for_each_class(padded_, [&](int32_t way) {
      values[way] = sizes[way] - 2 * values[way];
      slack[way] = 32 * (length + values[way]) - (length + sizes[way]);
    });
    if (!kExpanded || least_of(slack, padded_) < 0) {
      const R *q = centre_row(query), *mean = saved_.means;
      auto term = [&](int64_t i) { return (q[i] - mean[i]) * (q[i] - mean[i]); };
      for (int64_t way = 0; way < padded_; ++way, mean += width_) {
        const bool direct = kExpanded ? slack[way] < 0 : sizes[way] != kInfinity;
        values[way] = direct ? sum_terms<R>(width_, term) : length + values[way];
      }
    } else if (!batch_.is_loss() || batch_.metric == Metric::euclidean) {
      for_each_class(padded_, [&](int32_t way) { values[way] += length; });
    }
    if (batch_.metric == Metric::euclidean) {
      for_each_class(padded_, [&](int32_t way) { values[way] = std::sqrt(values[way]); });
    }
  }

  void write_logits(int64_t number, const R* values) {
    R* logits = output_ + (episode_ * batch_.query.table.rows + number) * ways_;
    const R shift = batch_.metric == Metric::cosine, weight = -coldness_;
    for (int64_t way = 0; way < ways_; ++way) logits[way] = (values[way] + shift) * weight;
  }

  void find_loss(int64_t number, const R* values) {
    const int64_t label = batch_.query.label(episode_, number);
    const R nearest = least_of(values, padded_);
    exponentiate(values, padded_, nearest, coldness_, weights_);
    const R mass = sum_of(weights_, padded_);
    saved_.nearest[number] = nearest;
    saved_.masses[number] = mass;
    saved_.losses[number] = (values[label] - nearest) * coldness_ + std::log(mass);
    // A tie, which takes a mass of 2, goes to the first class.
    saved_.correct[number] =
        values[label] == nearest &&
        (mass < 2 || std::find(values, values + label, nearest) == values + label);
  }

  const Batch& batch_;
  R* const output_;
  const int64_t dim_, width_, ways_, group_;
  const R coldness_;  // 1 / temperature
  int64_t episode_ = -1;
  Saved<R> saved_;
  GroupProduct<T> product_;
  Buffer<const T*> rows_;  // this group's, then the next one's
  Buffer<R> centred_;
  const int64_t padded_;  // ways, in whole vectors
  Buffer<R> mean_lengths_, mean_scales_, weights_;
};

// Sums in the queries' order, so the threads do not change the result.
template <class R>
inline void reduce_losses(const Batch& batch, int64_t counted, R* output, R* accuracy) {
  const Saved<R> saved(batch, 0);
  const int64_t queries = batch.episodes * batch.query.table.rows;
  const double divisor = *saved.counted = std::max<int64_t>(counted, 1);
  if (batch.mode == Mode::losses) {
    std::copy_n(saved.losses, queries, output);
  } else {
    const double total = sum_terms<double>(queries, [&](int64_t i) { return saved.losses[i]; });
    *output = batch.mode == Mode::mean ? total / divisor : total;
  }
  if (accuracy)
    *accuracy = sum_terms<double>(queries, [&](int64_t i) { return saved.correct[i]; }) / divisor;
}

template <class T>
inline void forward_as(const Batch& batch, void* output, void* accuracy, int threads) {
  using R = Real<T>;
  const std::vector<int64_t> counts = count_supports(batch);
  prefer_huge_pages(batch.saved, batch.layout.totals * sizeof(R));
  for (int64_t episode = 0; episode < batch.episodes; ++episode) {
    std::copy_n(&counts[episode * batch.ways], batch.ways, Saved<R>(batch, episode).counts);
  }
  T* means = batch.mode == Mode::prototypes ? static_cast<T*>(output) : nullptr;
  const int64_t elements = batch.episodes * batch.support.table.rows * batch.support.table.dim;
  for_each_span(batch, elements < 32'768 ? 1 : threads, [&] { return Averager<T>(batch, means); });
  if (means) return;

  const RealQueries real(batch);
  const int64_t queries = batch.episodes * batch.query.table.rows;
  if (batch.is_loss()) {
    std::fill_n(Saved<R>(batch, 0).losses, 2 * queries, R{0});
  } else {
    prefer_huge_pages(output, queries * batch.ways * sizeof(R));
  }
  const int64_t group = GroupProduct<T>::rows_in_group(batch.query.table.dim, batch.ways);
  const int64_t groups = ceil_div(batch.query.table.rows, group);
  share_work(batch.episodes * groups, threads, [&](WorkQueue& queue) {
    QueryScorer<T> scorer(batch, static_cast<R*>(output));
    for (int64_t item, end; queue.take(item, end);) {
      for (; item < end; ++item) {
        const int64_t episode = item / groups, first = real.starts[episode] + item % groups * group;
        const int64_t left = real.starts[episode + 1] - first;
        if (left > 0) scorer.score(episode, &real.rows[first], left, item % groups == 0);
      }
    }
  });
  if (batch.is_loss()) {
    reduce_losses(batch, real.rows.size(), static_cast<R*>(output), static_cast<R*>(accuracy));
  }
}

inline void forward(const Batch& batch, void* output, void* accuracy, int threads) {
  with_element_type(batch.support.table.dtype, [&](auto element) {
    forward_as<decltype(element)>(batch, output, accuracy, threads_for(batch, threads));
  });
}
