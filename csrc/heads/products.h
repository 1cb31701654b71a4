// Products of gathered rows of any element type, in float32 or float64, about a common centre.

using Row = const void*;  // of a table

inline Row row_of(const Table& table, int64_t index) {
  return with_element_type(
      table.dtype, [&](auto element) -> Row { return table.row<decltype(element)>(index); });
}

// One thread's buffers. Some rows are held, and others are multiplied by them as they are read.
template <class R>
class RowProducts {
 public:
  // For rows of the type and width of `table`, of which up to `most` are held.
  RowProducts(const Table& table, int64_t most)
      : dtype_(table.dtype),
        dim_(table.dim),
        held_(most, dim_),
        wide_(kIsNarrow ? 0 : kStrip, dim_),
        centre_(dim_),
        narrow_centre_(dim_),
        scratch_(round_up(dim_, kLanes)),
        panel_(kIsNarrow ? kMaxDepth * kLanes : dim_, kIsNarrow ? 1 : kStrip),
        totals_(most) {
    centre_on(nullptr, 0);
  }

  // Later rows are taken less the mean of these. With none, the centre is the origin.
  void centre_on(const Row* rows, int64_t count) {
    std::fill_n(&centre_[0], dim_, 0.0);
    with_element_type(dtype_, [&](auto element) {
      using T = decltype(element);
      for (int64_t i = 0; i < count; ++i) {
        add_exactly(static_cast<const T*>(rows[i]), dim_, centre_);
      }
    });
    const double weight = 1.0 / std::max<int64_t>(count, 1);
    for (int64_t at = 0; at < dim_; ++at) narrow_centre_[at] = centre_[at] *= weight;
  }

  // Rows to prefetch, in order, under the products that follow. The list must outlive them.
  void expect(const Row* rows, int64_t count) { upcoming_ = rows, ahead_ = count; }

