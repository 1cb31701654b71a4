// The softmax over classes, with a row in each lane.

struct Interrupted {};  // leaves an episode, once another thread has seen Ctrl-C

class Softmax {
 public:
  // Every step of every head takes a softmax, so this is where Ctrl-C gets through.
  Softmax(int64_t ways, Interruption& interruption) : ways_(ways), interruption_(interruption) {}

  // Of the first `count` rows' logits [ways, rows]. The other lanes of `out` get zeros.
  FASTPROTO_OUTLINE void operator()(const PackMatrix& logits, int64_t count,
                                    const PackMatrix& out) {
    if (interruption_.after(16 * ways_ * count)) throw Interrupted{};
    const int64_t vectors = vectors_in(count);
    state_.resize(3, vectors);
    Floats* __restrict top = state_[0], * __restrict mass = state_[1], * __restrict share = state_[2];
    for (int64_t v = 0; v < vectors; ++v) top[v] = logits[0][v], mass[v] = Floats{};
    for (int64_t k = 1; k < ways_; ++k) {
      const Floats* logit = logits[k];
      for (int64_t v = 0; v < vectors; ++v) top[v] = max(logit[v], top[v]);
    }
    for (int64_t k = 0; k < ways_; ++k) {
      Floats *logit = logits[k], *p = out[k];
      for (int64_t v = 0; v < vectors; ++v) mass[v] += p[v] = exp_nonpositive(logit[v] - top[v]);
    }
    for (int64_t v = 0; v < vectors; ++v)
      share[v] = where(lanes_within({0, count}, v), 1 / mass[v]);
    for (int64_t k = 0; k < ways_; ++k) {
      Floats* p = out[k];
      for (int64_t v = 0; v < vectors; ++v) p[v] *= share[v];
    }
  }

  // logit - log p, for vector v of the last call
  Floats log_normaliser(int64_t v) const { return state_[0][v] + log(state_[1][v]); }

 private:
  const int64_t ways_;
  Interruption& interruption_;
  PackMatrix state_;  // each row's largest logit, its sum of exponentials, and one over that
};

// The first class with the largest logit, in each lane of vector v.
FASTPROTO_INLINE Ints best_class(const PackMatrix& logits, int64_t ways, int64_t v) {
  Floats top = logits[0][v];
  Ints best = {};
  for (int32_t k = 1; k < ways; ++k) {
    best = logits[k][v] > top ? k : best;
    top = max(logits[k][v], top);
  }
  return best;
}
