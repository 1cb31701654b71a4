// Matrices of whole vectors, and their product.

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

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

FASTPROTO_INLINE int64_t vectors_in(int64_t count) { return ceil_div(count, kLanes); }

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

// One block of out = weights @ rows.
struct MixBlock {
  const PackMatrix &weights, &rows, &out;
  Range depth;
  bool is_first;  // or else it adds to `out`
};

// Rows first.. of `out`, in tiles that fill the registers and then narrower ones.
template <int kHeight, int kWidth = std::min(6, (kRegisters - 1) / (kHeight + 1))>
FASTPROTO_OUTLINE void mix_tiles(const MixBlock& block, int64_t first, Range columns) {
  const int64_t stride = block.rows.stride();
  const float* weights[kHeight];
  for (int k = 0; k < kHeight; ++k) weights[k] = block.weights.scalars(first + k);
  for (; columns.size() >= kWidth; columns.begin += kWidth) {
    Floats sums[kHeight][kWidth] = {};
    const Floats* row = block.rows[block.depth.begin] + columns.begin;
    for (int64_t i = block.depth.begin, end = block.depth.end; i < end; ++i, row += stride) {
      Floats values[kWidth];
      FASTPROTO_UNROLL
      for (int v = 0; v < kWidth; ++v) values[v] = row[v];
      FASTPROTO_UNROLL
      for (int k = 0; k < kHeight; ++k) {
        FASTPROTO_UNROLL
        for (int v = 0; v < kWidth; ++v) sums[k][v] += weights[k][i] * values[v];
      }
    }
    FASTPROTO_UNROLL
    for (int k = 0; k < kHeight; ++k) {
      Floats* out = block.out[first + k] + columns.begin;
      FASTPROTO_UNROLL
      for (int v = 0; v < kWidth; ++v) out[v] = block.is_first ? sums[k][v] : out[v] + sums[k][v];
    }
  }
  if constexpr (kWidth > 1) {
    if (columns.size()) mix_tiles<kHeight, kWidth - 1>(block, first, columns);
  }
}

// out[k] = the sum of weights[k][i] * rows[i] over the i in `depth`, for k below `count`.
inline void mix(const PackMatrix& weights, int64_t count, Range depth, const PackMatrix& rows,
                int64_t vectors, const PackMatrix& out) {
#ifdef THEIRS
  return multiply(weights.view().plain().from(0, depth.begin), rows.view().from(depth.begin, 0),
                  out.view(), count, depth.size(), vectors * kLanes);
#endif
  // A block of `rows` stays in the second-level cache while every tile of weights passes over it.
  constexpr int64_t kDepth = 256, kColumns = 192 / kLanes;
  constexpr std::array kByHeight{mix_tiles<1>, mix_tiles<2>, mix_tiles<3>,
                                 mix_tiles<4>, mix_tiles<5>, mix_tiles<6>};
  const int64_t tiles = ceil_div(count, kByHeight.size());
  for (int64_t i = depth.begin; i < depth.end; i += kDepth) {
    const MixBlock block{
        weights, rows, out, {i, std::min(i + kDepth, depth.end)}, i == depth.begin};
    for (int64_t v = 0; v < vectors; v += kColumns) {
      for (int64_t tile = 0, first = 0; tile < tiles; ++tile) {
        const int64_t height = (count - first) / (tiles - tile);
        kByHeight[height - 1](block, first, {v, std::min(v + kColumns, vectors)});
        first += height;
      }
    }
  }
}
