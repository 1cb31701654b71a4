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
        lengths_(job.episodes * shots_ * job.ways),
        sizes_(job.episodes),
        block_(kColumns * vectors_),
        block_lengths_(kColumns + kLanes),
        products_(job.table.rows * kColumns + kStrip) {}

  void score() {
    for (int64_t visit = 0; visit < job_.episodes * job_.ways; ++visit) {
      visits_[supports_.class_of(job_.support[visit * slots_])].push_back(visit);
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
  static constexpr int64_t kColumns = 128,
                           kStrip = 32;  // of the table, and summed in registers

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
                          [&](int64_t i) { return products_ + rows[i] * kColumns; });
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
        for (int64_t i = 0; i < slot; ++i) others += rows[i] < 0 ? 0 : column[rows[i] * kColumns];
        const float own = column[rows[slot] * kColumns];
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

  // Scores the queries of one class that are in the block first..last.
  void judge(int64_t number, int64_t first, int64_t last) {
    // The class's columns, from a vector's boundary.
    const int64_t begin = std::max(queries_.starts[number] - first, int64_t{0}) / kLanes * kLanes;
    const int64_t width =
        round_up(std::min(queries_.starts[number + 1], last) - first - begin, kStrip);
    for_each_visit(number, [&](auto each) {
      const int64_t ways = job_.ways, queries = job_.queries, cells = shots_ * (ways - 1);
      Judge<Rescorer<T>> judge(job_);
      Buffer<float> means((shots_ + cells) * width + kLanes);
      Buffer<Floats> products(cells);
      Buffer<int64_t> slots(job_.truth ? ways * queries : queries);
      Buffer<int32_t> columns((job_.truth ? ways * queries : queries) + kLanes);
      each([&](int64_t episode, int64_t way) {
        const int64_t* query = job_.query + episode * ways * queries;
        int64_t count = 0;
        for (auto [slot, end] = slots_of(episode, way); slot < end; ++slot) {
          const int64_t place = query[slot] < 0 ? -1 : queries_.places[query[slot]];
          slots[count] = slot, columns[count] = place - first - begin;
          count += (place >= first) & (place < last);
        }
        if (!count) return;
        std::fill_n(columns + count, kLanes, columns[0]);
        average_products(episode, begin, width, means);
        const float* lengths = &lengths_[episode * shots_ * ways];
        judge.start(episode, lengths, sizes_[episode]);
        for (int64_t i = 0; i < count; i += kLanes) {
          const int64_t held = std::min<int64_t>(kLanes, count - i);
          Floats own, with_first;
          pick(block_lengths_ + begin, 0, 1, columns + i, held, &own);
          pick(means, 0, 1, columns + i, held, &with_first);
          pick(means + shots_ * width, width, cells, columns + i, held, products);
          judge.add({products, own, own + lengths[0] - 2 * with_first, Ints{} + int32_t(way),
                     slots + i, held});
        }
        judge.finish();
      });
    });
  }

  // Fills rows of `width` columns with q.p_0 [shots], and then q.(p_j - p_0) [shots, ways - 1].
  FASTPROTO_OUTLINE void average_products(int64_t episode, int64_t begin, int64_t width,
                                          float* means) const {
    constexpr int kVectors = kStrip / kLanes;
    const int64_t ways = job_.ways, shots = shots_, slots = slots_, *ends = job_.shots.data();
    const int64_t* rows = job_.support + episode * ways * slots;
    const float* table = products_ + begin;
    for (int64_t way = 0; way < ways; ++way, rows += slots) {
      const int64_t step = (way ? ways - 1 : 1) * width;
      for (int64_t column = 0; column < width; column += kStrip) {
        Floats sums[kVectors] = {};
        int32_t count = 0;
        float *first = means + column, *to = first + (way ? shots + way - 1 : 0) * width;
        for (int64_t shot = 0, slot = 0; shot < shots; ++shot, first += width, to += step) {
          for (const int64_t end = ends[shot]; slot < end; ++slot) {
            if (rows[slot] < 0) continue;
            const float* from = table + rows[slot] * kColumns + column;
            FASTPROTO_UNROLL
            for (int i = 0; i < kVectors; ++i) sums[i] += load<Floats>(from + i * kLanes);
            ++count;
          }
          const float weight = 1.0f / count;
          FASTPROTO_UNROLL
          for (int i = 0; i < kVectors; ++i) {
            store(to + i * kLanes,
                  sums[i] * weight - (way ? load<Floats>(first + i * kLanes) : Floats{}));
          }
        }
      }
    }
  }

  // to[r] = row r of `from` at the first `held` of `columns`, for `rows` rows `stride` apart.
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
  std::vector<float> lengths_;                // |p|^2 [episodes, shots, ways]
  std::vector<float> sizes_;                  // the largest |s|^2 [episodes]
  Buffer<Floats> block_;                      // centred [columns, vectors]
  Buffer<float> block_lengths_;
  Buffer<float> products_;  // [the table's rows, kColumns]
};

inline void score_by_table(const ScoreJob& job, const TableJob& tables, int threads) {
  with_element_type(job.table.dtype, [&](auto element) {
    TableScorer<decltype(element)>(job, tables, threads).score();
  });
}
