// `auto` is l2, whitening, l2 and a kernel head, with settings that it reads off the supports.
// fastproto/heads/auto.py is the specification.

// Its shrinkage rises from `least` by `factor` times the oracle approximating shrinkage.
template <class R>
class AutoWhiten : public Whiten<R> {
 public:
  AutoWhiten(Capacity most, R between, R least, R factor)
      : Whiten<R>(most, least, between), factor_(factor) {}

 private:
  R choose_shrinkage(const Episode<R>& episode) const override {
    const Contrasts<R>& scatter = this->contrasts_;
    R squares = 0;
    for (int64_t i = 0; i < scatter.count; ++i) {
      squares += dot(scatter.factor[i], scatter.factor[i], scatter.count);
    }
    const R peakedness = squares / (scatter.trace * scatter.trace);
    const R samples = episode.supports - episode.ways * (1 - this->between_) + 1;
    const R excess = samples * (peakedness - R{1} / episode.dim);
    return this->shrinkage_ + factor_ * (peakedness + 1) / std::max(excess, peakedness + 1);
  }

  const R factor_;
};

// Kernel ridge regression on unit rows, plus `pull` times the cosine to each way's mean.
template <class R>
class AutoHead : public KernelRidge<R> {
 public:
  AutoHead(Capacity most, R spread, R alpha, R pull)
      : KernelRidge<R>(most, 1, alpha),
        spread_(spread),
        pull_(pull),
        sums_(most),
        to_sums_(most.ways, most.columns()) {}

  bool run(Episode<R>& episode) override {
    this->gamma_ = std::clamp<R>(spread_ / typical_cosine(episode), 1, 4);
    KernelRidge<R>::run(episode);
    sums_.multiply_into(episode, to_sums_);
    R gain = 0;  // of the noise in a mean, once it is a unit row
    for (int64_t way = 0; way < episode.ways; ++way) {
      const R length = sums_.lengths[way];
      add_row(to_sums_[way], episode.offset, pull_ / std::sqrt(length), episode.logits[way]);
      gain = std::max(gain, episode.counts[way] / length);
    }
    const R noise = gain * episode.support_noise();
    for (int64_t at = 0; at < episode.offset; at += kPack<R>) {
      pack_at(episode.errors + at) += 2 * pull_ * (pack_at(episode.noise + at) + noise);
    }
    return true;
  }

 private:
  // The root mean square over pairs of supports.
  static R typical_cosine(const Episode<R>& episode) {
    const Matrix<R> gram = episode.gram();
    R squares = 0;
    for (int64_t i = 1; i < episode.supports; ++i) squares += dot(gram[i], gram[i], i);
    return std::sqrt(2 * squares / (episode.supports * (episode.supports - 1)));
  }

  const R spread_, pull_;
  WaySums<R> sums_;
  OwnedMatrix<R> to_sums_;
};
