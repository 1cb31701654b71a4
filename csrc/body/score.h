// Whole episodes: gather, average, distances and softmax, for all shots at
// once.
//
// A softmax ignores a common shift, so class j is scored against class 0:
//   |q - p_j|^2 - |q - p_0|^2 = |p_j|^2 - |p_0|^2 - 2 q.(p_j - p_0),
// which takes ways - 1 products. Rows are centred on class 0's prototype at the
// smallest shot. docs/kernels.md explains when a query is doubted and rescored.

// How far float32 may have moved a score near `score`. `size` is |q|^2 +
// |p_0|^2.
FASTPROTO_INLINE Floats rounding_error(Floats score, Floats size) {
  return (size + abs(score)) * 0x1p-19f + 1e-30f;
}

// The lanes for which float32 cannot vouch. `own` and `rival` score the true
// class and the nearest other one, and `distance` is about the larger of their
// distances.
FASTPROTO_INLINE Ints in_doubt(Floats own, Floats rival, Floats size,
                               Floats distance) {
  const Floats error = rounding_error(max(own, rival), size);
  const Ints decided = (abs(own - rival) > error) & (error < 1e20f);
  const Ints cancelled =
      (size > 16 * distance) & (error > 1e-4f) & (rival - own - error < 20);
  return ~decided | cancelled;
}

// One thread's buffers, and the steps of one episode.
template <class T>
class EpisodeScorer {
 public:
  explicit EpisodeScorer(const ScoreJob& job)
      : job_(job),
        shots_(job.shots.size()),
        columns_((job.ways - 1) * shots_),
        vectors_(ceil_div(job.table.dim, kLanes)),
        group_(GroupProduct<T>::rows_in_group(job.table.dim, columns_)),
        rows_(job, group_),
        product_(job.table.dim, columns_),
        differences_(columns_ * vectors_),
        sums_((job.ways + 1) * vectors_),
        counts_(job.ways),
        margins_(shots_),
        tallies_(shots_),
        lengths_(job.ways * shots_),
        centre_sum_(job.table.dim),
        centre_(job.table.dim),
        rescorer_(job) {}

  void score(int64_t episode) {
    const int64_t slots = job_.ways * job_.queries;
    guesses_ = job_.guesses ? job_.guesses + episode * slots * shots_ : nullptr;
    std::fill_n(&tallies_[0], shots_, Tally{});
    rows_.locate(episode);
    find_centre();
    average_supports();
    for (int64_t first = 0; first < rows_.count; first += group_)
      score_group(first);
    rescorer_.start(job_.support + episode * job_.ways * job_.shots.back(),
                    job_.query + episode * slots, guesses_);
    for (int64_t shot = 0; shot < shots_; ++shot) {
      const auto [correct, loss] = rescorer_.settle(shot);
      job_.correct[shot * job_.episodes + episode] =
          correct + int32_t(sum_lanes(tallies_[shot].correct));
      job_.loss[shot * job_.episodes + episode] =
          loss + sum_lanes(tallies_[shot].loss);
    }
  }

 private:
  // A panel's scores for one shot.
  struct Margin {
    Floats own, rival, mass;
    Floats second;  // of all the classes
  };
  // An episode's totals for one shot, lane by lane.
  struct Tally {
    Floats correct, loss;
  };

  void find_centre() {
    const int64_t dim = job_.table.dim;
    std::fill_n(&centre_sum_[0], dim, 0.0);
    double count = 0;
    for (int64_t slot = 0; slot < job_.shots[0]; ++slot) {
      if (const T* row = rows_.supports[slot])
        add_exactly(row, dim, centre_sum_), ++count;
    }
    const double weight = 1 / count;
    for (int64_t channel = 0; channel < dim; ++channel) {
      centre_[channel] = centre_sum_[channel] * weight;
    }
  }

  FASTPROTO_OUTLINE void average_supports() {
    const Real<T>* centre = centre_;
    const int64_t dim = job_.table.dim, vectors = vectors_;
    Floats *first_mean = sums_ + job_.ways * vectors,
           *difference = differences_;
    std::fill_n(&sums_[0], job_.ways * vectors, Floats{});
    std::fill_n(&counts_[0], job_.ways, 0.0f);
    for (int64_t shot = 0, summed = 0; shot < shots_;
         summed = job_.shots[shot++]) {
      for (int64_t way = 0; way < job_.ways; ++way) {
        Floats* sum = sums_ + way * vectors;
        auto add = [&](const T* row, auto then) __attribute__((always_inline)) {
          for_each_vector(dim, 0, vectors, [&](int64_t at, auto reader) {
            then(at, sum[at] += reader.centred(row, centre));
          });
        };
        // The last row is held back, to be added in the pass that writes the
        // prototype.
        const T* last = nullptr;
        for (int64_t slot = summed; slot < job_.shots[shot]; ++slot) {
          const T* row = rows_.supports[way * job_.shots.back() + slot];
          if (!row) continue;
          if (last) add(last, [](int64_t, Floats) {});
          last = row, ++counts_[way];
        }
        const float weight = 1 / counts_[way];
        DotProduct length;
        auto write = [&](int64_t at, Floats total)
                         __attribute__((always_inline)) {
                           length.add(total, total);
                           if (way) {
                             difference[at] = total * weight - first_mean[at];
                           } else {
                             first_mean[at] = total * weight;
                           }
                         };
        if (last) {
          add(last, write);
        } else {
          for (int64_t at = 0; at < vectors; ++at) write(at, sum[at]);
        }
        if (way) difference += vectors;
        lengths_[shot * job_.ways + way] = length.total() * weight * weight;
      }
    }
  }

