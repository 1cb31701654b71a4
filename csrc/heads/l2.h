// `l2`: each row over its length, or over `least` if that is more.

template <class R>
class L2 : public Stage<R> {
 public:
  L2(Capacity most, R least) : least_square_(least * least), scales_(1, most.columns()) {}

  bool run(Episode<R>& episode) override {
    const int64_t columns = episode.columns();
    R* scales = scales_[0];
    for (int64_t at = 0; at < columns; at += kPack<R>) {
      const Pack<R> squares = max(filled(least_square_), pack_at(episode.lengths + at));
      const Pack<R> scale = pack_at(scales + at) = 1 / square_root(squares);
      pack_at(episode.lengths + at) *= scale * scale, pack_at(episode.noise + at) *= scale * scale;
    }
    const Matrix<R> from = episode.rewrite(), to = episode.products;
    for (int64_t i = 0; i < episode.supports; ++i) {
      const R own = scales[episode.offset + i];
      for (int64_t at = 0; at < columns; at += kPack<R>) {
        to.pack(i, at) = from.pack(i, at) * pack_at(scales + at) * own;
      }
    }
    return true;
  }

 private:
  const R least_square_;
  OwnedMatrix<R> scales_;
};
