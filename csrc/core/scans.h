// Single passes over a table.

// Without its sign bit a float orders like an integer, with infinity and then NaN on top.
template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 8, int64_t,
                                  std::conditional_t<sizeof(T) == 4, int32_t, int16_t>>;

template <class T>
inline BitsOf<T> peak_bits(const T* values, int64_t count, BitsOf<T> peak) {
  auto larger = [&](BitsOf<T> known, int64_t i) {
    const BitsOf<T> size = load<BitsOf<T>>(values + i) & std::numeric_limits<BitsOf<T>>::max();
    return size > known ? size : known;
  };
  // One core draws more from memory along several streams than along one.
  constexpr int kStreams = 4;
  const int64_t part = count / kStreams;
  for (int64_t i = 0; i < part; ++i) {
    FASTPROTO_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) peak = larger(peak, stream * part + i);
  }
  for (int64_t i = kStreams * part; i < count; ++i) peak = larger(peak, i);
  return peak;
}

template <class T>
inline double from_bits(BitsOf<T> bits) {
  if constexpr (std::is_floating_point_v<T>) {
    return load<T>(&bits);
  } else {
    const T padded[kLanes] = {load<T>(&bits)};
    return widen(padded)[0];
  }
}

// Infinite or NaN if any element is.
inline double peak_magnitude(const Table& table, int threads) {
  return with_element_type(table.dtype, [&](auto element) {
    using T = decltype(element);
    BitsOf<T> peak = 0;
    std::mutex peak_lock;
    share_work(table.rows, threads, [&](WorkQueue& queue) {
      BitsOf<T> mine = 0;
      for (int64_t row, end; queue.take(row, end);) {
        const int64_t run = table.stride == table.dim ? end - row : 1;
        for (; row < end; row += run) mine = peak_bits(table.row<T>(row), run * table.dim, mine);
      }
      std::lock_guard<std::mutex> hold(peak_lock);
      peak = std::max(peak, mine);
    });
    return from_bits<T>(peak);
  });
}

// sums[classes[row]] += row, in float64. Threads take channels, so each adds the rows in order.
inline void add_class_sums(const Table& table, const int64_t* classes, double* sums, int threads) {
  const int64_t length = round_up(ceil_div(table.dim, threads), 64);
  with_element_type(table.dtype, [&](auto element) {
    share_work(ceil_div(table.dim, length), threads, [&](WorkQueue& queue) {
      for (int64_t span, end; queue.take(span, end);) {
        const int64_t begin = span * length, count = std::min(end * length, table.dim) - begin;
        for (int64_t row = 0; row < table.rows; ++row) {
          add_exactly(table.row<decltype(element)>(row) + begin, count,
                      sums + classes[row] * table.dim + begin);
        }
      }
    });
  });
}

// hashes[row] = the sum over channels of the float32 bits times the channel's multiplier.
inline void hash_rows(const Table& table, const uint32_t* multipliers, uint64_t* hashes,
                      int threads) {
  with_element_type(table.dtype, [&](auto element) {
    using T = decltype(element);
    share_work(table.rows, threads, [&](WorkQueue& queue) {
      const int64_t dim = table.dim;
      Buffer<Real<T>> scratch(round_up(dim, kLanes));
      for (int64_t row, end; queue.take(row, end);) {
        for (; row < end; ++row) {
          const Real<T>* values = read_row(table.row<T>(row), dim, &scratch[0]);
          uint64_t hash = 0;
          for (int64_t channel = 0; channel < dim; ++channel) {
            const float value = values[channel];
            hash += uint64_t{load<uint32_t>(&value)} * multipliers[channel];
          }
          hashes[row] = hash;
        }
      }
    });
  });
}
