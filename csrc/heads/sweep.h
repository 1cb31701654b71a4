// Whole episodes, one at a time and for all shots: in float32, then in float64 for the queries that
// are in doubt. A shot that is still in doubt gets a loss of NaN, and the caller scores it.

class Sweep {
 public:
  Sweep(const ScoreJob& job, const Method& method, const Outliers& outliers, int64_t most_supports)
      : job_(job),
        method_(method),
        outliers_(outliers),
        known_(job.ways * job.queries),
        slots_(known_ + outliers.count),
        most_{job.ways, most_supports, ceil_div(slots_, ceil_div(slots_, kMostQueries))} {}

  void score(int64_t episode) {
    supports_.locate(job_, episode);
    if (supports_.counts.back() > most_.supports) {
      for (size_t shot = 0; shot < job_.shots.size(); ++shot) decline(episode, shot);
      return;
    }
    for (int64_t first = 0; first < slots_; first += most_.queries) {
      locate_queries(episode, first, std::min(first + most_.queries, slots_));
      if (!queries_.count()) continue;
      if (outliers_.novelty) {
        score_with_novelty(episode);
      } else if (!score_narrow(episode)) {
        score_doubtful(episode);
      }
    }
  }

 private:
  static constexpr int64_t kMostQueries = 1024;  // at once, which bounds the buffers
  static constexpr int64_t kLead = 2 * kLanes;   // queries that are prefetched an episode early

  // Most jobs need only one precision, so each pass is made when it is first needed.
  template <class R>
  Pass<R>& made(std::unique_ptr<Pass<R>>& pass) {
    if (!pass) pass.reset(new Pass<R>(job_, method_, most_));
    return *pass;
  }

  void locate_queries(int64_t episode, int64_t begin, int64_t end) {
    queries_.locate(job_, episode, begin, std::min(end, known_));
    for (int64_t slot = std::max(begin, known_); slot < end; ++slot) {
      const int64_t index = outliers_.rows[episode * outliers_.count + slot - known_];
      if (index >= 0) queries_.add(row_of(job_.pool, index), kSettled, slot);
    }
  }

  void list_upcoming(int64_t episode) {
    upcoming_.assign(queries_.rows.begin() + std::min(kLead, queries_.count()),
                     queries_.rows.end());
    if (episode + 1 == job_.episodes) return;
    next_supports_.locate(job_, episode + 1);
    next_queries_.locate(job_, episode + 1, 0, std::min(kLead, known_));
    for (const std::vector<Row>* rows : {&next_supports_.rows, &next_queries_.rows}) {
      upcoming_.insert(upcoming_.end(), rows->begin(), rows->end());
    }
  }

  // Returns whether float32 has settled every query.
  bool score_narrow(int64_t episode) {
    Pass<float>& pass = made(narrow_);
    list_upcoming(episode);
    pass.episode.gather(method_, supports_, supports_.counts.back(), queries_, upcoming_);
    doubtful_shots_.clear();
    for (size_t shot = 0; shot < job_.shots.size(); ++shot) {
      std::copy(queries_.labels.begin(), queries_.labels.end(), pass.labels[shot]);
      if (!pass.settle(job_, episode, shot, supports_.counts[shot], queries_)) {
        doubtful_shots_.push_back(shot);
      }
    }
    return doubtful_shots_.empty();
  }

  void score_doubtful(int64_t episode) {
    Pass<double>& pass = made(wide_);
    doubtful_.clear();
    for (int64_t i = 0; i < queries_.count(); ++i) {
      bool is_open = false;
      for (const int64_t shot : doubtful_shots_) {
        const float label = narrow_->labels[shot][i];
        pass.labels[shot][doubtful_.count()] = label, is_open |= label != kSettled;
      }
      if (is_open) doubtful_.add(queries_.rows[i], queries_.labels[i], queries_.slots[i]);
    }
    pass.episode.gather(method_, supports_, supports_.counts[doubtful_shots_.back()], doubtful_,
                        {});
    for (const int64_t shot : doubtful_shots_) {
      if (!pass.settle(job_, episode, shot, supports_.counts[shot], doubtful_))
        decline(episode, shot);
    }
  }

  // Novelty ranks every query against every other, which float32 could seldom vouch for.
  void score_with_novelty(int64_t episode) {
    Pass<double>& pass = made(wide_);
    const int64_t shots = job_.shots.size();
    pass.episode.gather(method_, supports_, supports_.counts.back(), queries_, {});
    for (int64_t shot = 0; shot < shots; ++shot) {
      std::copy(queries_.labels.begin(), queries_.labels.end(), pass.labels[shot]);
      double* novelty = outliers_.novelty + episode * slots_ * shots + shot;
      if (!pass.settle(job_, episode, shot, supports_.counts[shot], queries_) ||
          !pass.write_novelty(queries_, novelty, shots)) {
        decline(episode, shot);
      }
    }
  }

  void decline(int64_t episode, int64_t shot) {
    job_.loss[shot * job_.episodes + episode] = std::numeric_limits<double>::quiet_NaN();
  }

  const ScoreJob& job_;
  const Method& method_;
  const Outliers& outliers_;
  const int64_t known_, slots_;  // for an episode's queries, without and with its outliers
  const Capacity most_;
  std::unique_ptr<Pass<float>> narrow_;
  std::unique_ptr<Pass<double>> wide_;
  Supports supports_, next_supports_;
  Queries queries_, next_queries_, doubtful_;
  std::vector<Row> upcoming_;  // in order of use
  std::vector<int64_t> doubtful_shots_;
};

// With padding, this may be far fewer than the slots.
inline int64_t most_supports(const ScoreJob& job) {
  const int64_t slots = job.ways * job.shots.back();
  int64_t most = 0;
  for (int64_t episode = 0; episode < job.episodes && most < slots; ++episode) {
    const int64_t* indices = job.support + episode * slots;
    most = std::max<int64_t>(most, slots - std::count(indices, indices + slots, -1));
  }
  return most;
}

inline void score_method(const ScoreJob& job, const Method& method, const Outliers& outliers,
                         int threads) {
  const int64_t supports = std::min(most_supports(job), method.most_supports);
  share_work(job.episodes, threads, [&](WorkQueue& queue) {
    Sweep sweep(job, method, outliers, supports);
    for (int64_t episode, end; queue.take(episode, end);) {
      for (; episode < end; ++episode) sweep.score(episode);
    }
  });
}
