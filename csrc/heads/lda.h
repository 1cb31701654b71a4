// `episode-lda`. With the centred class means H, the directions are (W + l)^-1 H times the
// eigenvectors of H^T (W + l)^-1 H.

template <class R>
class Lda : public Stage<R> {
 public:
  Lda(Capacity most, R shrinkage)
      : shrinkage_(shrinkage),
        discriminants_(most),
        axes_(most.ways, most.ways),
        overlaps_(most.ways, most.ways),
        directions_(most.supports, most.ways),
        coordinates_(most.ways, most.columns()),
        values_(most.ways),
        sizes_(most.ways) {}

  bool run(Episode<R>& episode) override {
    const int64_t supports = episode.supports, ways = episode.ways, count = ways - 1;
    if (!discriminants_.solve(episode, shrinkage_, true)) return false;
    const Matrix<R> mixes = discriminants_.mixes;
    multiply<R>(discriminants_.to_means.transposed(), mixes, axes_, ways, supports, ways);
    if (!eigenvectors<R>(axes_, ways, values_.data())) return false;
    // The centred means are linearly dependent, so one eigenvalue is zero. The last takes its
    // place.
    const int64_t zero = std::min_element(values_.begin(), values_.end()) - values_.begin();
    values_[zero] = values_[count];
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t j = 0; j < ways; ++j) overlaps_[j][i] = axes_[i == zero ? count : i][j];
    }
    multiply<R>(mixes.plain(), overlaps_, directions_, supports, ways, count);
    episode.project(directions_.transposed(), count, coordinates_);
    multiply<R>(coordinates_.from(0, episode.offset).plain(), directions_, overlaps_, count,
                supports, count);

    R mix = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t lane = i % kPack<R>;
      sizes_[i] = std::sqrt(column_squares<R>(directions_, supports, i - lane)[lane]);
      mix = std::max(mix, sizes_[i] * sizes_[i] / overlaps_[i][i]);
      scale_row(coordinates_[i], episode.columns(), 1 / std::sqrt(overlaps_[i][i]));
    }
    const auto [least, most] = std::minmax_element(values_.begin(), values_.end() - 1);
    const R turn = eigenvector_error(count, episode.support_noise(), *most);
    adopt_coordinates<R>(episode, coordinates_, mix, turn, discriminants_.gain());
    return *least > R(1e-9) * *most;
  }

 private:
  // Rounding turns two eigenvectors into each other by its size over their eigenvalues' gap. That
  // changes distances only as far as their directions differ in length or are not orthogonal.
  R eigenvector_error(int64_t count, R noise, R largest) const {
    R total = 0;
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t j = 0; j < i; ++j) {
        const R a = overlaps_[i][i], b = overlaps_[j][j];
        const R skew =
            (std::abs(a - b) + 2 * std::abs(overlaps_[i][j])) / std::sqrt(a) / std::sqrt(b);
        const R angle =
            (noise * sizes_[i] * sizes_[j] + kRounding<R> * largest) / (values_[i] - values_[j]);
        total += angle * angle * skew * skew;
      }
    }
    return std::sqrt(total / count);
  }

  const R shrinkage_;
  Discriminants<R> discriminants_;
  OwnedMatrix<R> axes_, overlaps_;           // [ways, ways]
  OwnedMatrix<R> directions_, coordinates_;  // [supports, ways - 1] and [ways - 1, columns]
  std::vector<R> values_, sizes_;            // of the eigenvalues, and of the directions as mixes
};
