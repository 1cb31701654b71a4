// Inner products with an episode's rows: from their Gram matrix where that pays, or else from the
// rows themselves.

// How many products of `ways` centroids with the rows a head takes at each shot count.
struct Demand {
  double with_all_rows;
  double among_queries;  // of mixes of the queries, with the queries
  bool needs_query_gram = false;
};

class Products {
 public:
  Products(const ScoreJob& job, const Episode& episode)
      : ways_(job.ways), dim_(job.table.dim), vectors_(vectors_in(dim_)), episode_(episode) {}

  void prepare(const Demand& demand) {
    pack_panels();
    ahead_ = {episode_.upcoming.data(), int64_t(episode_.upcoming.size())};
    gram_rows_ = cheapest_gram(demand);
    fill_gram();
    mixed_.resize(ways_, vectors_);
  }

  // out[k][j] = (the sum of mixes[k][i] x_i over the i in `from`) . x_j, for j below `to`.
  void of_mixes(const PackMatrix& mixes, int64_t count, Range from, int64_t to,
                const PackMatrix& out) {
    if (std::max(from.end, to) <= gram_rows_) {
      mix(mixes, count, from, gram_, to, out);
    } else {
      if (count > 1 && has_one_class_a_row(mixes, from)) {
        add_up_classes(mixes, from);
      } else {
        mix(mixes, count, from, episode_.rows, dim_, mixed_);
      }
      of_points(mixed_, count, to, out);
    }
  }

  // out[k][j] = points[k] . x_j, for j below `to`.
  void of_points(const PackMatrix& points, int64_t count, int64_t to, const PackMatrix& out) {
    for (int64_t v = 0; v < vectors_in(to); ++v) multiply(points, count, v, out);
  }

  const Floats* lengths() const { return &lengths_[0]; }  // squared
  const PackMatrix& gram() const { return gram_; }

 private:
  // The number of leading rows whose Gram matrix leaves the fewest multiply-adds to do.
  int64_t cheapest_gram(const Demand& demand) const {
    const int64_t queries = episode_.queries();
    auto cost = [&](int64_t held) {
      auto product = [&](double rows) { return ways_ * rows * (rows <= held ? rows : 2 * dim_); };
      double total = 0.5 * held * (held + kLanes) * dim_;
      for (const int64_t supports : episode_.supports.counts) {
        const int64_t end = queries + supports;
        total += demand.with_all_rows * product(end) + demand.among_queries * product(queries);
      }
      return total;
    };
    int64_t best = demand.needs_query_gram ? queries : 0;
    for (const int64_t held : {queries, episode_.count()}) {
      if (cost(held) < cost(best)) best = held;
    }
    return best;
  }

  // As class means and BD-CSPN's centroids do, whose product with the rows is mostly of zeros.
  bool has_one_class_a_row(const PackMatrix& mixes, Range from) const {
    for (int64_t v = from.begin / kLanes; v < vectors_in(from.end); ++v) {
      Ints classes = {};
      for (int64_t k = 0; k < ways_; ++k) classes -= mixes[k][v] != 0;
      if (any_lane(classes > 1)) return false;
    }
    return true;
  }

  void add_up_classes(const PackMatrix& mixes, Range from) {
    const int64_t vectors = vectors_;
    for (int64_t k = 0; k < ways_; ++k) {
      Floats* sum = mixed_[k];
      std::fill_n(sum, vectors, Floats{});
      for (int64_t i = from.begin; i < from.end; ++i) {
        const float weight = mixes.scalars(k)[i];
        if (weight == 0) continue;
        const Floats* row = episode_.rows[i];
        for (int64_t v = 0; v < vectors; ++v) sum[v] += weight * row[v];
      }
    }
  }

  void pack_panels() {
    const int64_t count = episode_.count();
    panels_.resize(vectors_in(count), vectors_ * kLanes);
    lengths_.resize(count);
    zeros_.assign(dim_, 0);
    totals_.resize(1, count);
    for (int64_t v = 0; v < vectors_in(count); ++v) {
      const float* rows[kLanes];
      for (int64_t lane = 0, i = v * kLanes; lane < kLanes; ++lane, ++i) {
        rows[lane] = i < count ? episode_.rows.scalars(i) : zeros_.scalars();
      }
      lengths_[v] = pack_panel(rows, zeros_.scalars(), vectors_ * kLanes, 0, vectors_, panels_[v]);
    }
  }

  // out[k][v] = points[k] . panel v
  void multiply(const PackMatrix& points, int64_t count, int64_t v, const PackMatrix& out) {
    const int64_t depth = ceil_div(vectors_, ceil_div(vectors_, kMaxDepth));
    const int64_t tiles = ceil_div(count, kTileWidth);
    const int64_t ahead = std::min(tiles * kAheadPerTile, ahead_.count);
    touch_pages(ahead_.rows, ahead, dim_);
    Floats* totals = totals_[0];
    std::fill_n(totals, count, Floats{});
    for (int64_t begin = 0; begin < vectors_; begin += depth) {
      Prefetcher<float> prefetcher{{ahead_.rows, ahead, begin * kLanes}, kAheadPerTile};
      multiply_panel(panels_[v] + begin * kLanes, points[0] + begin, count, points.stride(),
                     std::min(depth, vectors_ - begin), prefetcher, totals);
    }
    ahead_.rows += ahead, ahead_.count -= ahead;
    for (int64_t k = 0; k < count; ++k) out[k][v] = totals[k];
  }

  void fill_gram() {
    const int64_t vectors = vectors_in(gram_rows_);
    gram_.resize(gram_rows_, vectors);
    for (int64_t v = 0; v < vectors; ++v) {
      const int64_t first = v * kLanes, end = std::min(first + kLanes, gram_rows_);
      multiply(episode_.rows, end, v, gram_);
      for (int64_t i = first; i < end; ++i) {
        float* row = gram_.scalars(i);
        for (int64_t j = 0; j < first; ++j) row[j] = gram_.scalars(j)[i];
      }
    }
  }

  static constexpr int64_t kAheadPerTile = 2;  // rows to prefetch

  const int64_t ways_, dim_, vectors_;
  const Episode& episode_;
  int64_t gram_rows_ = 0;
  Lookahead<float> ahead_ = {};  // the rows that are still to be prefetched
  PackMatrix panels_;  // the rows again, kLanes to a panel, as common/product.h packs them
  PackMatrix gram_;    // [gram rows, gram rows]
  PackMatrix mixed_;   // [ways, dim]
  PackMatrix totals_;  // [1, rows] whole vectors: one panel's products
  PackRow lengths_, zeros_;
};
