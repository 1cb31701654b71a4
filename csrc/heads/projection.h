// The projection that ends LDA and EST.

// Rewrites the episode as its rows' `coordinates` [ways - 1, columns] along unit directions. As
// mixes of the supports, these have squared lengths of at most `mix`. They are off by the angle
// `turn`, and a row's noise is multiplied by 1 + `gain` times its length.
template <class R>
FASTPROTO_OUTLINE void adopt_coordinates(Episode<R>& episode, Matrix<R> coordinates, R mix, R turn,
                                         R gain) {
  const int64_t count = episode.dim = episode.ways - 1, columns = episode.columns();
  const R support_noise = episode.support_noise();
  for (int64_t at = 0; at < columns; at += kPack<R>) {
    const Pack<R> squares = column_squares(coordinates, count, at), length = square_root(squares);
    const Pack<R> before = square_root(abs(pack_at(episode.lengths + at)));
    const Pack<R> noise = pack_at(episode.noise + at) + support_noise;
    const Pack<R> shift = std::sqrt(mix) * noise * (1 + gain * before) +
                          length * (support_noise * mix + turn + kRounding<R>);
    pack_at(episode.lengths + at) = squares;
    pack_at(episode.noise + at) = shift * (length + shift);
  }
  episode.rewrite();
  multiply(coordinates.from(0, episode.offset).transposed(), coordinates, episode.products,
           episode.supports, count, columns);
}
