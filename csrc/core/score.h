// Whole episodes, one at a time: gather, average and multiply, for all shots at once. Rows are
// centred on class 0's prototype at the smallest shot.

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
        packed_(job.table.dim, columns_),
        unpacked_(job.table.dim, columns_),
        differences_(columns_ * vectors_),
        sums_((job.ways + 1) * vectors_),
        counts_(job.ways),
        lengths_(job.ways * shots_),
        centre_sum_(job.table.dim),
        centre_(job.table.dim),
        judge_(job) {}

  void score(int64_t episode) {
    rows_.locate(episode);
    find_centre();
    average_supports();
    judge_.start(episode, lengths_, 0);
    for (int64_t first = 0; first < rows_.count; first += group_) {
      const int64_t count = std::min(group_, rows_.count - first);
      unpacked_.pays(count) ? score_group(unpacked_, first, count)
                            : score_group(packed_, first, count);
    }
    judge_.finish();
  }

 private:
  void find_centre() {
    const int64_t dim = job_.table.dim;
    std::fill_n(&centre_sum_[0], dim, 0.0);
    double count = 0;
    for (int64_t slot = 0; slot < job_.shots[0]; ++slot) {
      if (const T* row = rows_.supports[slot]) add_exactly(row, dim, centre_sum_), ++count;
    }
    const double weight = 1 / count;
    for (int64_t channel = 0; channel < dim; ++channel) {
      centre_[channel] = centre_sum_[channel] * weight;
    }
  }

  FASTPROTO_OUTLINE void average_supports() {
    const Real<T>* centre = centre_;
    const int64_t dim = job_.table.dim, vectors = vectors_;
    Floats *first_mean = sums_ + job_.ways * vectors, *difference = differences_;
    std::fill_n(&sums_[0], job_.ways * vectors, Floats{});
    std::fill_n(&counts_[0], job_.ways, 0.0f);
    for (int64_t shot = 0, summed = 0; shot < shots_; summed = job_.shots[shot++]) {
      for (int64_t way = 0; way < job_.ways; ++way) {
        Floats* sum = sums_ + way * vectors;
        auto add = [&](const T* row, auto then) __attribute__((always_inline)) {
          for_each_vector(dim, 0, vectors, [&](int64_t at, auto reader) {
            then(at, sum[at] += reader.centred(row, centre));
          });
        };
        // The last row is held back, to be added in the pass that writes the prototype.
        const T* last = nullptr;
        for (int64_t slot = summed; slot < job_.shots[shot]; ++slot) {
          const T* row = rows_.supports[way * job_.shots.back() + slot];
          if (!row) continue;
          if (last) add(last, [](int64_t, Floats) {});
          last = row, ++counts_[way];
        }
        const float weight = 1 / counts_[way];
        DotProduct length;
        auto write = [&](int64_t at, Floats total) __attribute__((always_inline)) {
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

  template <class Product>
  void score_group(Product& product, int64_t first, int64_t count) {
    const int64_t panels = ceil_div(count, kLanes);
    // This group's part of the upcoming rows.
    const int64_t ahead_begin = first * rows_.ahead / rows_.count;
    const int64_t ahead_end = (first + count) * rows_.ahead / rows_.count;
    product.multiply(rows_.queries + first, count, centre_, differences_, vectors_,
                     rows_.upcoming + ahead_begin, ahead_end - ahead_begin);
    for (int64_t panel = 0; panel < panels; ++panel, first += kLanes) {
      const Floats lengths = product.lengths(panel);
      judge_.add({product.products(panel), lengths, lengths, load<Ints>(rows_.labels + first),
                  rows_.slots + first, std::min<int64_t>(kLanes, rows_.count - first)});
    }
  }

  const ScoreJob& job_;
  const int64_t shots_, columns_;  // counts in an episode
  const int64_t vectors_;          // in a row
  const int64_t group_;            // queries scored together
  EpisodeRows<T> rows_;
  GroupProduct<T> packed_;
  RowProduct<T> unpacked_;
  Buffer<Floats> differences_;  // p_j - p_0 [shots, ways - 1, vectors]
  Buffer<Floats> sums_;         // of the supports so far [ways, vectors], and then p_0
  Buffer<float> counts_;        // of the supports so far [ways]
  Buffer<float> lengths_;       // |p|^2 [shots, ways]
  Buffer<double> centre_sum_;
  Buffer<Real<T>> centre_;
  Judge<Rescorer<T>> judge_;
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
