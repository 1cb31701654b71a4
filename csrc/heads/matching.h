// `matching`: the log of each way's share of a softmax over the products with unit supports. The
// softmax's denominator is left out, since it is common to all ways.

template <class R>
class Matching : public Stage<R> {
 public:
  Matching(Capacity most, R scale)
      : scale_(scale), peaks_(most.ways, most.queries), masses_(most.ways, most.queries) {}

  bool run(Episode<R>& episode) override {
    const R *lengths = episode.lengths, *noise = episode.noise;
    const int64_t offset = episode.offset, first = episode.first_new_support();
    if (!first) {
      std::fill_n(peaks_.data, episode.ways * peaks_.stride, -R{kInfinity});
      clear_matrix<R>(masses_, episode.ways);
      unit_noise_ = 0;
    }
    for (int64_t i = first; i < episode.supports; ++i) {
      const R length = std::max(lengths[offset + i], R(1e-24));
      unit_noise_ += std::max(noise[offset + i] / length - unit_noise_, R{0});  // keeps a NaN
      attend(episode.products[i], scale_ / std::sqrt(length), episode.labels[i], offset);
    }
    for (int64_t at = 0; at < offset; at += kPack<R>) {
      for (int64_t way = 0; way < episode.ways; ++way) {
        episode.logits.pack(way, at) = peaks_.pack(way, at) + log(masses_.pack(way, at));
      }
      const Pack<R> own = pack_at(noise + at) + unit_noise_ * abs(pack_at(lengths + at));
      pack_at(episode.errors + at) = 3 * (scale_ * square_root(unit_noise_ * own) + kRounding<R>);
    }
    return true;
  }

  Pack<R> novelty(const Episode<R>& episode, int64_t at) override {
    const Pack<R> shift = Stage<R>::novelty(episode, at);
    Pack<R> mass = {};
    for (int64_t way = 0; way < episode.ways; ++way) {
      mass += exp_nonpositive(episode.logits.pack(way, at) + shift);
    }
    return log(mass);
  }

 private:
  // Adds a support to its way's running log-sum-exp.
  FASTPROTO_INLINE void attend(const R* products, R scale, int64_t way, int64_t queries) {
    R *peaks = peaks_[way], *masses = masses_[way];
    for (int64_t at = 0; at < queries; at += kPack<R>) {
      const Pack<R> score = scale * pack_at(products + at), peak = pack_at(peaks + at);
      const Pack<R> ratio = exp_nonpositive(-abs(score - peak)), mass = pack_at(masses + at);
      pack_at(masses + at) = score > peak ? mass * ratio + 1 : mass + ratio;
      pack_at(peaks + at) = max(peak, score);
    }
  }

  const R scale_;
  OwnedMatrix<R> peaks_,
      masses_;        // each way's largest score, and its sum of exponentials over that
  R unit_noise_ = 0;  // the most of any support, once it has unit length
};
