// Matrices of float32 that are indexed by whole vectors, and loops over their rows.

FASTPROTO_INLINE int64_t vectors_in(int64_t count) { return ceil_div(count, kLanes); }

// Scratch memory that grows to the largest episode that it meets.
class PackMatrix {
 public:
  // Discards the contents.
  void resize(int64_t rows, int64_t vectors) {
    // An odd number of cache lines to a row spreads each column over all the sets of the cache.
    constexpr int64_t kPerLine = 64 / sizeof(Floats);
    stride_ = (ceil_div(vectors, kPerLine) | 1) * kPerLine;
    if (rows * stride_ > capacity_) data_ = buffer_.emplace(capacity_ = rows * stride_);
  }

  int64_t stride() const { return stride_; }
  Floats* operator[](int64_t row) const { return data_ + row * stride_; }
  float* scalars(int64_t row) const { return reinterpret_cast<float*>((*this)[row]); }
  Matrix<float> view() const { return {scalars(0), stride_ * kLanes}; }

 private:
  std::optional<Buffer<Floats>> buffer_;
  Floats* data_ = nullptr;
  int64_t stride_ = 0, capacity_ = 0;
};

// The same, of one row.
class PackRow {
 public:
  void resize(int64_t count) { row_.resize(1, vectors_in(count)); }
  void assign(int64_t count, float value) {
    resize(count);
    std::fill_n(row_[0], vectors_in(count), splat(value));
  }

  Floats& operator[](int64_t v) const { return row_[0][v]; }
  float* scalars() const { return row_.scalars(0); }
  const PackMatrix& matrix() const { return row_; }

 private:
  PackMatrix row_;
};

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Which lanes of a row's vector `v` lie within `range`.
FASTPROTO_INLINE Ints lanes_within(Range range, int64_t v) {
  const Ints places = lane_numbers() + int32_t(v * kLanes);
  return (places >= int32_t(range.begin)) & (places < int32_t(range.end));
}

FASTPROTO_INLINE Floats where(Ints mask, Floats x) { return Floats(mask & Ints(x)); }

// The sum over all lanes of term(v), for v below `vectors`.
template <class Term>
FASTPROTO_INLINE float sum_over(int64_t vectors, Term term) {
  Floats sum = {};
  for (int64_t v = 0; v < vectors; ++v) sum += term(v);
  return sum_lanes(sum);
}

// A product of exactly kRows rows, in tiles as wide as the registers allow.
template <int kRows, int kPacks = std::min(6, (kRegisters - 1) / (kRows + 1))>
FASTPROTO_OUTLINE void multiply_few(Strided<float> left, Matrix<float> right, Matrix<float> out,
                                    int64_t terms, int64_t vectors) {
  for (; vectors >= kPacks; vectors -= kPacks) {
    update_tile<Update::assign, kRows, kPacks>(left, right, terms, out);
    right.data += kPacks * kLanes, out.data += kPacks * kLanes;
  }
  if constexpr (kPacks > 1) multiply_few<kRows, kPacks - 1>(left, right, out, terms, vectors);
}

// out[k] = the sum of weights[k][i] * rows[i] over the i in `terms`, for k below `count`.
inline void mix(const PackMatrix& weights, int64_t count, Range terms, const PackMatrix& rows,
                int64_t columns, const PackMatrix& out) {
  const Strided<float> left = weights.view().plain().from(0, terms.begin);
  const Matrix<float> right = rows.view().from(terms.begin, 0);
  // One shift, and the usual five ways, would leave the general tiles part empty.
  if (count == 1)
    return multiply_few<1>(left, right, out.view(), terms.size(), vectors_in(columns));
  if (count == 5)
    return multiply_few<5>(left, right, out.view(), terms.size(), vectors_in(columns));
  multiply(left, right, out.view(), count, terms.size(), columns);
}
