// Episodes that use the same pairs of rows again and again, scored from a table of their products.
//
// Products are linear, so q.p is the mean of q.s over a prototype's supports, and |p|^2 the mean of
// s.s'. The table is never whole: it holds every support against one block of queries, which serves
// all the episodes before the next block takes its place.

template <class T>
class TableScorer {
 public:
  TableScorer(const ScoreJob& job, const TableJob& tables, int threads)
      : job_(job),
        tables_(tables),
        threads_(threads),
        shots_(job.shots.size()),
        slots_(job.shots.back()),
        vectors_(ceil_div(job.table.dim, kLanes)),
        supports_(tables.classes, job.table.rows),
        queries_(tables.pool_classes, job.pool.rows),
        visits_(tables.classes.count),
        classes_(job.episodes * job.ways),
        lengths_(job.episodes * shots_ * job.ways),
        sizes_(job.episodes),
        block_(kColumns * vectors_),
        block_lengths_(kColumns + kLanes),
        products_(job.table.rows * kPitch) {}

  void score() {
    for (int64_t visit = 0; visit < job_.episodes * job_.ways; ++visit) {
      classes_[visit] = supports_.class_of(job_.support[visit * slots_]);
      visits_[classes_[visit]].push_back(visit);
    }
    measure_prototypes();
    for (int64_t first = 0, last; first < queries_.starts.back(); first = last) {
      last = queries_.end_of_block(first);
      fill_table(job_.pool, queries_, first, last, 0, supports_.starts.back());
      for (int64_t number = queries_.class_at(first); queries_.starts[number] < last; ++number) {
        if (queries_.starts[number + 1] > queries_.starts[number]) judge(number, first, last);
      }
    }
  }

 private:
  // The table's rows are an odd number of cache lines apart, so that they spread over a cache's
  // sets.
  static constexpr int64_t kColumns = 128, kPitch = kColumns + 16;
  static constexpr int64_t kRoundBytes = 1 << 20;  // of a round's means
  static constexpr size_t kAhead = 8;              // pairs, by which their slots are prefetched

  // A bank's rows in a line, class after class.
  struct Line {
    Line(const Classes& classes, int64_t table_rows) : starts{0}, places(table_rows) {
      for (int64_t number = 0; number < classes.count; ++number) {
        for (int64_t i = 0; i < classes.sizes[number]; ++i) {
          places[classes.row(number, i)] = rows.size();
          rows.push_back(classes.row(number, i));
        }
        starts.push_back(rows.size());
      }
    }
    int64_t class_at(int64_t place) const {
      return std::upper_bound(starts.begin(), starts.end(), place) - starts.begin() - 1;
    }
    int64_t class_of(int64_t row) const { return class_at(places[row]); }
    // Whole classes while they fit, or else an even share of a large one.
    int64_t end_of_block(int64_t first) const {
      const int64_t left = starts[class_at(first) + 1] - first;
      if (left <= kColumns) return starts[class_at(first + kColumns)];
      return first + round_up(ceil_div(left, ceil_div(left, kColumns)), kLanes);
    }

    std::vector<int64_t> rows, starts, places;
  };

  // The products of supports begin..end with the block first..last of `line`.
  void fill_table(const Table& table, const Line& line, int64_t first, int64_t last, int64_t begin,
                  int64_t end) {
    tables_.poll();
    const auto* centre = static_cast<const Real<T>*>(tables_.centre);
    for (int64_t column = 0; column < last - first; ++column) {
      const T* row = table.row<T>(line.rows[first + column]);
      Floats* centred = block_ + column * vectors_;
      DotProduct length;
      for_each_vector(table.dim, 0, vectors_, [&](int64_t at, auto reader) {
        centred[at] = reader.centred(row, centre);
        length.add(centred[at], centred[at]);
      });
      block_lengths_[column] = length.total();
    }
    const int64_t* rows = supports_.rows.data();
    const int64_t group = GroupProduct<T>::rows_in_group(table.dim, last - first);
    share_work(ceil_div(end - begin, group), threads_, [&](WorkQueue& queue) {
      RowProjector<T> projector(job_.table, centre, last - first);
      for (int64_t from, to; queue.take(from, to);) {
        projector.project(rows, begin + from * group, std::min(begin + to * group, end), end,
                          block_, vectors_,
                          [&](int64_t i) { return products_ + rows[i] * kPitch; });
      }
    });
  }

