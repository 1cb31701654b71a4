// What the linear heads share.

// Writes the logits and errors of a linear head. Its weights are `mixes` [ways, supports] of the
// supports, none longer than `size`, and its logits at their mean are `intercepts`. Noise in the
// Gram matrix reaches a query through the fit, times `gain` and the query's length.
template <class R>
FASTPROTO_OUTLINE void score_linear(Episode<R>& episode, Strided<R> mixes, const R* intercepts,
                                    R size, R gain) {
  episode.project(mixes, episode.ways, episode.logits);
  R largest = 0;
  for (int64_t way = 0; way < episode.ways; ++way) {
    R* logits = episode.logits[way];
    const R shift = intercepts[way] - episode.sum_over_supports(logits) / episode.supports;
    for (int64_t at = 0; at < episode.offset; at += kPack<R>) pack_at(logits + at) += shift;
    largest = std::max(largest, std::abs(intercepts[way]));
  }
  const R support_noise = episode.support_noise();
  for (int64_t at = 0; at < episode.offset; at += kPack<R>) {
    const Pack<R> through_fit = gain * square_root(abs(pack_at(episode.lengths + at)));
    pack_at(episode.errors + at) =
        2 * size * (pack_at(episode.noise + at) + support_noise * (1 + through_fit)) +
        kRounding<R> * largest;
  }
}
