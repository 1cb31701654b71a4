// The largest magnitude in a table: infinite or NaN if any element is.

// Without its sign bit a float orders like an integer, with infinity and then NaN on top.
template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 8, int64_t,
                                  std::conditional_t<sizeof(T) == 4, int32_t, int16_t>>;

template <class T>
inline BitsOf<T> peak_bits(const T* values, int64_t count, BitsOf<T> peak) {
  for (int64_t i = 0; i < count; ++i) {
    const BitsOf<T> size = load<BitsOf<T>>(values + i) & std::numeric_limits<BitsOf<T>>::max();
    peak = size > peak ? size : peak;
  }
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
