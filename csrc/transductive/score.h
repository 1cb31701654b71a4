// Whole episodes, one to a thread: gather, multiply, and then run a head's rule at each shot count.

template <class Head>
class EpisodeScorer {
 public:
  EpisodeScorer(const ScoreJob& job, const OpenSet& open, const Head& head,
                Interruption& interruption)
      : job_(job),
        open_(open),
        known_(job.ways * job.queries),
        work_(job, open, interruption),
        rule_(head, work_) {}

  void score(int64_t episode) {
    with_element_type(job_.table.dtype, [&](auto element) {
      work_.episode.template gather<decltype(element)>(episode, rule_.preparation());
    });
    if (!work_.episode.queries()) return;
    work_.products.prepare(rule_.demand());
    rule_.start_episode();
    for (size_t shot = 0; shot < job_.shots.size(); ++shot) {
      work_.start_shot(shot);
      rule_.run();
      write_decisions(episode, shot);
      if (open_.novelty) write_novelty(episode, shot);
    }
  }

 private:
  // A loss of NaN sends the episode to the float64 path. That is for logits that are not finite,
  // or so crowded with near ties, as where the rows are all but parallel, that rounding would
  // decide.
  void write_decisions(int64_t episode, int64_t shot) {
    const std::vector<int64_t>& slots = work_.episode.slots;
    const int64_t count = slots.size();
    labels_.assign(count, kSettled);
    float* labels = labels_.scalars();
    for (int64_t i = 0; i < count; ++i) {
      labels[i] = slots[i] < known_ ? job_.way_of(episode, slots[i]) : kSettled;
    }
    auto left_by = [&](const float* errors) {
      return tally<float>(job_, episode, shot,
                          {work_.logits.view(), errors, labels, slots.data(), count});
    };
    near_tie_.assign(count, 3e-5f);  // well above a logit's rounding error
    const int64_t near_ties = left_by(near_tie_.scalars());
    if (work_.has_lost_digits || 20 * near_ties > count || (near_ties && left_by(nullptr))) {
      job_.loss[shot * job_.episodes + episode] = std::numeric_limits<double>::quiet_NaN();
    }
  }

  void write_novelty(int64_t episode, int64_t shot) {
    const std::vector<int64_t>& slots = work_.episode.slots;
    const int64_t count = slots.size(), shots = job_.shots.size();
    double* out = open_.novelty + episode * (known_ + open_.count) * shots + shot;
    for (int64_t first = 0; first < count; first += kLanes) {
      const Floats novelty = rule_.novelty(first / kLanes);
      for (int64_t i = first; i < std::min(first + kLanes, count); ++i) {
        out[slots[i] * shots] = novelty[i - first];
      }
    }
  }

  const ScoreJob& job_;
  const OpenSet& open_;
  const int64_t known_;  // slots for the ways' queries
  Workspace work_;
  Rule<Head> rule_;
  PackRow labels_, near_tie_;
};

template <class Head>
void score_queue(const ScoreJob& job, const OpenSet& open, const Head& head, WorkQueue& queue,
                 Interruption& interruption) try {
  EpisodeScorer scorer(job, open, head, interruption);
  for (int64_t episode, end; queue.take(episode, end);) {
    for (; episode < end; ++episode) scorer.score(episode);
  }
} catch (Interrupted) {
}

inline void score_episodes(const ScoreJob& job, const OpenSet& open, const Head& head,
                           void (*poll)(), int threads) {
  std::atomic<bool> stop{false};
  const auto caller = std::this_thread::get_id();
  share_work(job.episodes, threads, [&](WorkQueue& queue) {
    Interruption interruption(stop, std::this_thread::get_id() == caller ? poll : nullptr);
    std::visit([&](const auto& chosen) { score_queue(job, open, chosen, queue, interruption); },
               head);
  });
}
