// An episode's rows in float32: its queries, and then its supports shot by shot, so that each shot
// count takes a leading block. Empty slots are left out.

class Episode {
 public:
  Episode(const ScoreJob& job, const OpenSet& open) : job_(job), open_(open), dim_(job.table.dim) {}

  template <class T>
  void gather(int64_t episode, const Preparation& preparation) {
    list_rows(episode);
    rows.resize(count(), vectors_in(dim_));
    scratch_.resize(2, vectors_in(dim_) * sizeof(Real<T>) / sizeof(float));
    read_rows<T>(preparation);
    if (preparation.origin == Origin::queries) centre_on_queries();
    if constexpr (std::is_same_v<T, float>) list_upcoming(episode + 1);
  }

  int64_t count() const { return sources_.size(); }
  int64_t queries() const { return slots.size(); }
  int64_t rows_at(int64_t shot) const { return queries() + supports.counts[shot]; }

  PackMatrix rows;             // [count, dim], padded with zeros to whole vectors
  std::vector<int64_t> slots;  // [queries]: each one's place among the queries, then the outliers
  Supports supports;
  std::vector<const float*> upcoming;  // the next episode's rows, if float32, to prefetch

 private:
  struct Query {
    uint64_t hash;
    int64_t index, slot;
    bool operator<(const Query& other) const { return hash < other.hash; }
  };

  // Slots, and often row indices, are sorted by class. In the order of a hash, neither rounding nor
  // a tie among neighbours can tell a query's label.
  void list_rows(int64_t episode) {
    const int64_t known = job_.ways * job_.queries;
    shuffled_.clear(), sources_.clear(), slots.clear();
    for (int64_t slot = 0; slot < known + open_.count; ++slot) {
      const int64_t index = slot < known ? job_.query[episode * known + slot]
                                         : open_.outliers[episode * open_.count + slot - known];
      if (index >= 0) shuffled_.push_back({scramble(index), index, slot});
    }
    std::sort(shuffled_.begin(), shuffled_.end());
    for (const auto& [_, index, slot] : shuffled_) {
      sources_.push_back(row_of(job_.pool, index)), slots.push_back(slot);
    }
    supports.locate(job_, episode);
    sources_.insert(sources_.end(), supports.rows.begin(), supports.rows.end());
  }

  void list_upcoming(int64_t episode) {
    upcoming.clear();
    if (episode == job_.episodes) return;
    auto add = [&](const Table& table, const int64_t* indices, int64_t slots) {
      for (int64_t at = episode * slots; at < (episode + 1) * slots; ++at) {
        if (indices[at] >= 0) upcoming.push_back(table.row<float>(indices[at]));
      }
    };
    add(job_.pool, job_.query, job_.ways * job_.queries);
    add(job_.pool, open_.outliers, open_.count);
    add(job_.table, job_.support, job_.ways * job_.shots.back());
  }

  static uint64_t scramble(uint64_t x) {
    for (int round = 0; round < 3; ++round) x = (x ^ x >> 31) * 0x9E3779B97F4A7C15 + 1;
    return x;
  }

  template <class T>
  const T* source(int64_t i) const {
    return static_cast<const T*>(sources_[i]);
  }

  template <class T>
  FASTPROTO_OUTLINE void read_rows(const Preparation& preparation) {
    using R = Real<T>;
    const int64_t dim = dim_;
    const bool is_unit = preparation.scale == Scale::unit;
    R *copy = reinterpret_cast<R*>(scratch_[0]), *origin = reinterpret_cast<R*>(scratch_[1]);
    // Rows that keep their lengths share one scale, at which their squares are within range.
    R peak = 0;
    for (int64_t i = 0; i < count() && !is_unit; ++i) {
      prefetch<T>(i + 2);
      peak = std::max(peak, peak_of(read_row(source<T>(i), dim, copy), dim));
    }
    const R shared_scale = scale_for_peak(peak);
    std::fill_n(origin, dim, 0);
    for (int64_t i = 0; i < count(); ++i) {
      if (is_unit) prefetch<T>(i + 2);
      const R* values = read_row(source<T>(i), dim, copy);
      if (preparation.power) values = signed_power(values, dim, *preparation.power, copy);
      const R scale = is_unit ? unit_scale(values, dim) : shared_scale;
      // Subtracting the first row before narrowing keeps the digits under a shared offset.
      if (i == 0 && preparation.origin == Origin::queries) {
        for (int64_t at = 0; at < dim; ++at) origin[at] = values[at] * scale;
      }
      rows[i][(dim - 1) / kLanes] = Floats{};
      float* __restrict row = rows.scalars(i);
      for (int64_t at = 0; at < dim; ++at) row[at] = values[at] * scale - origin[at];
    }
  }

  template <class T>
  FASTPROTO_INLINE void prefetch(int64_t i) const {
    if (i >= count()) return;
    const T* row = source<T>(i);
    for (int64_t at = 0; at < dim_; at += 64 / sizeof(T)) __builtin_prefetch(row + at);
  }

  void centre_on_queries() {
    const int64_t vectors = vectors_in(dim_);
    Floats* mean = scratch_[0];
    std::fill_n(mean, vectors, Floats{});
    for (int64_t i = 0; i < queries(); ++i) {
      const Floats* row = rows[i];
      for (int64_t v = 0; v < vectors; ++v) mean[v] += row[v];
    }
    for (int64_t v = 0; v < vectors; ++v) mean[v] /= float(queries());
    for (int64_t i = 0; i < count(); ++i) {
      Floats* row = rows[i];
      for (int64_t v = 0; v < vectors; ++v) row[v] -= mean[v];
    }
  }

  const ScoreJob& job_;
  const OpenSet& open_;
  const int64_t dim_;
  std::vector<Query> shuffled_;
  std::vector<Row> sources_;  // [count]
  PackMatrix scratch_;
};
