// `ridge`, in its dual form. A shot's Cholesky factor, and what is solved forward by it, are
// leading blocks of the last shot's, so each shot needs only a backward solve of its own.

template <class R>
class Ridge : public Stage<R> {
 public:
  Ridge(Capacity most, R alpha)
      : alpha_(alpha),
        factor_(most.supports, most.supports),
        forward_(most.supports, most.ways + 1),
        weights_(most.supports, most.ways),
        biases_(1, most.ways + 1),
        intercepts_(most.ways) {}

  bool run(Episode<R>& episode) override {
    if (!episode.first_new_support()) factorise(episode);
    const int64_t supports = episode.supports, ways = episode.ways;
    // The unpenalised biases are those for which each way's weights sum to zero.
    multiply<R>(forward_.transposed().from(ways, 0), forward_, biases_, 1, supports, ways + 1);
    scale_row(biases_[0], ways, 1 / biases_[0][ways]);
    copy_matrix<R>(forward_, weights_, supports, ways);
    subtract_product<R>(forward_.plain().from(0, ways), biases_, weights_, supports, 1, ways);
    solve_backward<R>(factor_, weights_, supports, ways);

    const R most = *std::max_element(episode.counts.begin(), episode.counts.end());
    for (int64_t way = 0; way < ways; ++way) {
      intercepts_[way] = 2 * (episode.counts[way] - most) / supports;
    }
    score_linear<R>(episode, weights_.transposed(), intercepts_.data(),
                    longest_column<R>(weights_, supports, ways),
                    std::sqrt(inverse_norm<R>(factor_, supports, 4 * alpha_)));
    return true;
  }

 private:
  void factorise(const Episode<R>& episode) {
    const int64_t supports = episode.valid_supports(), ways = episode.ways;
    // Centred rows are linearly dependent. A constant feature mends that, and the bias absorbs it.
    const R* lengths = episode.lengths + episode.offset;
    const R constant = std::accumulate(lengths, lengths + ways, R{}) / (ways * ways);
    const Matrix<R> gram = episode.gram();
    clear_matrix<R>(forward_, supports);
    for (int64_t i = 0; i < supports; ++i) {
      for (int64_t at = i - i % kPack<R>; at < supports; at += kPack<R>) {
        factor_.pack(i, at) = gram.pack(i, at) + constant;
      }
      factor_[i][i] += alpha_;
      forward_[i][episode.labels[i]] = 2, forward_[i][ways] = 1;  // targets of -1 and 1, plus 1
    }
    cholesky<R>(factor_, supports);
    solve_forward<R>(factor_, forward_, supports, ways + 1);
  }

  const R alpha_;
  OwnedMatrix<R> factor_;
  OwnedMatrix<R> forward_;  // the targets and a column of ones, solved forward
  OwnedMatrix<R> weights_, biases_;
  std::vector<R> intercepts_;
};