  // Calls work(episode, way) for each visit to a class; `make_work` runs once on each thread.
  template <class MakeWork>
  void for_each_visit(int64_t number, MakeWork make_work) {
    const std::vector<int64_t>& visits = visits_[number];
    share_work(visits.size(), threads_, [&](WorkQueue& queue) {
      make_work([&](auto work) {
        for (int64_t i, end; queue.take(i, end);) {
          for (; i < end; ++i) work(visits[i] / job_.ways, visits[i] % job_.ways);
        }
      });
    });
  }

  void measure_prototypes() {
    for (int64_t number = 0; number < tables_.classes.count; ++number) {
      const int64_t begin = supports_.starts[number], end = supports_.starts[number + 1];
      for (int64_t first = begin; first < end && !visits_[number].empty(); first += kColumns) {
        const int64_t last = std::min(first + kColumns, end);
        fill_table(job_.table, supports_, first, last, begin, end);
        for_each_visit(number, [&](auto each) {
          each([&](int64_t episode, int64_t way) { add_lengths(episode, way, first, last); });
        });
      }
    }
  }

  // Adds the pairs of a way's supports of which the later one is in the block first..last.
  void add_lengths(int64_t episode, int64_t way, int64_t first, int64_t last) {
    const int64_t* rows = job_.support + (episode * job_.ways + way) * slots_;
    double sum = 0, count = 0;
    for (int64_t shot = 0, slot = 0; shot < shots_; ++shot) {
      for (; slot < job_.shots[shot]; ++slot) {
        if (rows[slot] < 0) continue;
        ++count;
        const int64_t place = supports_.places[rows[slot]];
        if (place < first || place >= last) continue;
        const float* column = products_ + (place - first);
        double others = 0;
        for (int64_t i = 0; i < slot; ++i) others += rows[i] < 0 ? 0 : column[rows[i] * kPitch];
        const float own = column[rows[slot] * kPitch];
        sum += own + 2 * others;
        sizes_[episode] = std::max(sizes_[episode], own);
      }
      lengths_[(episode * shots_ + shot) * job_.ways + way] += sum / (count * count);
    }
  }

  std::pair<int64_t, int64_t> slots_of(int64_t episode, int64_t way) const {
    if (!job_.truth) return {way * job_.queries, (way + 1) * job_.queries};
    const int32_t* truth = job_.truth + episode * job_.ways * job_.queries;
    const auto [begin, end] = std::equal_range(truth, truth + job_.ways * job_.queries, way);
    return {begin - truth, end - truth};
  }

  // The queries of one visit that are in the block in hand.
  struct Visit {
    int64_t episode, way, count;
    int64_t first;  // of its slots and columns in the round's lists: a whole number of panels
  };

  // Some visits to one class, whose prototypes are averaged a class of supports at a time. That
  // class's rows of the table then serve many of them from the first-level cache.
  struct Round {
    std::vector<Visit> visits;
    std::vector<int64_t> slots;
    std::vector<int32_t> columns;
    std::vector<int32_t> order, ends;  // of the pairs visit * ways + way, by class
  };