  // Holds `rows`, and writes their whole Gram matrix [count, count].
  void hold(const Row* rows, int64_t count, Matrix<R> gram) {
    with_element_type(dtype_, [&](auto element) {
      using T = decltype(element);
      for (int64_t i = 0; i < count; ++i) read_centred(static_cast<const T*>(rows[i]), held_[i]);
      // In float32 a short strip costs as much as a whole one, so it takes the fewest terms.
      const int64_t shortfall = kIsNarrow ? round_up(count, kStrip) - count : 0;
      for (int64_t first = 0, end = kStrip - shortfall; first < count; first = end, end += kStrip) {
        const int64_t last = std::min(end, count);
        multiply_strip<T>(held_, last, rows + first, last - first, gram.from(0, first), nullptr);
      }
    });
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t j = 0; j < i; ++j) gram[i][j] = gram[j][i];
    }
  }

  // Holds `rows`, and writes only their squared lengths.
  void hold(const Row* rows, int64_t count, R* lengths) {
    with_element_type(dtype_, [&](auto element) {
      for (int64_t i = 0; i < count; ++i) {
        read_centred(static_cast<const decltype(element)*>(rows[i]), held_[i]);
        lengths[i] = dot(held_[i], held_[i], dim_);
      }
    });
  }

  // The centred rows [count, dim], with zeros up to a whole pack.
  Matrix<R> held() const { return held_; }

  // Writes the products [terms, count] of `left` with `rows`, and the rows' squared lengths.
  // `left` is laid out as `held()` is: those rows, or mixes of them.
  void multiply_rows(Matrix<R> left, int64_t terms, const Row* rows, int64_t count, Matrix<R> out,
                     R* lengths) {
    with_element_type(dtype_, [&](auto element) {
      for (int64_t first = 0; first < count; first += kStrip) {
        multiply_strip<decltype(element)>(left, terms, rows + first,
                                          std::min(kStrip, count - first), out.from(0, first),
                                          lengths + first);
      }
    });
  }

 private:
  static constexpr bool kIsNarrow = std::is_same_v<R, float>;
  static constexpr int64_t kStrip = kIsNarrow ? kLanes : kTilePacks * kPack<R>;  // rows at once

  template <class T>
  const Real<T>* centre() const {
    if constexpr (std::is_same_v<T, double>) {
      return centre_;
    } else {
      return narrow_centre_;
    }
  }

  template <class T>
  FASTPROTO_OUTLINE void read_centred(const T* row, R* to) {
    if constexpr (kIsNarrow) {
      const Real<T>* origin = centre<T>();
      for_each_vector(dim_, 0, ceil_div(dim_, kLanes), [&](int64_t at, auto reader) {
        pack_at(to + at * kLanes) = reader.centred(row, origin);
      });
    } else {
      const Real<T>* values = read_row(row, dim_, reinterpret_cast<Real<T>*>(&scratch_[0]));
      for (int64_t at = 0; at < dim_; ++at) to[at] = values[at] - centre_[at];
    }
  }

  template <class T>
  void multiply_strip(Matrix<R> left, int64_t terms, const Row* rows, int64_t count, Matrix<R> out,
                      R* lengths) {
    const T* strip[kStrip];
    for (int64_t i = 0; i < kStrip; ++i) strip[i] = static_cast<const T*>(rows[i < count ? i : 0]);
    if constexpr (kIsNarrow) {
      multiply_narrow(left, terms, strip, out, lengths);
    } else {
      multiply_wide(left, terms, strip, count, out, lengths);
    }
  }

  template <class T>
  void multiply_narrow(Matrix<R> left, int64_t terms, const T* const* strip, Matrix<R> out,
                       R* lengths) {
    const int64_t vectors = ceil_div(dim_, kLanes);
    const int64_t ahead = std::min(std::clamp<int64_t>(terms / 3, kLanes, 2 * kLanes), ahead_);
    const int64_t depth = ceil_div(vectors, ceil_div(vectors, kMaxDepth));
    const T* upcoming[2 * kLanes];
    for (int64_t i = 0; i < ahead; ++i, --ahead_) upcoming[i] = static_cast<const T*>(*upcoming_++);
    touch_pages(upcoming, ahead, dim_);
    std::fill_n(&totals_[0], terms, Floats{});
    Floats squares = {}, *panel = &panel_.pack(0, 0);
    for (int64_t begin = 0; begin < vectors; begin += depth) {
      const int64_t end = std::min(begin + depth, vectors);
      squares += pack_panel(strip, centre<T>(), dim_, begin, end, panel);
      Prefetcher<T> prefetcher{{upcoming, ahead, begin * kLanes},
                               ceil_div(ahead, ceil_div(terms, kTileWidth))};
      multiply_panel(panel, &left.pack(0, begin * kLanes), terms, left.stride / kLanes, end - begin,
                     prefetcher, &totals_[0]);
    }
    for (int64_t term = 0; term < terms; ++term) store(out[term], totals_[term]);
    if (lengths) pack_at(lengths) = squares;
  }

  template <class T>
  void multiply_wide(Matrix<R> left, int64_t terms, const T* const* strip, int64_t count,
                     Matrix<R> out, R* lengths) {
    for (int64_t i = 0; i < count; ++i) {
      read_centred(strip[i], wide_[i]);
      if (lengths) lengths[i] = dot(wide_[i], wide_[i], dim_);
    }
    const Matrix<R> rows = wide_, panel = panel_;
    for (int64_t first = 0; first < count; first += kPack<R>) {
      for (int64_t at = 0, dim = dim_; at < dim; ++at) {
        Pack<R> column = {};
        FASTPROTO_UNROLL
        for (int lane = 0; lane < kPack<R>; ++lane) column[lane] = rows[first + lane][at];
        panel.pack(at, first) = column;
      }
    }
    multiply<R>(left.plain(), panel_, out, terms, dim_, count);
  }

  const Dtype dtype_;
  const int64_t dim_;
  OwnedMatrix<R> held_, wide_;  // the latter is a strip of rows, for float64
  Buffer<double> centre_;
  Buffer<float> narrow_centre_, scratch_;
  OwnedMatrix<R> panel_;  // a strip of rows: in quads for float32, and transposed for float64
  Buffer<Floats> totals_;
  const Row* upcoming_ = nullptr;
  int64_t ahead_ = 0;
};
