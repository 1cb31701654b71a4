// Class means, and handing their gradients back to the supports.

// Channels begin..begin + count of one episode. Every channel's means and gradients stand alone, so
// threads can share an episode this way without changing a bit.
struct Span {
  int64_t episode, begin, count;
};

// Threads cost a few microseconds to wake, which a tiny batch would not win back.
inline int threads_for(const Batch& batch, int threads) {
  const int64_t rows = 4 * batch.support.table.rows + batch.query.table.rows * (batch.ways + 4);
  return batch.episodes * rows * (batch.support.table.dim + 32) < 200'000 ? 1 : threads;
}

// Calls work(span) over the whole batch, where `make_work()` sets up each thread's `work`.
template <class MakeWork>
inline void for_each_span(const Batch& batch, int threads, MakeWork make_work) {
  const int64_t dim = batch.support.table.dim;
  const int64_t length =
      round_up(ceil_div(dim, std::max<int64_t>(1, threads / batch.episodes)), 16);
  const int64_t spans = ceil_div(dim, length);
  share_work(batch.episodes * spans, threads, [&](WorkQueue& queue) {
    auto work = make_work();
    for (int64_t item, end; queue.take(item, end);) {
      for (; item < end; ++item) {
        const int64_t begin = item % spans * length;
        work(Span{item / spans, begin, std::min(length, dim - begin)});
      }
    }
  });
}

template <class T>
class Averager {
  using R = Real<T>;

 public:
  Averager(const Batch& batch, T* output)
      : batch_(batch), output_(output), width_(batch.layout.width), scratch_(4 * width_) {}

  void operator()(Span span) {
    const Saved<R> saved(batch_, span.episode);
    const int64_t count = span.count, padded = round_up(count, 16), ways = batch_.ways;
    R *centre = saved.centre + span.begin, *means = saved.means + span.begin;
    std::fill_n(centre, padded, R{0});
    if (batch_.mode != Mode::prototypes && batch_.metric != Metric::cosine) {
      find_centre(span, centre);
    }
    for (int64_t way = 0; way < ways; ++way) std::fill_n(means + way * width_, padded, R{0});
    for (int64_t row = 0; row < batch_.support.table.rows; ++row) {
      const int64_t label = batch_.support.label(span.episode, row);
      if (label == kPadding) continue;
      const R* values = read(span, row);
      R* sum = means + label * width_;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) sum[i] += values[i] - centre[i];
    }
    for (int64_t way = 0; way < ways; ++way, means += width_) {
      if (const R supports = saved.counts[way]; supports > 1) {
        for (int64_t i = 0; i < padded; ++i) means[i] /= supports;
      }
      if (!output_) continue;
      write_row(means, count,
                output_ + (span.episode * ways + way) * batch_.support.table.dim + span.begin);
    }
  }

 private:
  const R* read(Span span, int64_t row) {
    return read_row(batch_.support.row<T>(span.episode, row) + span.begin, span.count,
                    &scratch_[0]);
  }

  // The median of three means of five supports: close to the mean, yet safe from one outlier.
  void find_centre(Span span, R* centre) {
    const int64_t rows = batch_.support.table.rows, picks = std::min<int64_t>(rows, 15);
    R* sums = scratch_ + width_;
    for (int group = 0; group < 3; ++group) std::fill_n(sums + group * width_, span.count, R{0});
    int64_t taken = 0;
    for (int64_t pick = 0; pick < picks; ++pick) {
      const int64_t row = pick * rows / picks;
      if (batch_.support.label(span.episode, row) == kPadding) continue;
      const R* values = read(span, row);
      R* sum = sums + taken++ % 3 * width_;
      for (int64_t i = 0; i < span.count; ++i) sum[i] += values[i];
    }
    if (taken < 3) return void(std::copy_n(sums, span.count, centre));
    const R weights[] = {R{1} / ((taken + 2) / 3), R{1} / ((taken + 1) / 3), R{1} / (taken / 3)};
    const R *first = sums, *second = first + width_, *third = second + width_;
#pragma omp simd
    for (int64_t i = 0; i < span.count; ++i) {
      const R a = first[i] * weights[0], b = second[i] * weights[1], c = third[i] * weights[2];
      const R low = a < b ? a : b, high = a < b ? b : a, capped = c < high ? c : high;
      centre[i] = low < capped ? capped : low;
    }
  }

  const Batch& batch_;
  T* const output_;  // the means [episodes, ways, dim], if they are wanted
  const int64_t width_;
  Buffer<R> scratch_;
};

// Gives each support its class's gradient, `stride` apart, after dividing that by the class's size.
template <class T>
inline void spread_to_supports(const Batch& batch, Span span, Real<T>* by_class, int64_t stride,
                               T* output) {
  const int64_t rows = batch.support.table.rows, dim = batch.support.table.dim;
  const Real<T>* counts = Saved<Real<T>>(batch, span.episode).counts;
  for (int64_t way = 0; way < batch.ways; ++way) {
    if (const Real<T> supports = counts[way]; supports > 1) {
      for (int64_t i = 0; i < span.count; ++i) by_class[way * stride + i] /= supports;
    }
  }
  output += span.episode * rows * dim + span.begin;
  for (int64_t row = 0; row < rows; ++row, output += dim) {
    const int64_t label = batch.support.label(span.episode, row);
    // The range test also guards against labels that were changed after the forward pass.
    if (label < 0 || label >= batch.ways) {
      std::fill_n(output, span.count, T{});
    } else {
      write_row(by_class + label * stride, span.count, output);
    }
  }
}
