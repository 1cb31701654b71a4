// Centroids as mixes of the rows, and the one loop that moves them:
//   w_k = anchor_k mean_k + the sum of mixes[k][i] z_i over the free rows,
// where mean_k is the mean of class k's supports. A head that weighs all of a class's supports
// alike leaves only the queries free, and its steps never touch the supports.

class Centroids {
 public:
  explicit Centroids(View& view) : view_(view), ways_(view.ways), classes_(view.ways) {}

  // Puts each centroid at its supports' mean.
  void start(Range free) {
    const int64_t all = vectors_in(view_.all.end);
    free_ = free, vectors_ = vectors_in(free.end);
    for (PackMatrix* matrix : {&means_, &mean_products_, &mixes_, &products_}) {
      matrix->resize(ways_, all);
    }
    const std::vector<int64_t>& labels = view_.episode.supports.labels;
    for (int64_t k = 0; k < ways_; ++k) {
      classes_[k] = {0, 1};
      std::fill_n(means_[k], all, Floats{});
      std::fill_n(mixes_[k], all, Floats{});
    }
    const auto [first, end] = view_.supports;
    for (int64_t i = 0; i < end - first; ++i) ++classes_[labels[i]].shots;
    for (int64_t i = 0; i < end - first; ++i) {
      means_.scalars(labels[i])[first + i] = 1 / shots(labels[i]);
    }
    view_.multiply(means_, view_.supports, end, mean_products_);
    for (int64_t k = 0; k < ways_; ++k) {
      classes_[k].length = classes_[k].mean_length =
          sum_over(all, [&](int64_t v) { return means_[k][v] * mean_products_[k][v]; });
      std::copy_n(mean_products_[k], vectors_, products_[k]);
      if (free.end < end) continue;
      // Free supports get no anchor, which could grow against their mixes and cancel them.
      classes_[k].anchor = 0;
      std::copy_n(means_[k], all, mixes_[k]);
    }
  }

  // w_k <- keep w_k + of_mean mean_k + of_rows (the sum of weights[k][i] z_i)
  struct Step {
    float keep, of_mean, of_rows;
  };

  // Takes the Step that rule(k) gives for each class. `weights` are zero outside the free rows.
  template <class Rule>
  FASTPROTO_INLINE void move(const PackMatrix& weights, Rule rule) {
    const int64_t vectors = vectors_;
    for (int64_t k = 0; k < ways_; ++k) {
      const auto [keep, of_mean, of_rows] = rule(k);
      Floats *mix = mixes_[k], *weight = weights[k];
      for (int64_t v = 0; v < vectors; ++v) mix[v] = keep * mix[v] + of_rows * weight[v];
      classes_[k].anchor = keep * classes_[k].anchor + of_mean;
    }
    view_.multiply(mixes_, free_, free_.end, products_);
    for (int64_t k = 0; k < ways_; ++k) {
      Floats *mix = mixes_[k], *products = products_[k], *of_mean = mean_products_[k];
      const float anchor = classes_[k].anchor;
      const float rest = sum_over(vectors, [&](int64_t v) {
        products[v] += anchor * of_mean[v];
        return mix[v] * (products[v] + anchor * of_mean[v]);
      });
      classes_[k].length = anchor * anchor * classes_[k].mean_length + rest;
    }
  }

  // Moves `rate` of the way to the mean of each class's supports and its weighted queries.
  void pool(const PackMatrix& weights, float rate = 1) {
    move(weights, [&](int64_t k) {
      const float mass = shots(k) + sum_over(vectors_, [&](int64_t v) { return weights[k][v]; });
      return Step{1 - rate, rate * shots(k) / mass, rate / mass};
    });
  }

  // out[k][i] = -scale |z_i - w_k|^2 for the free rows
  void closeness(float scale, const PackMatrix& out) const {
    const Floats* lengths = view_.lengths();
    for (int64_t k = 0, vectors = vectors_; k < ways_; ++k) {
      Floats *products = products_[k], *row = out[k];
      const float length = classes_[k].length;
      for (int64_t v = 0; v < vectors; ++v) {
        row[v] = scale * (2 * products[v] - length - lengths[v]);
      }
    }
  }

  // out[k][i] = z_i . w_k / |w_k| for the free rows
  void project(const PackMatrix& out) const {
    for (int64_t k = 0; k < ways_; ++k) {
      const Floats inverse = inverse_length(splat(classes_[k].length), splat(1e-6f));
      for (int64_t v = 0; v < vectors_; ++v) out[k][v] = products_[k][v] * inverse;
    }
  }

  // w_k . a, from each row's product with a, where all the rows are free
  float product_with(int64_t k, const Floats* row_products) const {
    return sum_over(vectors_, [&](int64_t v) { return mixes_[k][v] * row_products[v]; });
  }

  // The largest length of a mix, which multiplies the rounding error of its products.
  float longest_mix() const {
    float longest = 0;
    for (int64_t k = 0; k < ways_; ++k) {
      const float square =
          sum_over(vectors_, [&](int64_t v) { return mixes_[k][v] * mixes_[k][v]; });
      longest = std::max(longest, square);
    }
    return std::sqrt(longest);
  }

  float shots(int64_t k) const { return classes_[k].shots; }
  const PackMatrix& means() const { return means_; }  // as mixes: the one-hot labels over the shots

 private:
  struct Class {
    float shots, anchor;
    float length, mean_length;  // |w|^2 and |mean|^2
  };

  View& view_;
  const int64_t ways_;
  Range free_;
  int64_t vectors_ = 0;  // of the free rows
  std::vector<Class> classes_;
  PackMatrix means_, mixes_;             // [ways, rows]
  PackMatrix mean_products_, products_;  // of each with the rows
};
