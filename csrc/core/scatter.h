// The scatter of rows about their classes' centres: the work of a covariance.
//
// A block of residuals is laid out in panels of channels. Each pair of panels makes one tile of the
// lower triangle, summed over the block in the centres' type and then added in float64. Threads
// take tiles, so they do not change the order of any sum.

template <class T, class R>
class Scatterer {
  // The odd stride keeps a panel's rows off each other's cache sets.
  static constexpr int64_t kWidth = 256 / sizeof(R), kStride = kWidth + 64 / sizeof(R);
  static constexpr int64_t kPass = 96, kBlock = 8 * kPass;  // rows; a pass stays in the first cache

 public:
  explicit Scatterer(const ScatterJob& job)
      : job_(job),
        dim_(job.table.dim),
        block_(std::min(kBlock, job.table.rows)),
        panels_(ceil_div(dim_, kWidth)),
        residuals_(panels_ * block_ * kStride) {}

  void add(int threads) {
    for (int64_t first = 0; first < job_.table.rows; first += block_) {
      const int64_t count = std::min(block_, job_.table.rows - first);
      share_work(count, threads, [&](WorkQueue& queue) {
        for (int64_t i, end; queue.take(i, end);) {
          for (; i < end; ++i) write_residual(first + i, residuals_ + i * kStride);
        }
      });
      share_work(panels_ * panels_, threads, [&](WorkQueue& queue) {
        for (int64_t tile, end; queue.take(tile, end);) {
          for (; tile < end; ++tile) {
            const int64_t down = panels_ - 1 - tile / panels_, across = tile % panels_;
            if (across <= down) add_tile(down, across, count);
          }
        }
      });
    }
  }

 private:
  int64_t channels_in(int64_t panel) const { return std::min(kWidth, dim_ - panel * kWidth); }

  void write_residual(int64_t number, R* to) const {
    const int64_t label = job_.classes ? job_.classes[number] : 0;
    const R* centre = static_cast<const R*>(job_.centres) + label * dim_;
    const R scale = job_.scales ? static_cast<const R*>(job_.scales)[label] : 1;
    const T* row = job_.table.row<T>(number);
    for (int64_t panel = 0; panel < panels_; ++panel) {
      const int64_t count = channels_in(panel);
      Real<T> scratch[kWidth];
      const Real<T>* values = read_row(row, count, scratch);
#pragma omp simd
      for (int64_t c = 0; c < count; ++c) to[c] = (values[c] - centre[c]) * scale;
      std::fill(to + count, to + kWidth, R{0});
      row += kWidth, centre += kWidth, to += block_ * kStride;
    }
  }

  void add_tile(int64_t down, int64_t across, int64_t count) const {
    const int64_t rows = channels_in(down), columns = channels_in(across);
    R *left = residuals_ + down * block_ * kStride, *right = residuals_ + across * block_ * kStride;
    alignas(64) R tile[kWidth * kWidth] = {};
    for (int64_t first = 0; first < count; first += kPass) {
      combine<true, R>({left + first * kStride, 1, kStride}, {right + first * kStride, kStride},
                       std::min(kPass, count - first), {tile, kWidth}, rows, round_up(columns, 16));
    }
    double* total = job_.total + (down * dim_ + across) * kWidth;
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) total[i * dim_ + j] += tile[i * kWidth + j];
    }
  }

  const ScatterJob& job_;
  const int64_t dim_, block_, panels_;
  Buffer<R> residuals_;  // [panels, block, kStride]
};

inline void add_scatter(const ScatterJob& job, int threads) {
  with_element_type(job.table.dtype, [&](auto element) {
    using T = decltype(element);
    job.is_wide ? Scatterer<T, double>(job).add(threads) : Scatterer<T, Real<T>>(job).add(threads);
  });
}
