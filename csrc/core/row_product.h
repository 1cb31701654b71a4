// GroupProduct's products without its packing: dot products along the rows, centred as they load.
//
// That spares a pass over the queries and the padding of the last panel, and lets the first tile
// overlap its multiply-adds with the rows' arrival.

// Lane i of the result is the sum of sums[i].
FASTPROTO_INLINE Floats sum_each(const Floats* sums) {
  Floats quads[kQuads];
  FASTPROTO_UNROLL
  for (int j = 0; j < kQuads; ++j) {
    quads[j] = fold_quads({sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]});
  }
  transpose_quads(quads);
  FASTPROTO_UNROLL
  for (int j = 1; j < kQuads; ++j) quads[0] += quads[j];
  return quads[0];
}

template <class T>
class RowProduct {
 public:
  RowProduct(int64_t dim, int64_t columns)
      : dim_(dim),
        columns_(columns),
        vectors_(ceil_div(dim, kLanes)),
        depth_(ceil_div(vectors_, ceil_div(vectors_, kDepth))),
        tiles_(ceil_div(columns, kWidth)),
        products_(columns) {}

  // Whether this beats packing for `count` rows. Each tile centres them again, so many do not.
  bool pays(int64_t count) const {
    return count <= kLanes && vectors_ >= 6 &&
           (tiles_ <= 2 || (count <= kLanes / 2 && vectors_ >= 16));
  }

  // As GroupProduct::multiply, for the first `count` rows of one panel.
  void multiply(const T* const* rows, int64_t count, const Real<T>* centre,
                const Floats* prototypes, int64_t stride, const T* const* upcoming, int64_t ahead) {
    touch_pages(upcoming, ahead, dim_);
    std::fill_n(&products_[0], columns_, Floats{});
    lengths_ = Floats{};
    const int64_t share = ceil_div(ahead, tiles_ * ceil_div(count, kRows));
    for (int64_t begin = 0; begin < vectors_; begin += depth_) {
      Pass pass{rows,
                count,
                centre,
                stride,
                begin,
                std::min(begin + depth_, vectors_),
                {{upcoming, ahead, begin * kLanes}, share}};
      // Tiles are evened out, as a narrow one has too few accumulators to hide their latency.
      for (int64_t tile = 0, column = 0; tile < tiles_; ++tile) {
        const int64_t width = (columns_ - column) / (tiles_ - tile);
        const Floats* first = prototypes + column * stride;
        tile ? add_tile<false>(pass, first, width, products_ + column)
             : add_tile<true>(pass, first, width, products_);
        column += width;
      }
    }
  }

  Floats* products(int64_t) const { return products_; }
  Floats lengths(int64_t) const { return lengths_; }

 private:
  static constexpr int kRows = kRegisters / 8, kWidth = 5;
  static constexpr int64_t kDepth = 2560 / sizeof(Floats);  // a tile stays in the first cache

  // The vectors begin..end of a panel's rows.
  struct Pass {
    const T* const* rows;
    int64_t count;
    const Real<T>* centre;
    int64_t stride, begin, end;
    Prefetcher<T> prefetcher;
  };

  // totals[c] += rows . prototype c, and with kMeasure, lengths_ += rows . rows.
  template <bool kMeasure, int kColumns = kWidth>
  FASTPROTO_OUTLINE void add_tile(Pass& pass, const Floats* tile, int64_t width, Floats* totals) {
    if constexpr (kColumns > 1) {
      if (width < kColumns) return add_tile<kMeasure, kColumns - 1>(pass, tile, width, totals);
    }
    constexpr int kSums = kColumns + kMeasure;
    const Real<T>* centre = pass.centre;
    const int64_t stride = pass.stride, whole = std::min(pass.end, dim_ / kLanes);
    Floats finished[kSums][kLanes];
    for (int first = 0; first < kLanes; first += kRows) {
      Floats sums[kSums][kRows] = {};
      const T* rows[kRows];
      std::copy_n(pass.rows + first, kRows, rows);
      auto add = [&](int64_t at, auto reader) __attribute__((always_inline)) {
        Floats values[kRows];
        FASTPROTO_UNROLL
        for (int i = 0; i < kRows; ++i) {
          values[i] = reader.centred(rows[i], centre);
          if constexpr (kMeasure) sums[kColumns][i] += values[i] * values[i];
        }
        FASTPROTO_UNROLL
        for (int c = 0; c < kColumns; ++c) {
          const Floats column = in_register(tile[c * stride + at]);
          FASTPROTO_UNROLL
          for (int i = 0; i < kRows; ++i) sums[c][i] += values[i] * column;
        }
      };
      if (first < pass.count) {
        constexpr int kLine = 16 / kLanes;  // vectors of floats in a cache line
        const Lookahead<T> ahead = pass.prefetcher.next();
        int64_t at = pass.begin;
        for (; at + kLine <= whole; at += kLine) {
          for (int64_t i = 0; i < ahead.count; ++i) __builtin_prefetch(ahead.rows[i] + at * kLanes);
          FASTPROTO_UNROLL
          for (int i = 0; i < kLine; ++i) add(at + i, WholeVector{(at + i) * kLanes});
        }
        for (; at < whole; ++at) add(at, WholeVector{at * kLanes});
        if (whole < pass.end) add(whole, LastVector{dim_});
      }
      FASTPROTO_UNROLL
      for (int c = 0; c < kSums; ++c) {
        FASTPROTO_UNROLL
        for (int i = 0; i < kRows; ++i) finished[c][first + i] = sums[c][i];
      }
    }
    FASTPROTO_UNROLL
    for (int c = 0; c < kColumns; ++c) totals[c] += sum_each(finished[c]);
    if constexpr (kMeasure) lengths_ += sum_each(finished[kColumns]);
  }

  // Keeps the compiler from loading a value again for each multiply-add that uses it.
  static FASTPROTO_INLINE Floats in_register(Floats value) {
#if defined(__x86_64__)
    asm("" : "+v"(value));
#endif
    return value;
  }

  const int64_t dim_, columns_;
  const int64_t vectors_, depth_;  // in a row, and in one pass
  const int64_t tiles_;
  Buffer<Floats> products_;
  Floats lengths_;
};
