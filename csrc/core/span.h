// Products and mixtures of each episode's rows in float64, widened within the cache.

constexpr int kSide = kRegisters == 32 ? 4 : 3;  // of a square tile of products

// Rows in float64, padded with zeros to whole tiles and whole vectors.
class WideRows {
 public:
  WideRows(int64_t rows, int64_t dim)
      : dim(dim),
        width(round_up(dim, 16)),
        stride(width + 8),
        data_(round_up(rows, kSide) * stride) {
    std::fill_n(&data_[0], round_up(rows, kSide) * stride, 0.0);
  }

  double* row(int64_t number) const { return data_ + number * stride; }

  template <class T>
  void widen(const SpanJob& job, int64_t episode, Real<T>* scratch) {
    for (int64_t i = 0; i < job.rows; ++i) {
      std::copy_n(read_row(job.table.row<T>(episode * job.rows + i), dim, scratch), dim, row(i));
    }
  }

  const int64_t dim, width, stride;  // the odd stride keeps rows off each other's cache sets

 private:
  Buffer<double> data_;
};

// products[i][j] = (row i of `left`) . (row j of `right`), for kSide rows of each.
FASTPROTO_INLINE void dot_tile(const double* left, const double* right, int64_t stride,
                               int64_t width, double (&products)[kSide][kSide]) {
  Doubles sums[kSide][kSide] = {};
  for (const double* end = left + width; left < end; left += kLanes / 2, right += kLanes / 2) {
    Doubles columns[kSide];
    FASTPROTO_UNROLL
    for (int j = 0; j < kSide; ++j) columns[j] = load<Doubles>(right + j * stride);
    FASTPROTO_UNROLL
    for (int i = 0; i < kSide; ++i) {
      const Doubles values = load<Doubles>(left + i * stride);
      FASTPROTO_UNROLL
      for (int j = 0; j < kSide; ++j) sums[i][j] += values * columns[j];
    }
  }
  FASTPROTO_UNROLL
  for (int i = 0; i < kSide * kSide; ++i) {
    products[i / kSide][i % kSide] = sum_lanes(sums[i / kSide][i % kSide]);
  }
}

// Calls work(episode, supports, spare) with each episode's supports, and room for `count` rows.
template <class Work>
inline void for_each_episode(const SpanJob& job, int threads, Work work) {
  with_element_type(job.table.dtype, [&](auto element) {
    using T = decltype(element);
    share_work(job.episodes, threads, [&](WorkQueue& queue) {
      WideRows supports(job.rows, job.table.dim), spare(job.count, job.table.dim);
      Buffer<Real<T>> scratch(supports.width);
      for (int64_t episode, end; queue.take(episode, end);) {
        for (; episode < end; ++episode) {
          supports.widen<T>(job, episode, scratch);
          work(episode, supports, spare);
        }
      }
    });
  });
}

// output [episodes, rows, count] = the supports times `given` [episodes, count, dim], transposed.
// With nothing given it is the supports' Gram matrix.
inline void multiply_supports(const SpanJob& job, int threads) {
  for_each_episode(job, threads, [&](int64_t episode, WideRows& supports, WideRows& given) {
    const int64_t dim = supports.dim, rows = job.rows, columns = job.given ? job.count : rows;
    for (int64_t i = 0; i < job.count; ++i) {
      std::copy_n(job.given + (episode * job.count + i) * dim, dim, given.row(i));
    }
    double *output = job.output + episode * rows * columns, tile[kSide][kSide];
    for (int64_t top = 0; top < rows; top += kSide) {
      for (int64_t left = 0; left < (job.given ? columns : top + 1); left += kSide) {
        dot_tile(supports.row(top), (job.given ? given : supports).row(left), supports.stride,
                 supports.width, tile);
        for (int64_t i = top; i < std::min(top + kSide, rows); ++i) {
          for (int64_t j = left; j < std::min(left + kSide, columns); ++j) {
            output[i * columns + j] = tile[i - top][j - left];
            if (!job.given) output[j * columns + i] = tile[i - top][j - left];
          }
        }
      }
    }
  });
}

// output [episodes, count, dim] = `given` [episodes, count, rows] times the supports.
inline void mix_supports(const SpanJob& job, int threads) {
  for_each_episode(job, threads, [&](int64_t episode, WideRows& supports, WideRows& mixed) {
    const int64_t first = episode * job.count;
    combine<false, double>({job.given + first * job.rows, job.rows, 1},
                           {supports.row(0), supports.stride}, job.rows,
                           {mixed.row(0), mixed.stride}, job.count, supports.width);
    for (int64_t i = 0; i < job.count; ++i) {
      std::copy_n(mixed.row(i), mixed.dim, job.output + (first + i) * mixed.dim);
    }
  });
}