  // Scores the queries of one class that are in the block first..last.
  void judge(int64_t number, int64_t first, int64_t last) {
    const int64_t begin = std::max(queries_.starts[number], first) - first;
    const int64_t vectors =
        ceil_div(std::min(queries_.starts[number + 1], last) - first - begin, kLanes);
    const int64_t ways = job_.ways, cells = shots_ * ways;
    const int64_t most_panels = ceil_div(job_.truth ? ways * job_.queries : job_.queries, kLanes);
    const int64_t full = std::max<int64_t>(1, kRoundBytes / (cells * sizeof(Floats)));
    for_each_visit(number, [&](auto each) {
      Judge<Rescorer<T>> judge(job_);
      Buffer<Floats> means((full + most_panels) * cells);  // q.p [panels, ways, shots]
      Buffer<Floats> sums(shots_ * vectors + 1), differences(cells);
      Round round;
      auto finish_round = [&] {
        sort_by_class(round);
        for (size_t i = 0; i < round.order.size(); ++i) {
          const Visit& visit = round.visits[round.order[i] / ways];
          if (i + kAhead < round.order.size()) prefetch_slots(round, round.order[i + kAhead]);
          const int64_t way = round.order[i] % ways;
          average_products(job_.support + (visit.episode * ways + way) * slots_, products_ + begin,
                           vectors, sums);
          for (int64_t at = visit.first; at < visit.first + visit.count; at += kLanes) {
            pick(reinterpret_cast<const float*>(&sums[0]), vectors * kLanes, shots_,
                 &round.columns[at], visit.first + visit.count - at,
                 means + at / kLanes * cells + way * shots_);
          }
        }
        for (const Visit& visit : round.visits)
          judge_visit(judge, round, visit, begin, means, differences);
        round.visits.clear(), round.slots.clear(), round.columns.clear();
      };
      each([&](int64_t episode, int64_t way) {
        add_visit(round, episode, way, first + begin, last);
        if (int64_t(round.slots.size()) >= full * kLanes) finish_round();
      });
      finish_round();
    });
  }

  void add_visit(Round& round, int64_t episode, int64_t way, int64_t first, int64_t last) const {
    const int64_t *query = job_.query + episode * job_.ways * job_.queries,
                  start = round.slots.size();
    for (auto [slot, end] = slots_of(episode, way); slot < end; ++slot) {
      const int64_t place = query[slot] < 0 ? -1 : queries_.places[query[slot]];
      if (place < first || place >= last) continue;
      round.slots.push_back(slot), round.columns.push_back(place - first);
    }
    const int64_t count = round.slots.size() - start;
    if (count) round.visits.push_back({episode, way, count, start});
    round.slots.resize(start + round_up(count, kLanes)), round.columns.resize(round.slots.size());
  }

  void sort_by_class(Round& round) const {
    const int64_t ways = job_.ways;
    round.order.resize(round.visits.size() * ways);
    // With more classes than pairs, few pairs would share one.
    if (tables_.classes.count > int64_t(round.order.size())) {
      return std::iota(round.order.begin(), round.order.end(), 0);
    }
    auto for_each_pair = [&](auto take) {
      for (size_t v = 0; v < round.visits.size(); ++v) {
        const int32_t* classes = &classes_[round.visits[v].episode * ways];
        for (int64_t way = 0; way < ways; ++way) take(classes[way], v * ways + way);
      }
    };
    round.ends.assign(tables_.classes.count + 1, 0);
    for_each_pair([&](int32_t number, int32_t) { ++round.ends[number + 1]; });
    std::partial_sum(round.ends.begin(), round.ends.end(), round.ends.begin());
    for_each_pair([&](int32_t number, int32_t pair) { round.order[round.ends[number]++] = pair; });
  }

  FASTPROTO_INLINE void prefetch_slots(const Round& round, int32_t pair) const {
    const int32_t ways = job_.ways;
    const int64_t* rows =
        job_.support + (round.visits[pair / ways].episode * ways + pair % ways) * slots_;
    for (int64_t slot = 0; slot < slots_ + 7; slot += 8)
      __builtin_prefetch(rows + std::min(slot, slots_ - 1));
  }

