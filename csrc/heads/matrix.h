// Small matrices of R, which is float or double, and arithmetic on packs of either.

// One vector register of R.
template <class R>
constexpr int kPack = sizeof(Floats) / sizeof(R);
template <class R>
using Pack = Vector<R, kPack<R>>;

// Below this, digits are lost to underflow.
template <class R>
constexpr R kUnderflow = 128 * std::numeric_limits<R>::min();

// The pack that starts at `values`, which is on a pack's boundary.
template <class R>
FASTPROTO_INLINE Pack<R>& pack_at(R* values) {
  return *reinterpret_cast<Pack<R>*>(values);
}
template <class R>
FASTPROTO_INLINE const Pack<R>& pack_at(const R* values) {
  return *reinterpret_cast<const Pack<R>*>(values);
}

template <class R>
FASTPROTO_INLINE Pack<R> filled(R value) {
  return value - Pack<R>{};
}

// `values`, which stand at column `first`, with zeros from column `end` on.
template <class R>
FASTPROTO_INLINE Pack<R> zero_from(int64_t end, int64_t first, Pack<R> values) {
  Pack<R> lanes = {};
  for (int lane = 0; lane < kPack<R>; ++lane) lanes[lane] = lane;
  return lanes < R(end - first) ? values : Pack<R>{};
}

FASTPROTO_INLINE Doubles min(Doubles a, Doubles b) { return a < b ? a : b; }
FASTPROTO_INLINE Doubles max(Doubles a, Doubles b) { return a > b ? a : b; }
FASTPROTO_INLINE Doubles abs(Doubles x) { return max(-x, x); }

FASTPROTO_INLINE float largest_lane(Floats x) { return -min_lanes(-x); }
FASTPROTO_INLINE double largest_lane(Doubles x) {
  for (int lane = 1; lane < kPack<double>; ++lane) x[0] = std::max(x[0], x[lane]);
  return x[0];
}

template <class V>
FASTPROTO_INLINE V square_root(V x) {
  V roots = {};
#pragma omp simd
  for (size_t lane = 0; lane < sizeof x / sizeof x[0]; ++lane) roots[lane] = std::sqrt(x[lane]);
  return roots;
}

// e^x for x <= 0, to about an ulp. It stops falling at e^-300, so its square is not subnormal.
FASTPROTO_INLINE Doubles exp_nonpositive(Doubles x) {
  using Bits = Vector<uint64_t, kPack<double>>;
  constexpr double kRounder = 0x1.8p52;  // adding it leaves the nearest integer in the low bits
  x = max(filled(-300.0), x);
  const Doubles rounded = x * 1.4426950408889634 + kRounder, power = rounded - kRounder;
  const Doubles r = x - power * 0x1.62e42feep-1 - power * 0x1.a39ef35793c76p-33;  // log 2, split
  double coefficient = 1 / 6227020800.0;  // Taylor's series, from 1 / 13! down
  Doubles series = filled(coefficient);
  FASTPROTO_UNROLL
  for (int order = 13; order > 1; --order) series = series * r + (coefficient *= order);
  return (series * r + 1) * Doubles((Bits(rounded) + 1023) << 52);
}

FASTPROTO_INLINE Doubles log(Doubles x) {
  for (int lane = 0; lane < kPack<double>; ++lane) x[lane] = std::log(x[lane]);
  return x;
}

// A matrix that is read one element at a time, so that any two strides will do.
template <class R>
struct Strided {
  const R* data;
  int64_t row_step, column_step;

  R operator()(int64_t row, int64_t column) const {
    return data[row * row_step + column * column_step];
  }
  Strided from(int64_t row, int64_t column) const {
    return {data + row * row_step + column * column_step, row_step, column_step};
  }
};

// A view of rows that are read and written in whole packs. The lanes past a row's last column
// may hold anything, even NaN.
template <class R>
struct Matrix {
  R* data;
  int64_t stride;

  R* operator[](int64_t row) const { return data + row * stride; }
  Pack<R>& pack(int64_t row, int64_t column) const { return pack_at(data + row * stride + column); }
  Matrix from(int64_t row, int64_t column) const { return {data + row * stride + column, stride}; }
  Strided<R> plain() const { return {data, stride, 1}; }
  Strided<R> transposed() const { return {data, 1, stride}; }
};

// A matrix that owns its memory, which starts as zeros.
template <class R>
class OwnedMatrix : public Matrix<R> {
 public:
  // An odd number of packs in a row keeps the rows off each other's cache sets.
  OwnedMatrix(int64_t rows, int64_t columns)
      : Matrix<R>{nullptr, (ceil_div(columns, kPack<R>) | 1) * kPack<R>},
        memory_(rows * this->stride) {
    this->data = memory_;
    std::fill_n(this->data, rows * this->stride, R{});
  }

 private:
  Buffer<R> memory_;
};

template <class R>
inline void copy_matrix(Matrix<R> from, Matrix<R> to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t at = 0; at < columns; at += kPack<R>) to.pack(row, at) = from.pack(row, at);
  }
}

template <class R>
FASTPROTO_INLINE R dot(const R* left, const R* right, int64_t count) {
  Pack<R> total = {}, other = {};  // two chains
  int64_t at = 0;
  for (; at + 2 * kPack<R> <= count; at += 2 * kPack<R>) {
    total += pack_at(left + at) * pack_at(right + at);
    other += pack_at(left + at + kPack<R>) * pack_at(right + at + kPack<R>);
  }
  if (at + kPack<R> <= count) other += pack_at(left + at) * pack_at(right + at), at += kPack<R>;
  if (at < count) total += zero_from<R>(count, at, pack_at(left + at) * pack_at(right + at));
  return sum_lanes(total + other);
}

// The sum of squares down each of a pack of columns.
template <class R>
FASTPROTO_INLINE Pack<R> column_squares(Matrix<R> matrix, int64_t rows, int64_t column) {
  Pack<R> even = {}, odd = {};  // two chains, taken in turn
  for (int64_t row = 0; row < rows; ++row) {
    const Pack<R> newest = even + matrix.pack(row, column) * matrix.pack(row, column);
    even = odd, odd = newest;
  }
  return even + odd;
}

// The length of the longest column, or more if its square underflows.
template <class R>
inline R longest_column(Matrix<R> matrix, int64_t rows, int64_t columns) {
  Pack<R> longest = {};
  for (int64_t at = 0; at < columns; at += kPack<R>) {
    longest = max(longest, zero_from<R>(columns, at, column_squares(matrix, rows, at)));
  }
  return std::sqrt(largest_lane(longest) + kUnderflow<R>);
}

template <class R>
FASTPROTO_INLINE void scale_row(R* row, int64_t count, R scale) {
  for (int64_t at = 0; at < count; at += kPack<R>) pack_at(row + at) *= scale;
}

// to += scale * from.
template <class R>
FASTPROTO_INLINE void add_row(const R* from, int64_t count, R scale, R* to) {
  for (int64_t at = 0; at < count; at += kPack<R>) pack_at(to + at) += scale * pack_at(from + at);
}

template <class R>
inline void clear_matrix(Matrix<R> matrix, int64_t rows) {
  std::fill_n(matrix.data, rows * matrix.stride, R{});
}
