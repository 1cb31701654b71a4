// Gradients, in one pass over the queries. For every metric, with q and p centred,
//   dq_i = a_i q_i + sum_j A_ij p_j        dp_j = b_j p_j + sum_i A_ij q_i

// One thread's buffers, and the steps from the output's gradient to the inputs'.
template <class T>
class Differentiator {
  using R = Real<T>;
  // Queries and channels taken at a time. The odd stride keeps rows off each other's cache sets.
  static constexpr int64_t kChunk = 24, kChannels = 512 / sizeof(R), kStride = kChannels + 16;

 public:
  Differentiator(const Batch& batch, const Gradients& wanted, const RealQueries& real)
      : batch_(batch),
        wanted_(wanted),
        real_(real),
        dim_(batch.support.table.dim),
        width_(batch.layout.width),
        ways_(batch.ways),
        queries_(batch.query.table.rows),
        coldness_(1 / batch.temperature),
        saved_(batch, 0),
        padded_(round_up(ways_, kLanes)),
        couplings_(kChunk * padded_),
        terms_(padded_),
        mean_weights_(padded_),
        mean_scales_(padded_),
        centred_(kChunk * kStride),
        mean_gradients_(ways_ * width_) {}

  void operator()(Span span) {
    saved_ = Saved<R>(batch_, span.episode);
    if (batch_.mode == Mode::prototypes) {
      read_mean_gradients(span);
    } else {
      pass_over_queries(span);
    }
    if (wanted_.support) {
      spread_to_supports(batch_, span, &mean_gradients_[0], width_,
                         static_cast<T*>(wanted_.support));
    }
  }

 private:
  void read_mean_gradients(Span span) {
    const T* given =
        static_cast<const T*>(wanted_.output) + span.episode * ways_ * dim_ + span.begin;
    for (int64_t way = 0; way < ways_; ++way) {
      R* to = mean_gradients_ + way * width_;
      std::memmove(to, read_row(given + way * dim_, span.count, to), span.count * sizeof(R));
    }
  }

  void pass_over_queries(Span span) {
    const int64_t padded = round_up(span.count, 16);
    const int64_t begin = real_.starts[span.episode], end = real_.starts[span.episode + 1];
    std::fill_n(&mean_weights_[0], padded_, R{0});
    std::fill_n(&mean_scales_[0], padded_, R{0});
    for (int64_t way = 0; way < ways_; ++way) {
      std::fill_n(mean_gradients_ + way * width_, padded, R{0});
      if (begin < end) mean_scales_[way] = inverse_norm(saved_.mean_lengths[way]);
    }
    for (int64_t row = 0; end - begin < queries_ && row < queries_; ++row) {
      if (batch_.query.label(span.episode, row) != kPadding) continue;
      if (wanted_.query) std::fill_n(query_gradient(span, row), span.count, T{});
    }
    for (int64_t first = begin; first < end; first += kChunk) {
      const int64_t count = std::min(kChunk, end - first), *numbers = &real_.rows[first];
      // Step by step over the chunk, so that one query's latency hides behind the next one's work.
      for (int64_t i = 0; i < count; ++i) {
        find_slopes(span.episode, numbers[i], couplings_ + i * padded_);
      }
      for (int64_t i = 0; i < count; ++i) {
        query_weights_[i] = find_couplings(span, numbers[i], couplings_ + i * padded_);
      }
      for (int64_t at = 0; at < span.count; at += kChannels) {
        multiply({span.episode, span.begin + at, std::min(kChannels, span.count - at)}, at, numbers,
                 count);
      }
    }
    for (int64_t way = 0; way < ways_; ++way) {
      const R weight = mean_weights_[way], *mean = saved_.means + way * width_ + span.begin;
      R* gradient = mean_gradients_ + way * width_;
      for (int64_t i = 0; i < padded; ++i) gradient[i] += weight * mean[i];
    }
  }

  // Writes the gradient with respect to a query's logits, over the temperature.
  void find_slopes(int64_t episode, int64_t number, R* slopes) {
    const R *given = static_cast<const R*>(wanted_.output), *scales = mean_scales_;
    const int64_t place = episode * queries_ + number;
    if (!batch_.is_loss()) {
      given += place * ways_;
      std::fill_n(slopes + padded_ - kLanes, kLanes, R{0});
      for (int64_t way = 0; way < ways_; ++way) {
        const R slope = given[way] * coldness_;
        slopes[way] = scales[way] != 0 ? slope : 0;
      }
      return;
    }
    const R upstream = batch_.mode == Mode::losses ? given[place]
                       : batch_.mode == Mode::mean ? *given / *saved_.counted
                                                   : *given;
    const R weight = upstream * coldness_ / saved_.masses[number];
    const int32_t label = batch_.query.label(episode, number);
    exponentiate(saved_.values + number * padded_, padded_, saved_.nearest[number], coldness_,
                 slopes);
    for_each_class(padded_, [&](int32_t way) {
      const R slope = slopes[way] * weight;
      slopes[way] = ((scales[way] != 0) & (way != label)) ? slope : 0;
    });
    // P - 1 as minus the sum of the others, which keeps its digits when P is near 1.
    if (label >= 0 && label < ways_) slopes[label] = -sum_of(slopes, padded_);
  }

