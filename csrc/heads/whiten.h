// `episode-whiten`. With contrasts R and a ridge l, Woodbury's identity gives the new products of
// centred rows as (x.y - (Rx)^T (R R^T + l)^-1 Ry) / shrinkage.

template <class R>
class Whiten : public Stage<R> {
 public:
  Whiten(Capacity most, R shrinkage, R between = 0)
      : shrinkage_(shrinkage),
        between_(between),
        contrasts_(most),
        explained_(most.supports, most.columns()),
        to_mean_(1, most.columns()) {}

  bool run(Episode<R>& episode) override {
    const int64_t supports = episode.supports, offset = episode.offset, columns = episode.columns();
    const R scale = 1 / shrinkage_;
    const Matrix<R> uncentred = episode.rewrite();
    centre_products(uncentred, supports, offset, scale, to_mean_[0], episode.products);
    add_row(to_mean_[0], columns, R{-2}, episode.lengths);
    scale_row(episode.lengths, columns, scale), scale_row(episode.noise, columns, scale);

    contrasts_.define(episode, false, between_);
    contrasts_.take(episode.products, columns, explained_);
    if (!contrasts_.multiply_out(episode, explained_.from(0, offset))) return false;
    contrasts_.factorise(choose_shrinkage(episode), episode.dim);
    const int64_t count = contrasts_.count;
    solve_forward<R>(contrasts_.factor, explained_, count, columns);
    subtract_product<R>(explained_.from(0, offset).transposed(), explained_, episode.products,
                        supports, count, columns);

    // A row takes on the noise of the mix of supports that it has lost.
    const R support_noise = episode.support_noise();
    for (int64_t at = 0; at < columns; at += kPack<R>) {
      const Pack<R> lost = column_squares<R>(explained_, count, at);
      pack_at(episode.lengths + at) -= lost;
      pack_at(episode.noise + at) +=
          (lost * contrasts_.gain + R{1} / supports) * support_noise + kUnderflow<R>;
    }
    return true;
  }

 protected:
  virtual R choose_shrinkage(const Episode<R>&) const { return shrinkage_; }

  const R shrinkage_, between_;
  Contrasts<R> contrasts_;

 private:
  OwnedMatrix<R> explained_, to_mean_;
};
