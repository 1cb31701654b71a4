// Linear discriminants, and with them `episode-whiten` before `prototype` as one linear head.

// Writes each way's mean, less the mean of all supports, as mixes [supports, ways] of the supports.
// In `out`, supports are `row_step` apart and ways `way_step`.
template <class R>
inline void write_offsets(const Episode<R>& episode, R* out, int64_t row_step, int64_t way_step) {
  const R share = R{1} / episode.supports;
  for (int64_t i = 0; i < episode.supports; ++i, out += row_step) {
    for (int64_t way = 0; way < episode.ways; ++way) out[way * way_step] = -share;
    out[episode.labels[i] * way_step] = 1 / episode.counts[episode.labels[i]] - share;
  }
}

// l (W + l)^-1 H, for the scatter W within classes, its ridge l and the centred class means H.
// Woodbury's identity keeps these as mixes of the supports.
template <class R>
class Discriminants {
 public:
  explicit Discriminants(Capacity most)
      : mixes(most.supports, most.ways),
        to_means(most.supports, most.ways),
        contrasts_(most),
        of_gram_(most.supports, most.supports),
        solved_(most.supports, most.ways) {}

  bool solve(const Episode<R>& episode, R shrinkage, bool balanced) {
    const int64_t supports = episode.supports, ways = episode.ways;
    write_offsets(episode, mixes.data, mixes.stride, 1);
    multiply<R>(episode.gram().plain(), mixes, to_means, supports, supports, ways);
    contrasts_.define(episode, balanced);
    contrasts_.take(episode.gram(), supports, of_gram_);
    if (!contrasts_.multiply_out(episode, of_gram_)) return false;
    contrasts_.factorise(shrinkage, episode.dim);
    contrasts_.take(to_means, ways, solved_);
    solve_factored<R>(contrasts_.factor, solved_, contrasts_.count, ways);
    contrasts_.subtract(solved_, ways, mixes);
    return true;
  }

  // How much of the supports' noise reaches a row through the solve, for each unit of its length.
  R gain() const { return std::sqrt(contrasts_.gain); }

  OwnedMatrix<R> mixes, to_means;  // [supports, ways]; the latter are the supports' products with H

 private:
  Contrasts<R> contrasts_;
  OwnedMatrix<R> of_gram_, solved_;
};

// Its logits lack the query's own whitened length, which is common to all ways.
template <class R>
class WhitenedPrototype : public Stage<R> {
 public:
  WhitenedPrototype(Capacity most, R shrinkage)
      : shrinkage_(shrinkage), discriminants_(most), intercepts_(most.ways) {}

  bool run(Episode<R>& episode) override {
    const int64_t supports = episode.supports, ways = episode.ways;
    if (!discriminants_.solve(episode, shrinkage_, false)) return false;
    const Matrix<R> mixes = discriminants_.mixes;
    std::fill(intercepts_.begin(), intercepts_.end(), R{});
    for (int64_t i = 0; i < supports; ++i) {
      scale_row(mixes[i], ways, 2 / shrinkage_);
      for (int64_t way = 0; way < ways; ++way) {
        intercepts_[way] -= mixes[i][way] * discriminants_.to_means[i][way] / 2;
      }
    }
    score_linear<R>(episode, mixes.transposed(), intercepts_.data(),
                    longest_column(mixes, supports, ways), discriminants_.gain());
    return true;
  }

 private:
  const R shrinkage_;
  Discriminants<R> discriminants_;
  std::vector<R> intercepts_;
};
