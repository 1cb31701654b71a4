// From a panel's products to its decisions and losses, for all shots at once.
//
// A softmax ignores a common shift, so class j is scored against class 0:
//   |q - p_j|^2 - |q - p_0|^2 = |p_j|^2 - |p_0|^2 - 2 q.(p_j - p_0),
// which takes ways - 1 products. docs/kernels.md explains when a query is doubted and rescored.

// How far float32 may have moved a score near `score`. `size` is |q|^2 + |p_0|^2.
FASTPROTO_INLINE Floats rounding_error(Floats score, Floats size) {
  return (size + abs(score)) * 0x1p-19f + 1e-30f;
}

// The lanes for which float32 cannot vouch. `own` and `rival` score the true class and the nearest
// other one, and `distance` is about the larger of their distances.
FASTPROTO_INLINE Ints in_doubt(Floats own, Floats rival, Floats size, Floats distance) {
  const Floats error = rounding_error(max(own, rival), size);
  const Ints decided = (abs(own - rival) > error) & (error < 1e20f);
  const Ints cancelled = (size > 16 * distance) & (error > 1e-4f) & (rival - own - error < 20);
  return ~decided | cancelled;
}

// Up to kLanes queries of one episode. Lengths are squared, and about a common centre.
struct Panel {
  Floats* products;      // q.(p_j - p_0) [shots, ways - 1], which the scores overwrite
  Floats lengths;        // of the queries
  Floats to_first;       // |q - p_0|^2 at the smallest shot
  Ints labels;           // ascending
  const int64_t* slots;  // where each query stands among the episode's
  int64_t count;
};

// One thread's totals for the episode in hand. `Exact` rescores the queries that are in doubt.
template <class Exact>
class Judge {
 public:
  template <class... More>
  explicit Judge(const ScoreJob& job, const More&... more)
      : job_(job),
        shots_(job.shots.size()),
        most_factors_(100 / std::log2(job.ways)),
        margins_(shots_),
        tallies_(shots_),
        rescorer_(job, more...) {}

  // `lengths` is |p|^2 [shots, ways], and `size` what else the rounding error scales with. Threads
  // that share an episode each take a `part`, whose totals follow those of the parts before it.
  void start(int64_t episode, const float* lengths, float size, int64_t part = 0) {
    totals_ = part * shots_ * job_.episodes + episode, lengths_ = lengths, size_ = size;
    const int64_t slots = job_.ways * job_.queries;
    predictions_ = job_.predictions ? job_.predictions + episode * slots * shots_ : nullptr;
    std::fill_n(&tallies_[0], shots_, Tally{Floats{}, Floats{}, splat(1)});
    factors_ = 0;
    rescorer_.start(episode);
  }

  void add(const Panel& panel) {
    find_margins(panel);
    if (predictions_) write_predictions(panel);
    tally(panel);
    if (++factors_ == most_factors_) take_logs();
  }

  // Adds the panels since `start` to the job's outputs.
  void finish() {
    take_logs();
    for (int64_t shot = 0; shot < shots_; ++shot) {
      const int64_t at = shot * job_.episodes + totals_;
      job_.correct[at] += int32_t(sum_lanes(tallies_[shot].correct));
      job_.loss[at] += sum_lanes(tallies_[shot].loss);
      if (rescorer_.has_doubts(shot)) rescorer_.settle(shot, job_.correct[at], job_.loss[at]);
    }
  }

 private:
  // A panel's scores for one shot. `second` is of all the classes.
  struct Margin {
    Floats own, rival, second, mass;
    Ints doubtful;
  };
  // The totals for one shot, lane by lane. The loss still lacks log(masses).
  struct Tally {
    Floats correct, loss, masses;
  };

