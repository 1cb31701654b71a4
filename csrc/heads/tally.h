// From logits to decisions and losses, for the queries that rounding cannot have misled.

constexpr int kSettled = -1;  // in place of the label of a query that has been tallied

// Some of an episode's queries, one in each column.
template <class R>
struct ScoredQueries {
  Matrix<R> logits;      // [ways, count]
  const R* errors;       // how far a difference of two logits may be off; 0 or null if it is exact
  R* labels;             // the true ways
  const int64_t* slots;  // where each query stands among the episode's [ways, queries]
  int64_t count;
};

// Adds queries to the job's totals for one episode and shot, and marks them as settled. It skips
// those so marked, and leaves those whose decision or loss is in doubt. Returns how many it left.
// An exact tie goes to the lowest way.
template <class R>
FASTPROTO_OUTLINE int64_t tally(const ScoreJob& job, int64_t episode, int64_t shot,
                                const ScoredQueries<R>& queries) {
  constexpr R kLossTolerance = 0x1p-6;  // on an estimate that is some 50 times the usual error
  const Pack<R> zero = {}, one = filled(R{1}), lowest = filled(-R{kInfinity});
  const int64_t ways = job.ways, shots = job.shots.size();
  Pack<R> correct = {}, loss = {}, left = {};
  for (int64_t at = 0; at < queries.count; at += kPack<R>) {
    const Pack<R> labels = pack_at(queries.labels + at);
    Pack<R> best = lowest, second = lowest, own = {}, chosen = {}, mass = {}, number = {};
    for (int64_t way = 0; way < ways; ++way, number += 1) {
      const Pack<R> logit = queries.logits.pack(way, at);
      chosen = logit > best ? number : chosen;
      own = labels == number ? logit : own;
      second = max(min(best, logit), second), best = max(best, logit);
    }
    for (int64_t way = 0; way < ways; ++way) {
      mass += exp_nonpositive(queries.logits.pack(way, at) - best);
    }
    const Pack<R> error = queries.errors ? pack_at(queries.errors + at) : zero;
    const Pack<R> margin = best - second, scale = max(max(best - own, margin), one);
    const auto is_open = zero_from<R>(queries.count, at, labels - kSettled) > 0;
    const auto is_sure = is_open & (mass >= 1) & ((margin > error) | (error == 0)) &
                         (error <= kLossTolerance * scale);
    correct += (is_sure & (chosen == labels)) ? one : zero;
    loss += is_sure ? best - own + log(mass) : zero;
    left += (is_open & ~is_sure) ? one : zero;
    pack_at(queries.labels + at) = is_sure ? filled(R{kSettled}) : labels;
    if (!job.predictions) continue;
    int32_t* predictions = job.predictions + episode * ways * job.queries * shots + shot;
    for (int lane = 0; lane < kPack<R>; ++lane) {
      if (is_sure[lane]) predictions[queries.slots[at + lane] * shots] = int32_t(chosen[lane]);
    }
  }
  job.correct[shot * job.episodes + episode] += int32_t(sum_lanes(correct));
  job.loss[shot * job.episodes + episode] += sum_lanes(loss);
  return int64_t(sum_lanes(left));
}
