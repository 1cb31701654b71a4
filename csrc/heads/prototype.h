// `prototype`: minus the squared distance to each way's mean.

// The sum of each way's supports.
template <class R>
class WaySums {
 public:
  explicit WaySums(Capacity most) : lengths(most.ways), one_hot_(most.ways, most.supports) {}

  // Writes every row's products [ways, columns] with the sums, and finds `lengths`.
  FASTPROTO_OUTLINE void multiply_into(Episode<R>& episode, Matrix<R> out) {
    const int64_t *labels = episode.labels, supports = episode.supports, ways = episode.ways;
    if (episode.has_query_products()) {
      const int64_t columns = episode.columns();
      copy_matrix(episode.products, out, ways, columns);
      for (int64_t i = ways; i < supports; ++i) {
        add_row(episode.products[i], columns, R{1}, out[labels[i]]);
      }
    } else {
      clear_matrix<R>(one_hot_, ways);
      for (int64_t i = 0; i < supports; ++i) one_hot_[labels[i]][i] = 1;
      episode.project(one_hot_.plain(), ways, out);
    }
    std::fill(lengths.begin(), lengths.end(), R{});
    for (int64_t i = 0; i < supports; ++i) lengths[labels[i]] += out[labels[i]][episode.offset + i];
  }

  std::vector<R> lengths;  // squared

 private:
  OwnedMatrix<R> one_hot_;
};

template <class R>
class Prototype : public Stage<R> {
 public:
  explicit Prototype(Capacity most) : sums_(most) {}

  bool run(Episode<R>& episode) override {
    const Matrix<R> logits = episode.logits;
    sums_.multiply_into(episode, logits);
    for (int64_t way = 0; way < episode.ways; ++way) {
      const R share = 1 / episode.counts[way], length = sums_.lengths[way] * share * share;
      for (int64_t at = 0; at < episode.offset; at += kPack<R>) {
        const Pack<R> own = pack_at(episode.lengths + at);
        logits.pack(way, at) = 2 * share * logits.pack(way, at) - length - own;
      }
    }
    const R support_noise = episode.support_noise();
    for (int64_t at = 0; at < episode.offset; at += kPack<R>) {
      pack_at(episode.errors + at) = 4 * (pack_at(episode.noise + at) + support_noise);
    }
    return true;
  }

 private:
  WaySums<R> sums_;
};
