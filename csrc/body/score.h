// Whole episodes: gather, average, distances and softmax, for all shots at once.
//
// A softmax ignores a common shift, so class j is scored against class 0:
//   |q - p_j|^2 - |q - p_0|^2 = |p_j|^2 - |p_0|^2 - 2 q.(p_j - p_0),
// which takes ways - 1 products. Rows are centred on class 0's prototype at the smallest shot.
// docs/kernels.md explains when a query is doubted and rescored.

// The lanes for which float32 cannot vouch. `own` and `rival` score the true class and the nearest
// other one, `size` is |q|^2 + |p_0|^2, and `distance` is about the larger of their distances.
FASTPROTO_INLINE Ints in_doubt(Floats own, Floats rival, Floats size, Floats distance) {
  const Floats error = (size + abs(max(own, rival))) * 0x1p-19f + 1e-30f;
  const Ints decided = (abs(own - rival) > error) & (error < 1e20f);
  const Ints cancelled = (size > 16 * distance) & (error > 1e-4f) & (rival - own - error < 20);
  return ~decided | cancelled;
}

// One thread's buffers, and the steps of one episode.
template <class T>
class EpisodeScorer {
 public:
  explicit EpisodeScorer(const ScoreJob& job)
      : job_(job),
        shots_(job.shots.size()),
        supports_(job.ways * job.shots.back()),
        queries_(job.ways * job.queries),
        columns_((job.ways - 1) * shots_),
        vectors_(ceil_div(job.table.dim, kLanes)),
        group_(GroupProduct<T>::rows_in_group(job.table.dim, columns_)),
        product_(job.table.dim, columns_),
        differences_(columns_ * vectors_),
        sums_(job.ways * vectors_),
        margins_(shots_),
        tallies_(shots_),
        lengths_(job.ways * shots_),
        centre_sum_(job.table.dim),
        centre_(job.table.dim),
        rows_(supports_ + queries_ + kLanes),
        upcoming_(supports_ + queries_),
        rescorer_(job) {}

  void score(int64_t episode) {
    const int64_t* support = job_.support + episode * supports_;
    const int64_t* query = job_.query + episode * queries_;
    std::fill_n(&tallies_[0], shots_, Tally{});
    locate_rows(support, query, episode + 1 < job_.episodes);
    find_centre();
    average_supports();
    for (int64_t first = 0; first < queries_; first += group_) score_group(first);
    rescorer_.start(support, query);
    for (int64_t shot = 0; shot < shots_; ++shot) {
      const auto [correct, loss] = rescorer_.settle(shot);
      job_.correct[shot * job_.episodes + episode] =
          correct + int32_t(sum_lanes(tallies_[shot].correct));
      job_.loss[shot * job_.episodes + episode] = loss + sum_lanes(tallies_[shot].loss);
    }
  }

 private:
  // A panel's scores for one shot.
  struct Margin {
    Floats own, rival, mass;
  };
  // An episode's totals for one shot, lane by lane.
  struct Tally {
    Floats correct, loss;
  };

  void locate_rows(const int64_t* support, const int64_t* query, bool has_next) {
    auto address = [&](int64_t row) { return job_.table.row<T>(row); };
    const T** to = std::transform(support, support + supports_, &rows_[0], address);
    to = std::transform(query, query + queries_, to, address);
    std::fill_n(to, kLanes, rows_[0]);  // completes the last panel
    // In order of use: this episode's later queries, then what the next one starts with.
    const int64_t first_group = std::min(queries_, group_);
    const T** next = std::copy(rows_ + supports_ + first_group, to, &upcoming_[0]);
    if (has_next) support += supports_, query += queries_;
    next = std::transform(support, support + supports_, next, address);
    std::transform(query, query + first_group, next, address);
  }

  void find_centre() {
    const int64_t k = job_.shots[0], dim = job_.table.dim;
    std::fill_n(&centre_sum_[0], dim, 0.0);
    for (int64_t slot = 0; slot < k; ++slot) add_exactly(rows_[slot], dim, centre_sum_);
    const double weight = 1.0 / k;
    for (int64_t channel = 0; channel < dim; ++channel) {
      centre_[channel] = centre_sum_[channel] * weight;
    }
  }