  // Turns the slopes into A_i, adds to b, and returns a_i.
  R find_couplings(Span span, int64_t number, R* couplings) {
    const R *values = saved_.values + number * padded_, *scales = mean_scales_;
    const R length = saved_.lengths[number];
    const bool cosine = batch_.metric == Metric::cosine;
    R* terms = terms_;
    auto weigh_values = [&](R shift) {
      for_each_class(padded_, [&](int32_t way) {
        const R term = couplings[way] * (values[way] + shift);
        terms[way] = scales[way] != 0 ? term : 0;
      });
      return sum_of(terms, padded_);
    };
    if (wanted_.temperature && span.begin == 0) {
      static_cast<R*>(wanted_.temperature)[span.episode * queries_ + number] =
          coldness_ * weigh_values(batch_.is_loss() ? -saved_.nearest[number] : cosine);
    }
    R* mean_weights = mean_weights_;
    if (cosine) {
      const R scale = inverse_norm(length), pull = weigh_values(0);
      for_each_class(padded_, [&](int32_t way) {
        mean_weights[way] += terms[way] * scales[way] * scales[way];
        couplings[way] *= scale * scales[way];
      });
      return pull * scale * scale;
    }
    if (batch_.metric == Metric::euclidean) {
      // A distance within rounding of zero has no direction, and gets the subgradient 0.
      const R least = 4 * std::numeric_limits<R>::epsilon() * std::sqrt(length);
      for_each_class(padded_, [&](int32_t way) {
        const R coupling = couplings[way] / values[way];
        mean_weights[way] -= couplings[way] = values[way] <= least ? 0 : coupling;
      });
    } else {
      for_each_class(padded_, [&](int32_t way) { mean_weights[way] -= couplings[way] *= 2; });
    }
    return has_self_term() ? -sum_of(couplings, padded_) : 0;
  }

  // A softmax's gradients sum to zero, and with them a, if the distance is squared.
  bool has_self_term() const { return !batch_.is_loss() || batch_.metric != Metric::sqeuclidean; }

  // Both products, for a chunk of queries and a block of channels that begins `at` into the span.
  void multiply(Span block, int64_t at, const int64_t* numbers, int64_t count) {
    const int64_t padded = round_up(block.count, 16);
    const R* centre = saved_.centre + block.begin;
    for (int64_t i = 0; (wanted_.support || has_self_term()) && i < count; ++i) {
      R* centred = centred_ + i * kStride;
      const T* row = batch_.query.row<T>(block.episode, numbers[i]) + block.begin;
      const R* values = read_row(row, block.count, centred);
#pragma omp simd
      for (int64_t c = 0; c < block.count; ++c) centred[c] = values[c] - centre[c];
      for (int64_t c = block.count; c < padded; ++c) centred[c] = 0;
    }
    if (wanted_.support) {
      combine<true, R>({couplings_, 1, padded_}, {centred_, kStride}, count,
                       {mean_gradients_ + at, width_}, ways_, padded);
    }
    if (!wanted_.query) return;

    const Coefficients<R> couplings{couplings_, padded_, 1};
    const Block<R> means{saved_.means + block.begin, width_};
    if constexpr (std::is_same_v<T, R>) {
      if (!has_self_term() && padded == block.count &&
          numbers[count - 1] - numbers[0] == count - 1) {
        return combine<false>(couplings, means, ways_, {query_gradient(block, numbers[0]), dim_},
                              count, padded);
      }
    }
    if (has_self_term()) {
      for (int64_t i = 0; i < count; ++i) {
        R *centred = centred_ + i * kStride, weight = query_weights_[i];
        for (int64_t c = 0; c < padded; ++c) centred[c] *= weight;
      }
      combine<true>(couplings, means, ways_, {centred_, kStride}, count, padded);
    } else {
      combine<false>(couplings, means, ways_, {centred_, kStride}, count, padded);
    }
    for (int64_t i = 0; i < count; ++i) {
      write_row(centred_ + i * kStride, block.count, query_gradient(block, numbers[i]));
    }
  }

  T* query_gradient(Span span, int64_t number) const {
    return static_cast<T*>(wanted_.query) + (span.episode * queries_ + number) * dim_ + span.begin;
  }

  const Batch& batch_;
  const Gradients& wanted_;
  const RealQueries& real_;
  const int64_t dim_, width_, ways_, queries_;
  const R coldness_;  // 1 / temperature
  Saved<R> saved_;
  R query_weights_[kChunk];  // a
  const int64_t padded_;     // ways, in whole vectors
  Buffer<R> couplings_;      // A [kChunk, padded]
  Buffer<R> terms_;
  Buffer<R> mean_weights_;  // b
  Buffer<R> mean_scales_;   // 1 / |p|, and zero for a class with no support
  Buffer<R> centred_, mean_gradients_;
};

inline void backward(const Batch& batch, const Gradients& wanted, int threads) {
  with_element_type(batch.support.table.dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t bytes_a_row = batch.episodes * batch.support.table.dim * sizeof(T);
    prefer_huge_pages(wanted.support, batch.support.table.rows * bytes_a_row);
    prefer_huge_pages(wanted.query, batch.query.table.rows * bytes_a_row);
    const RealQueries real(batch);
    for_each_span(batch, threads_for(batch, threads),
                  [&] { return Differentiator<T>(batch, wanted, real); });
  });
}
