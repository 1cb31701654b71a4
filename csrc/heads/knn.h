// `knn`: the votes of the k nearest supports.

template <class R>
class NearestNeighbours : public Stage<R> {
 public:
  NearestNeighbours(Capacity most, int64_t k)
      : k_(k), distances_(most.supports), nearest_(k + 1), borderline_(most.ways) {}

  bool run(Episode<R>& episode) override {
    const R support_noise = episode.support_noise();
    for (int64_t at = 0; at < episode.offset; at += kPack<R>) {
      rank(episode, at);
      vote(episode, at, 4 * (pack_at(episode.noise + at) + support_noise));
    }
    return true;
  }

 private:
  // Keeps a pack of queries' k + 1 least squared distances in order, less their own lengths.
  FASTPROTO_INLINE void rank(const Episode<R>& episode, int64_t at) {
    const Matrix<R> products = episode.products;
    const R* lengths = episode.lengths + episode.offset;
    Pack<R>*distances = distances_, *nearest = nearest_;
    std::fill_n(nearest, k_ + 1, filled(R{kInfinity}));
    for (int64_t i = 0, k = k_, supports = episode.supports; i < supports; ++i) {
      Pack<R> distance = distances[i] = lengths[i] - 2 * products.pack(i, at);
      for (int64_t place = 0; place <= k; ++place) {
        const Pack<R> holder = nearest[place];
        nearest[place] = min(holder, distance), distance = max(holder, distance);
      }
    }
  }

  // Rounding may have swapped the supports within `error` of the last place. That is harmless if
  // they are all of one way, which then takes the votes that are left.
  FASTPROTO_INLINE void vote(Episode<R>& episode, int64_t at, Pack<R> error) {
    const Matrix<R> votes = episode.logits;
    const Pack<R> zero = {}, one = filled(R{1});
    const Pack<R> inside = nearest_[k_] - error, outside = nearest_[k_ - 1] + error;
    const int64_t* labels = episode.labels;
    Pack<R>*borderline = borderline_, left = filled(R(k_)), contenders = {};
    for (int64_t way = 0; way < episode.ways; ++way) votes.pack(way, at) = borderline[way] = zero;
    for (int64_t i = 0, supports = episode.supports; i < supports; ++i) {
      const Pack<R> distance = distances_[i];
      votes.pack(labels[i], at) += distance < inside ? one : zero;
      borderline[labels[i]] =
          (distance < inside) | (distance > outside) ? borderline[labels[i]] : one;
    }
    for (int64_t way = 0; way < episode.ways; ++way) {
      left -= votes.pack(way, at), contenders += borderline[way];
    }
    for (int64_t way = 0; way < episode.ways; ++way) votes.pack(way, at) += left * borderline[way];
    pack_at(episode.errors + at) = contenders > 1 ? filled(R{kInfinity}) : zero;
  }

  const int64_t k_;
  Buffer<Pack<R>> distances_, nearest_;
  Buffer<Pack<R>> borderline_;  // 1 for each way that has such a support
};