  FASTPROTO_OUTLINE void average_supports() {
    const Real<T>* centre = centre_;
    const int64_t dim = job_.table.dim, vectors = vectors_;
    const Floats* first_sum = sums_;
    Floats* difference = differences_;
    std::fill_n(&sums_[0], job_.ways * vectors, Floats{});
    for (int64_t shot = 0, summed = 0; shot < shots_; summed = job_.shots[shot++]) {
      const int64_t k = job_.shots[shot];
      const float weight = 1.0f / k;
      for (int64_t way = 0; way < job_.ways; ++way) {
        const T* const* supports = rows_ + way * job_.shots.back();
        Floats* sum = sums_ + way * vectors;
        auto add = [&](const T* row, auto then) __attribute__((always_inline)) {
          for_each_vector(dim, 0, vectors, [&](int64_t at, auto reader) {
            then(at, sum[at] += reader.centred(row, centre));
          });
        };
        for (int64_t slot = summed; slot < k - 1; ++slot)
          add(supports[slot], [](int64_t, Floats) {});
        DotProduct length;
        add(supports[k - 1], [&](int64_t at, Floats total) {
          length.add(total, total);
          if (way) difference[at] = total - first_sum[at];
        });
        if (way) difference += vectors;
        lengths_[shot * job_.ways + way] = length.total() * weight * weight;
      }
    }
  }

  void score_group(int64_t first) {
    const int64_t count = std::min(group_, queries_ - first);
    const int64_t panels = ceil_div(count, kLanes);
    // This group's part of the upcoming rows.
    const int64_t ahead_begin = first * (supports_ + queries_) / queries_;
    const int64_t ahead_end = (first + count) * (supports_ + queries_) / queries_;
    product_.multiply(rows_ + supports_ + first, panels, centre_, differences_, vectors_,
                      upcoming_ + ahead_begin, ahead_end - ahead_begin);
    for (int64_t panel = 0; panel < panels; ++panel) {
      find_margins(first + panel * kLanes, product_.products(panel));
      tally(first + panel * kLanes, product_.lengths(panel));
    }
  }

  // `first` numbers the panel's first query, and `products` is [shots, ways - 1].
  FASTPROTO_OUTLINE void find_margins(int64_t first, Floats* products) {
    const int32_t ways = job_.ways, queries = job_.queries;
    const Ints labels = (lane_numbers() + int32_t(first)) / queries;
    const int32_t first_label = std::max(labels[0], 1);
    const int32_t last_label = std::min(labels[kLanes - 1], ways - 1);
    for (int64_t shot = 0; shot < shots_; ++shot, products += ways - 1) {
      const float* lengths = lengths_ + shot * ways;
      const float weight = -2.0f / job_.shots[shot];
      Floats best = {}, second = splat(kInfinity), own = {};
      for (int32_t way = 1; way < ways; ++way) {
        const Floats score = products[way - 1] =
            lengths[way] - lengths[0] + weight * products[way - 1];
        second = min(max(best, score), second);
        best = min(best, score);
      }
      Floats mass = exp_nonpositive(best);
      for (int32_t way = 1; way < ways; ++way) mass += exp_nonpositive(best - products[way - 1]);
      for (int32_t way = first_label; way <= last_label; ++way) {
        own = labels == way ? products[way - 1] : own;
      }
      margins_[shot] = {own, own == best ? second : best, mass};
    }
  }

  // Adds a panel's decisions and losses to the totals, or defers them.
  FASTPROTO_OUTLINE void tally(int64_t first, Floats query_lengths) {
    const Ints present = lane_numbers() < int32_t(queries_ - first);
    // At the smallest shot, |q|^2 is the distance to class 0, which makes the scores absolute.
    const Floats distance = abs(query_lengths + max(margins_[0].own, margins_[0].rival));
    for (int64_t shot = 0; shot < shots_; ++shot) {
      const auto [own, rival, mass] = margins_[shot];
      const Floats size = query_lengths + lengths_[shot * job_.ways];
      const Floats loss = own - min(own, rival) + log(mass);
      const Ints doubtful = (in_doubt(own, rival, size, distance) | ~(loss < 1e36f)) & present;
      const Ints trusted = present & ~doubtful;
      tallies_[shot].correct += (trusted & (own < rival)) ? splat(1) : Floats{};
      tallies_[shot].loss += trusted ? loss : Floats{};
      if (!any_lane(doubtful)) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (doubtful[lane]) rescorer_.defer(shot, first + lane);
      }
    }
  }

  const ScoreJob& job_;
  const int64_t shots_, supports_, queries_, columns_;  // counts in an episode
  const int64_t vectors_;                               // in a row
  const int64_t group_;                                 // queries scored together
  GroupProduct<T> product_;
  Buffer<Floats> differences_;  // k (p_j - p_0) [shots, ways - 1, vectors]
  Buffer<Floats> sums_;         // of the supports so far [ways, vectors]
  Buffer<Margin> margins_;
  Buffer<Tally> tallies_;
  Buffer<float> lengths_;  // |p|^2 [shots, ways]
  Buffer<double> centre_sum_;
  Buffer<Real<T>> centre_;
  Buffer<const T*> rows_;  // supports, then queries
  Buffer<const T*> upcoming_;
  Rescorer<T> rescorer_;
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
