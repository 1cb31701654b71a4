// `knn`: the votes of the k nearest supports, which are among the k nearest of each way.

template <class R>
class NearestNeighbours : public Stage<R> {
 public:
  NearestNeighbours(Capacity most, int64_t k)
      : k_(k),
        by_way_(most.ways * k, most.queries),
        nearest_(k + 1, kPack<R>),
        borderline_(most.ways) {}

  bool run(Episode<R>& episode) override {
    const int64_t offset = episode.offset, first = episode.first_new_support();
    if (!first) std::fill_n(by_way_.data, episode.ways * k_ * by_way_.stride, R{kInfinity});
    for (int64_t i = first; i < episode.supports; ++i) {
      const R length = episode.lengths[offset + i], *products = episode.products[i];
      const Matrix<R> list = by_way_.from(episode.labels[i] * k_, 0);
      for (int64_t at = 0; at < offset; at += kPack<R>) {
        insert(length - 2 * pack_at(products + at), list.from(0, at), k_);
      }
    }
    const R support_noise = episode.support_noise();
    for (int64_t at = 0; at < offset; at += kPack<R>) {
      vote(episode, at, 4 * (pack_at(episode.noise + at) + support_noise));
    }
    return true;
  }

  // The mean distance to the k nearest supports.
  Pack<R> novelty(const Episode<R>& episode, int64_t at) override {
    rank(episode.ways, at);
    Pack<R> total = {};
    for (int64_t place = 0; place < k_; ++place) {
      total += square_root(max(Pack<R>{}, nearest_.pack(place, 0) + pack_at(episode.lengths + at)));
    }
    return total / R(k_);
  }

 private:
  // Into an ascending list, one for each lane, whose last entry drops out.
  static FASTPROTO_INLINE void insert(Pack<R> distance, Matrix<R> list, int64_t length) {
    for (int64_t place = 0; place < length; ++place) {
      const Pack<R> holder = list.pack(place, 0);
      list.pack(place, 0) = min(holder, distance), distance = max(holder, distance);
    }
  }

  // Finds the k + 1 nearest of all ways, for a pack of queries.
  FASTPROTO_INLINE void rank(int64_t ways, int64_t at) {
    const Matrix<R> by_way = by_way_, nearest = nearest_;
    const int64_t k = k_;
    for (int64_t place = 0; place <= k; ++place) nearest.pack(place, 0) = filled(R{kInfinity});
    for (int64_t i = 0; i < ways * k; ++i) insert(by_way.pack(i, at), nearest, k + 1);
  }

  // Rounding may have swapped the supports within `error` of the last place. That is harmless if
  // they are all of one way, which then takes the votes that are left.
  FASTPROTO_INLINE void vote(Episode<R>& episode, int64_t at, Pack<R> error) {
    const Matrix<R> votes = episode.logits, by_way = by_way_, nearest = nearest_;
    const Pack<R> zero = {}, one = filled(R{1}), far = filled(R{kInfinity});
    const int64_t k = k_, ways = episode.ways;
    rank(ways, at);
    const Pack<R> inside = nearest.pack(k, 0) - error, outside = nearest.pack(k - 1, 0) + error;
    Pack<R>*borderline = borderline_, left = filled(R(k)), contenders = {};
    for (int64_t way = 0; way < ways; ++way) {
      Pack<R> sure = {}, unsure = {};
      for (int64_t i = way * k; i < (way + 1) * k; ++i) {
        const Pack<R> distance = by_way.pack(i, at);
        sure += distance < inside ? one : zero;
        unsure = ((distance < inside) | (distance > outside)) ? unsure : one;
      }
      left -= votes.pack(way, at) = sure, contenders += borderline[way] = unsure;
    }
    for (int64_t way = 0; way < ways; ++way) votes.pack(way, at) += left * borderline[way];
    pack_at(episode.errors + at) = ((contenders <= 1) & (error < far)) ? -one : far;
  }

  const int64_t k_;
  // Squared distances, less the query's own length: [ways * k, queries], and [k + 1] for a pack.
  OwnedMatrix<R> by_way_, nearest_;
  Buffer<Pack<R>> borderline_;  // 1 for each way that has such a support
};
