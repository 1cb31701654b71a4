// The rows as a head sees them at one shot count: z_i = s_i (x_i + e_i t), where t is a shift, e_i
// is 1 for the rows that take it, and s_i may normalise. They are never written out, because
//   z_i . z_j = s_i s_j (x_i . x_j + e_i h_j + h_i e_j),  with h_i = x_i . t + e_i |t|^2 / 2,
// so all the shot counts share one set of products.

// 1 / |z| from its square, or 0 where that is lost in the rounding of terms as large as `size`.
FASTPROTO_INLINE Floats inverse_length(Floats square, Floats size) {
  return where(square > size * 1e-6f + 1e-30f, 1 / square_root(square));
}

class View {
 public:
  View(const ScoreJob& job, const Episode& episode, Products& products)
      : ways(job.ways), episode(episode), products(products) {}

  // Starts from the episode's first `count` rows, as they are.
  void take(int64_t count) {
    all = {0, count}, queries = {0, episode.queries()}, supports = {queries.end, count};
    is_shifted_ = false;
    for (PackRow* row : {&s_, &e_, &h_, &lengths_, &along_}) row->resize(count);
    scaled_.resize(ways, vectors_in(count));
    for (int64_t v = 0; v < vectors_in(count); ++v) {
      s_[v] = where(lanes_within(all, v), splat(1));
      lengths_[v] = products.lengths()[v];
    }
  }

  // Adds t = a * mean(supports) + b * mean(queries) to the rows of `moved`.
  void shift(Range moved, float a, float b) {
    const int64_t vectors = vectors_in(all.end);
    Floats *mixes = scaled_[0], *e = &e_[0], *h = &h_[0];
    for (int64_t v = 0; v < vectors; ++v) {
      mixes[v] = where(lanes_within(supports, v), splat(a / supports.size())) +
                 where(lanes_within(queries, v), splat(b / queries.size()));
    }
    products.of_mixes(scaled_, 1, b == 0 ? supports : all, all.end, h_.matrix());
    shift_length_ = sum_over(vectors, [&](int64_t v) { return mixes[v] * h[v]; });
    for (int64_t v = 0; v < vectors; ++v) {
      e[v] = where(lanes_within(moved, v), splat(1));
      along_[v] = h[v] + e[v] * shift_length_;
      h[v] += e[v] * (shift_length_ / 2);
      lengths_[v] += 2 * e[v] * h[v];
    }
    is_shifted_ = true;
  }

  // L2, after a shift. A row of zeros stays so.
  void normalise() {
    for (int64_t v = 0; v < vectors_in(all.end); ++v) {
      s_[v] *= inverse_lengths(v);
      lengths_[v] = where(s_[v] > 0, splat(1));
    }
  }

  // out[k][j] = (the sum of mixes[k][i] z_i over the i in `from`) . z_j, for j below `to`.
  // The mixes are zero outside `from`.
  void multiply(const PackMatrix& mixes, Range from, int64_t to, const PackMatrix& out) {
    if (!is_shifted_) return products.of_mixes(mixes, ways, from, to, out);
    const Floats *s = &s_[0], *e = &e_[0], *h = &h_[0];
    const int64_t depth = vectors_in(from.end), vectors = vectors_in(to);
    for (int64_t k = 0; k < ways; ++k) {
      const Floats* mix = mixes[k];
      Floats* scaled = scaled_[k];
      for (int64_t v = 0; v < depth; ++v) scaled[v] = mix[v] * s[v];
    }
    products.of_mixes(scaled_, ways, from, to, out);
    for (int64_t k = 0; k < ways; ++k) {
      Floats *scaled = scaled_[k], *row = out[k];
      const float of_h = sum_over(depth, [&](int64_t v) { return scaled[v] * e[v]; });
      const float of_e = sum_over(depth, [&](int64_t v) { return scaled[v] * h[v]; });
      for (int64_t v = 0; v < vectors; ++v) row[v] = s[v] * (row[v] + of_h * h[v] + of_e * e[v]);
    }
  }

  const Floats* lengths() const { return &lengths_[0]; }    // |z|^2
  const Floats* along_shift() const { return &along_[0]; }  // (x + e t) . t
  Floats inverse_lengths(int64_t v) const {
    return inverse_length(lengths_[v], products.lengths()[v] + e_[v] * shift_length_);
  }

  const int64_t ways;
  const Episode& episode;
  Products& products;
  Range all, queries, supports;

 private:
  bool is_shifted_ = false;
  float shift_length_ = 0;  // |t|^2
  PackRow s_, e_, h_, lengths_, along_;
  PackMatrix scaled_;  // mixes times s
};