  // Fills `means` [shots, vectors] with the mean of a way's `rows` of the table, a strip at a time.
  template <int kVectors = 8>
  FASTPROTO_OUTLINE void average_products(const int64_t* rows, const float* table, int64_t vectors,
                                          Floats* means, int64_t done = 0) const {
    const int64_t shots = shots_, *ends = job_.shots.data();
    for (; done + kVectors <= vectors; done += kVectors) {
      Floats sums[kVectors] = {};
      int32_t count = 0;
      for (int64_t shot = 0, slot = 0; shot < shots; ++shot) {
        for (const int64_t end = ends[shot]; slot < end; ++slot) {
          if (rows[slot] < 0) continue;
          const float* from = table + rows[slot] * kPitch + done * kLanes;
          FASTPROTO_UNROLL
          for (int i = 0; i < kVectors; ++i) sums[i] += load<Floats>(from + i * kLanes);
          ++count;
        }
        const float weight = 1.0f / count;
        FASTPROTO_UNROLL
        for (int i = 0; i < kVectors; ++i) means[shot * vectors + done + i] = sums[i] * weight;
      }
    }
    if constexpr (kVectors > 1) {
      if (done < vectors) average_products<kVectors - 1>(rows, table, vectors, means, done);
    }
  }

  void judge_visit(Judge<Rescorer<T>>& judge, const Round& round, const Visit& visit, int64_t begin,
                   const Floats* means, Floats* differences) const {
    const int64_t ways = job_.ways, end = visit.first + visit.count;
    const float* lengths = &lengths_[visit.episode * shots_ * ways];
    judge.start(visit.episode, lengths, sizes_[visit.episode]);
    for (int64_t at = visit.first; at < end; at += kLanes) {
      const Floats* panel = means + at / kLanes * shots_ * ways;
      Floats own, *to = differences;
      for (int64_t shot = 0; shot < shots_; ++shot) {
        for (int64_t way = 1; way < ways; ++way) *to++ = panel[way * shots_ + shot] - panel[shot];
      }
      pick(block_lengths_ + begin, 0, 1, &round.columns[at], end - at, &own);
      judge.add({differences, own, own + lengths[0] - 2 * panel[0], Ints{} + int32_t(visit.way),
                 &round.slots[at], std::min<int64_t>(kLanes, end - at)});
    }
    judge.finish();
  }

  // to[r] = row r of `from` at the first `held` of `columns`, for `rows` rows `stride`
  // apart.
  static FASTPROTO_INLINE void pick(const float* from, int64_t stride, int64_t rows,
                                    const int32_t* columns, int64_t held, Floats* to) {
    const Ints at = load<Ints>(columns), is_held = lane_numbers() < int32_t(held);
    if (any_lane(is_held & (at != at[0] + lane_numbers()))) {
      for (int64_t r = 0; r < rows; ++r) to[r] = gather(from + r * stride, at);
    } else {
      for (int64_t r = 0; r < rows; ++r)
        to[r] = Floats(load<Ints>(from + r * stride + at[0]) & is_held);
    }
  }

  const ScoreJob& job_;
  const TableJob& tables_;
  const int threads_;
  const int64_t shots_, slots_, vectors_;
  const Line supports_, queries_;
  std::vector<std::vector<int64_t>> visits_;  // for each class, episode * ways + way
  std::vector<int32_t> classes_;              // [episodes, ways]
  std::vector<float> lengths_;                // |p|^2 [episodes, shots, ways]
  std::vector<float> sizes_;                  // the largest |s|^2 [episodes]
  Buffer<Floats> block_;                      // centred [columns, vectors]
  Buffer<float> block_lengths_;
  Buffer<float> products_;  // [the table's rows, kPitch]
};

inline void score_by_table(const ScoreJob& job, const TableJob& tables, int threads) {
  with_element_type(job.table.dtype, [&](auto element) {
    TableScorer<decltype(element)>(job, tables, threads).score();
  });
}
