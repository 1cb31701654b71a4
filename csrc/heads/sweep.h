// Whole episodes, one at a time and for all shots: in float32, then in float64 for the queries that
// are in doubt. A shot that is still in doubt gets a loss of NaN, and the caller scores it.

template <class R>
inline Stage<R>* new_stage(const Step& step, Capacity most) {
  const std::vector<double>& arguments = step.arguments;
  switch (step.kind) {
    case Kind::l2:
      return new L2<R>(most);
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
    default:
      return new Prototype<R>(most);
  }
}

// A method in one precision, with one thread's buffers.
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
      if (!stage->run(episode)) return false;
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

  Episode<R> episode;
  std::vector<std::unique_ptr<Stage<R>>> stages;
  OwnedMatrix<R> labels;  // [shots, queries], for `tally`
};

class Sweep {
 public:
  Sweep(const ScoreJob& job, const Method& method)
      : job_(job),
        method_(method),
        slots_(job.ways * job.queries),
        most_{job.ways, job.ways * job.shots.back(),
              ceil_div(slots_, ceil_div(slots_, kMostQueries))},
        narrow_(job, method, most_) {}

  void score(int64_t episode) {
    supports_.locate(job_, episode);
    for (int64_t first = 0; first < slots_; first += most_.queries) {
      queries_.locate(job_, episode, first, std::min(first + most_.queries, slots_));
      if (!queries_.count()) continue;
      score_narrow(episode);
      if (!doubtful_shots_.empty()) score_wide(episode);
    }
  }

 private:
  // This bounds the buffers. Fitting again for each block is little beside its products.
  static constexpr int64_t kMostQueries = 1024;

  void score_narrow(int64_t episode) {
    upcoming_ = queries_.rows;
    if (episode + 1 < job_.episodes) {
      next_.locate(job_, episode + 1);
      upcoming_.insert(upcoming_.end(), next_.rows.begin(), next_.rows.end());
    }
    narrow_.episode.gather(method_, supports_, supports_.counts.back(), queries_, upcoming_);
    doubtful_shots_.clear();
    for (size_t shot = 0; shot < job_.shots.size(); ++shot) {
      std::copy(queries_.labels.begin(), queries_.labels.end(), narrow_.labels[shot]);
      if (!narrow_.settle(job_, episode, shot, supports_.counts[shot], queries_)) {
        doubtful_shots_.push_back(shot);
      }
    }
  }

  void score_wide(int64_t episode) {
    if (!wide_) wide_.reset(new Pass<double>(job_, method_, most_));
    doubtful_.clear();
    for (int64_t i = 0; i < queries_.count(); ++i) {
      bool is_open = false;
      for (const int64_t shot : doubtful_shots_) {
        const float label = narrow_.labels[shot][i];
        wide_->labels[shot][doubtful_.count()] = label, is_open |= label != kSettled;
      }
      if (is_open) doubtful_.add(queries_.rows[i], queries_.labels[i], queries_.slots[i]);
    }
    const int64_t supports = supports_.counts[doubtful_shots_.back()];
    wide_->episode.gather(method_, supports_, supports, doubtful_, {});
    for (const int64_t shot : doubtful_shots_) {
      if (!wide_->settle(job_, episode, shot, supports_.counts[shot], doubtful_)) {
        job_.loss[shot * job_.episodes + episode] = std::numeric_limits<double>::quiet_NaN();
      }
    }
  }

  const ScoreJob& job_;
  const Method& method_;
  const int64_t slots_;  // for an episode's queries
  const Capacity most_;
  Pass<float> narrow_;
  std::unique_ptr<Pass<double>> wide_;  // made when first needed
  Supports supports_, next_;
  Queries queries_, doubtful_;
  std::vector<Row> upcoming_;  // in order of use
  std::vector<int64_t> doubtful_shots_;
};

inline void score_method(const ScoreJob& job, const Method& method, int threads) {
  share_work(job.episodes, threads, [&](WorkQueue& queue) {
    Sweep sweep(job, method);
    for (int64_t episode, end; queue.take(episode, end);) {
      for (; episode < end; ++episode) sweep.score(episode);
    }
  });
}
