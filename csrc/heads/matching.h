// `matching`: the log of each way's share of a softmax over the products with unit supports.

template <class R>
class Matching : public Stage<R> {
 public:
  Matching(Capacity most, R scale) : scale_(scale), scales_(1, most.supports), masses_(most.ways) {}

  bool run(Episode<R>& episode) override {
    const R *lengths = episode.lengths, *noise = episode.noise;
    R* scales = scales_[0];
    R relative = 0;  // the noise of a unit support
    for (int64_t at = 0; at < episode.supports; at += kPack<R>) {
      pack_at(scales + at) = reciprocal_lengths(lengths + episode.offset + at);
    }
    for (int64_t i = 0; i < episode.supports; ++i) {
      relative = std::max(relative, noise[episode.offset + i] * scales[i] * scales[i]);
    }
    scale_row(scales, episode.supports, scale_);
    for (int64_t at = 0; at < episode.offset; at += kPack<R>) {
      attend(episode, at);
      const Pack<R> own = pack_at(noise + at) + relative * abs(pack_at(lengths + at));
      pack_at(episode.errors + at) = 2 * (scale_ * square_root(relative * own) + kRounding<R>);
    }
    return true;
  }

 private:
  // Each way's exponentials are taken over its own largest, so that none of its logits underflows.
  FASTPROTO_INLINE void attend(Episode<R>& episode, int64_t at) {
    const Matrix<R> products = episode.products, logits = episode.logits;
    const int64_t *labels = episode.labels, supports = episode.supports, ways = episode.ways;
    const R* scales = scales_[0];
    Pack<R>* masses = masses_;
    for (int64_t way = 0; way < ways; ++way) {
      logits.pack(way, at) = filled(-R{kInfinity}), masses[way] = Pack<R>{};
    }
    for (int64_t i = 0; i < supports; ++i) {
      Pack<R>& top = logits.pack(labels[i], at);
      top = max(top, scales[i] * products.pack(i, at));
    }
    for (int64_t i = 0; i < supports; ++i) {
      const Pack<R> below = scales[i] * products.pack(i, at) - logits.pack(labels[i], at);
      masses[labels[i]] += exp_nonpositive(min(Pack<R>{}, below));
    }
    for (int64_t way = 0; way < ways; ++way) logits.pack(way, at) += log(masses[way]);
  }

  const R scale_;
  OwnedMatrix<R> scales_;
  Buffer<Pack<R>> masses_;
};