  void score_group(int64_t first) {
    const int64_t count = std::min(group_, rows_.count - first);
    const int64_t panels = ceil_div(count, kLanes);
    // This group's part of the upcoming rows.
    const int64_t ahead_begin = first * rows_.ahead / rows_.count;
    const int64_t ahead_end = (first + count) * rows_.ahead / rows_.count;
    product_.multiply(rows_.queries + first, panels, centre_, differences_,
                      vectors_, rows_.upcoming + ahead_begin,
                      ahead_end - ahead_begin);
    for (int64_t panel = 0; panel < panels; ++panel, first += kLanes) {
      find_margins(first, product_.products(panel));
      if (guesses_) write_guesses(first, product_.products(panel));
      tally(first, product_.lengths(panel));
    }
  }

  // `first` numbers the panel's first query, and `products` [shots, ways - 1]
  // become its scores.
  FASTPROTO_OUTLINE void find_margins(int64_t first, Floats* products) {
    const int32_t ways = job_.ways;
    const Ints labels = load<Ints>(rows_.labels + first);
    const int32_t first_label = std::max(labels[0], 1);
    const int32_t last_label = std::min(labels[kLanes - 1], ways - 1);
    for (int64_t shot = 0; shot < shots_; ++shot, products += ways - 1) {
      const float* lengths = lengths_ + shot * ways;
      Floats best = {}, second = splat(kInfinity), own = {};
      for (int32_t way = 1; way < ways; ++way) {
        const Floats score = products[way - 1] =
            lengths[way] - lengths[0] - 2 * products[way - 1];
        second = min(max(best, score), second);
        best = min(best, score);
      }
      Floats mass = exp_nonpositive(best);
      for (int32_t way = 1; way < ways; ++way)
        mass += exp_nonpositive(best - products[way - 1]);
      for (int32_t way = first_label; way <= last_label; ++way) {
        own = labels == way ? products[way - 1] : own;
      }
      margins_[shot] = {own, own == best ? second : best, mass, second};
    }
  }

  FASTPROTO_OUTLINE void write_guesses(int64_t first, const Floats* scores) {
    const int64_t lanes = std::min<int64_t>(kLanes, rows_.count - first),
                  shots = shots_;
    const int32_t ways = job_.ways;
    for (int64_t shot = 0; shot < shots; ++shot, scores += ways - 1) {
      const Floats best = min(margins_[shot].own, margins_[shot].rival);
      Ints nearest = {};
      for (int32_t way = 1; way < ways; ++way)
        nearest = scores[way - 1] == best ? way : nearest;
      for (int64_t lane = 0; lane < lanes; ++lane) {
        guesses_[rows_.slots[first + lane] * shots + shot] = nearest[lane];
      }
    }
  }

  // Adds a panel's decisions and losses to the totals, or defers them.
  FASTPROTO_OUTLINE void tally(int64_t first, Floats query_lengths) {
    const Ints present = lane_numbers() < int32_t(rows_.count - first);
    // At the smallest shot, |q|^2 is the distance to class 0, which makes the
    // scores absolute.
    const Floats distance =
        abs(query_lengths + max(margins_[0].own, margins_[0].rival));
    for (int64_t shot = 0; shot < shots_; ++shot) {
      const auto [own, rival, mass, second] = margins_[shot];
      const Floats size = query_lengths + lengths_[shot * job_.ways];
      const Floats loss = own - min(own, rival) + log(mass);
      Ints doubtful = in_doubt(own, rival, size, distance) | ~(loss < 1e36f);
      if (guesses_)
        doubtful |= ~(second - min(own, rival) > rounding_error(second, size));
      doubtful &= present;
      const Ints trusted = present & ~doubtful;
      tallies_[shot].correct += (trusted & (own < rival)) ? splat(1) : Floats{};
      tallies_[shot].loss += trusted ? loss : Floats{};
      if (!any_lane(doubtful)) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (doubtful[lane]) rescorer_.defer(shot, rows_.slots[first + lane]);
      }
    }
  }

  const ScoreJob& job_;
  const int64_t shots_, columns_;  // counts in an episode
  const int64_t vectors_;          // in a row
  const int64_t group_;            // queries scored together
  EpisodeRows<T> rows_;
  GroupProduct<T> product_;
  Buffer<Floats> differences_;  // p_j - p_0 [shots, ways - 1, vectors]
  Buffer<Floats> sums_;  // of the supports so far [ways, vectors], and then p_0
  Buffer<float> counts_;  // of the supports so far [ways]
  Buffer<Margin> margins_;
  Buffer<Tally> tallies_;
  Buffer<float> lengths_;  // |p|^2 [shots, ways]
  Buffer<double> centre_sum_;
  Buffer<Real<T>> centre_;
  Rescorer<T> rescorer_;
  int32_t* guesses_ = nullptr;  // this episode's
};

inline void score_episodes(const ScoreJob& job, int threads) {
  with_element_type(job.table.dtype, [&](auto element) {
    share_work(job.episodes, threads, [&](WorkQueue& queue) {
      EpisodeScorer<decltype(element)> scorer(job);
      for (int64_t episode, end; queue.take(episode, end);) {
        for (; episode < end; ++episode) scorer.score(episode);
      }
    });
  });
}
