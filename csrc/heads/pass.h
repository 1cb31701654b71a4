// A whole method in one precision.

template <class R>
inline Stage<R>* new_stage(const Step& step, Capacity most) {
  const std::vector<double>& arguments = step.arguments;
  switch (step.kind) {
    case Kind::l2:
      return new L2<R>(most, arguments[0]);
    case Kind::whiten:
      return new Whiten<R>(most, arguments[0]);
    case Kind::lda:
      return new Lda<R>(most, arguments[0]);
    case Kind::est:
      return new Est<R>(most, arguments[0]);
    case Kind::ridge:
      return new Ridge<R>(most, arguments[0]);
    case Kind::kernel:
      return new KernelRidge<R>(most, arguments[0], arguments[1]);
    case Kind::knn:
      return new NearestNeighbours<R>(most, arguments[0]);
    case Kind::matching:
      return new Matching<R>(most, arguments[0]);
    case Kind::logistic:
      return new Logistic<R>(most, arguments[0]);
    case Kind::auto_whiten:
      return new AutoWhiten<R>(most, arguments[0], arguments[1], arguments[2]);
    case Kind::auto_head:
      return new AutoHead<R>(most, arguments[0], arguments[1], arguments[2]);
    case Kind::whitened_prototype:
      return new WhitenedPrototype<R>(most, arguments[0]);
    default:
      return new Prototype<R>(most);
  }
}

// One thread's buffers.
template <class R>
struct Pass {
  Pass(const ScoreJob& job, const Method& method, Capacity most)
      : episode(job.table, most), labels(job.shots.size(), most.queries) {
    stages.reserve(method.steps.size());
    for (const Step& step : method.steps) stages.emplace_back(new_stage<R>(step, most));
  }

  // Returns whether the episode now has logits for its first `supports` supports.
  bool classify(int64_t supports) {
    episode.start_shot(supports);
    for (const auto& stage : stages) {
      if (stage->run(episode)) continue;
      episode.supports = 0;  // so that the next shot builds on nothing of this one
      return false;
    }
    for (int64_t at = 0; at < episode.queries; at += kPack<R>) {
      pack_at(episode.errors + at) += kUnderflow<R>;
    }
    return true;
  }

  // Tallies a shot's unsettled queries, and returns whether that settled them all.
  bool settle(const ScoreJob& job, int64_t number, int64_t shot, int64_t supports,
              const Queries& queries) {
    const ScoredQueries<R> scored{episode.logits, episode.errors, labels[shot],
                                  queries.slots.data(), queries.count()};
    return classify(supports) && !tally(job, number, shot, scored);
  }

  // Writes that shot's novelty for each query's slot, `stride` apart. Returns whether it is sound.
  bool write_novelty(const Queries& queries, double* novelty, int64_t stride) {
    bool is_sound = true;
    for (int64_t at = 0; at < queries.count(); at += kPack<R>) {
      const Pack<R> values = stages.back()->novelty(episode, at);
      for (int64_t i = at; i < std::min<int64_t>(at + kPack<R>, queries.count()); ++i) {
        novelty[queries.slots[i] * stride] = values[i - at];
        is_sound &= episode.errors[i] <= 1e-6 * (1 + std::abs(values[i - at]));
      }
    }
    return is_sound;
  }

  Episode<R> episode;
  std::vector<std::unique_ptr<Stage<R>>> stages;
  OwnedMatrix<R> labels;  // [shots, queries], for `tally`
};