  FASTPROTO_OUTLINE void find_margins(const Panel& panel) {
    const int32_t ways = job_.ways;
    const Ints labels = panel.labels;
    const int32_t first_label = std::max(labels[0], 1), last_label = labels[panel.count - 1];
    Floats* products = panel.products;
    for (int64_t shot = 0; shot < shots_; ++shot, products += ways - 1) {
      const float *lengths = lengths_ + shot * ways, first = lengths[0];
      Floats best = {}, second = splat(kInfinity), own = {};
      for (int32_t way = 1; way < ways; ++way) {
        const Floats score = products[way - 1] = lengths[way] - first - 2 * products[way - 1];
        second = min(max(best, score), second);
        best = min(best, score);
      }
      for (int32_t way = first_label; way <= last_label; ++way) {
        own = labels == way ? products[way - 1] : own;
      }
      margins_[shot] = {own, own == best ? second : best, second, best, Ints{}};
    }
    // A loop of its own is short enough for the processor to overlap several shots.
    products = panel.products;
    for (int64_t shot = 0; shot < shots_; ++shot, products += ways - 1) {
      const Floats best = margins_[shot].mass;
      Floats mass = exp_nonpositive(best);
      for (int32_t way = 1; way < ways; ++way) mass += exp_nonpositive(best - products[way - 1]);
      margins_[shot].mass = mass;
    }
  }

  FASTPROTO_OUTLINE void write_predictions(const Panel& panel) {
    const int64_t shots = shots_;
    const int32_t ways = job_.ways;
    const Floats* scores = panel.products;
    for (int64_t shot = 0; shot < shots; ++shot, scores += ways - 1) {
      const Floats best = min(margins_[shot].own, margins_[shot].rival);
      Ints nearest = {};
      for (int32_t way = 1; way < ways; ++way) nearest = scores[way - 1] == best ? way : nearest;
      for (int64_t lane = 0; lane < panel.count; ++lane) {
        predictions_[panel.slots[lane] * shots + shot] = nearest[lane];
      }
    }
  }

  // Adds a panel's decisions and losses to the totals, or defers them.
  FASTPROTO_OUTLINE void tally(const Panel& panel) {
    const Ints present = lane_numbers() < int32_t(panel.count);
    const Floats distance = abs(panel.to_first + max(margins_[0].own, margins_[0].rival));
    const Floats lengths = panel.lengths + size_;
    const bool predict = predictions_;
    Ints any_doubt = {};
    for (int64_t shot = 0, shots = shots_, ways = job_.ways; shot < shots; ++shot) {
      Margin& margin = margins_[shot];  // a copy would go in halves, and stall the loads after it
      const Floats own = margin.own, rival = margin.rival, second = margin.second,
                   mass = margin.mass;
      const Floats size = lengths + lengths_[shot * ways], best = min(own, rival);
      Ints doubtful = in_doubt(own, rival, size, distance) | ~(own - best + mass < 1e36f);
      if (predict) doubtful |= ~(second - best > rounding_error(second, size));
      any_doubt |= margin.doubtful = doubtful & present;
      const Ints trusted = present & ~doubtful;
      Tally& totals = tallies_[shot];
      totals.correct += (trusted & (own < rival)) ? splat(1) : Floats{};
      totals.loss += trusted ? own - best : Floats{};
      totals.masses *= trusted ? mass : splat(1);
    }
    if (!any_lane(any_doubt)) return;
    for (int64_t shot = 0; shot < shots_; ++shot) {
      for (int lane = 0; lane < kLanes; ++lane) {
        if (margins_[shot].doubtful[lane]) rescorer_.defer(shot, panel.slots[lane]);
      }
    }
  }

  // A mass lies between 1 and `ways`, so many can share one logarithm before they overflow.
  void take_logs() {
    for (int64_t shot = 0; shot < shots_; ++shot) {
      tallies_[shot].loss += log(tallies_[shot].masses);
      tallies_[shot].masses = splat(1);
    }
    factors_ = 0;
  }

  const ScoreJob& job_;
  const int64_t shots_, most_factors_;
  Buffer<Margin> margins_;
  Buffer<Tally> tallies_;
  Exact rescorer_;
  int64_t totals_ = 0, factors_ = 0;
  const float* lengths_ = nullptr;
  float size_ = 0;
  int32_t* predictions_ = nullptr;
};
