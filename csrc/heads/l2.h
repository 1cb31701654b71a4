// `l2`: each row over its length.

// 1 / max(length, 1e-12), from squared lengths.
template <class R>
FASTPROTO_INLINE Pack<R> reciprocal_lengths(const R* squares) {
  return 1 / square_root(max(filled(R(1e-24)), pack_at(squares)));
}

template <class R>
class L2 : public Stage<R> {
 public:
  explicit L2(Capacity most) : scales_(1, most.columns()) {}

  bool run(Episode<R>& episode) override {
    const int64_t columns = episode.columns();
    R* scales = scales_[0];
    for (int64_t at = 0; at < columns; at += kPack<R>) {
      const Pack<R> scale = pack_at(scales + at) = reciprocal_lengths(episode.lengths + at);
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
  OwnedMatrix<R> scales_;
};
