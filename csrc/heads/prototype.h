// `prototype`: minus the squared distance to each way's mean.

// Writes the products [ways, columns] with the sum of each way's supports, and its squared length.
template <class R>
FASTPROTO_OUTLINE void sum_by_way(const Episode<R>& episode, Matrix<R> sums, R* lengths) {
  const int64_t *labels = episode.labels, supports = episode.supports, columns = episode.columns();
  copy_matrix(episode.products, sums, episode.ways, columns);
  for (int64_t i = episode.ways; i < supports; ++i) {
    add_row(episode.products[i], columns, R{1}, sums[labels[i]]);
  }
  std::fill_n(lengths, episode.ways, R{});
  for (int64_t i = 0; i < supports; ++i) lengths[labels[i]] += sums[labels[i]][episode.offset + i];
}

template <class R>
class Prototype : public Stage<R> {
 public:
  explicit Prototype(Capacity most) : lengths_(most.ways) {}

  bool run(Episode<R>& episode) override {
    const Matrix<R> sums = episode.logits;
    const int64_t ways = episode.ways, offset = episode.offset;
    sum_by_way(episode, sums, lengths_.data());
    for (int64_t way = 0; way < ways; ++way) {
      const R share = 1 / episode.counts[way], length = lengths_[way] * share * share;
      for (int64_t at = 0; at < offset; at += kPack<R>) {
        sums.pack(way, at) =
            2 * share * sums.pack(way, at) - length - pack_at(episode.lengths + at);
      }
    }
    const R support_noise = episode.support_noise();
    for (int64_t at = 0; at < offset; at += kPack<R>) {
      pack_at(episode.errors + at) = 4 * (pack_at(episode.noise + at) + support_noise);
    }
    return true;
  }

 private:
  std::vector<R> lengths_;  // of each way's sum, squared
};
