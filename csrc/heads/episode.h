// An episode at one shot, known only by the products of its rows, and the steps that work on it.

// The rounding error of a product, as a share of its rows' squared lengths. It is several times the
// largest that occurs, and the steps carry it through to the logits.
template <class R>
constexpr R kRounding = std::is_same_v<R, float> ? 0x1p-21 : 0x1p-46;

// The most that a job's episodes can hold, which sizes the buffers.
struct Capacity {
  int64_t ways, supports, queries;

  int64_t columns() const { return round_up(queries, kLanes) + supports; }
};

// Columns are the queries, padded to a whole pack, and then the supports. A shot's matrices are
// therefore leading blocks of the next one's.
template <class R>
class Episode {
 public:
  Episode(const Table& table, Capacity most)
      : ways(most.ways),
        counts(ways),
        logits(ways, most.columns()),
        full_dim_(table.dim),
        rows_(table, most.supports),
        gathered_(most.supports, most.columns()),
        rewritten_(most.supports, most.columns()),
        mixes_(ways, table.dim),
        vectors_(4, most.columns()) {
    gathered_lengths_ = vectors_[0], lengths = vectors_[1], noise = vectors_[2],
    errors = vectors_[3];
  }

  // Multiplies the first `count` supports by each other and, unless deferred, by the queries.
  void gather(const Method& method, const Supports& given, int64_t count, const Queries& asked,
              const std::vector<Row>& upcoming) {
    labels = given.labels.data(), queries = asked.count(), offset = round_up(queries, kPack<R>);
    gathered_count_ = count, supports = 0;
    deferred_ = method.needs == Needs::gram ? asked.rows.data() : nullptr;
    rows_.expect(upcoming.data(), upcoming.size());
    if (method.centres) rows_.centre_on(given.rows.data(), ways);
    if (method.needs == Needs::cross) {
      rows_.hold(given.rows.data(), count, gathered_lengths_ + offset);
    } else {
      rows_.hold(given.rows.data(), count, gathered_.from(0, offset));
      for (int64_t i = 0; i < count; ++i) gathered_lengths_[offset + i] = gathered_[i][offset + i];
    }
    if (deferred_) return;
    rows_.multiply_rows(rows_.held(), count, asked.rows.data(), queries, gathered_,
                        gathered_lengths_);
  }

  // Goes back to the gathered rows, with the first `count` supports. Shots come in order.
  void start_shot(int64_t count) {
    earlier_supports = std::exchange(supports, count), products = gathered_, dim = full_dim_;
    std::fill(counts.begin(), counts.end(), R{});
    for (int64_t i = 0; i < count; ++i) ++counts[labels[i]];
    restore_lengths(offset + gathered_count_);
  }

  int64_t columns() const { return offset + supports; }
  Matrix<R> gram() const { return products.from(0, offset); }
  bool has_query_products() const { return !deferred_ || is_rewritten(); }

  // Until a step rewrites them, the products reach to the last shot, and shots can share work.
  bool is_rewritten() const { return products.data != gathered_.data; }
  int64_t valid_supports() const { return is_rewritten() ? supports : gathered_count_; }
  int64_t first_new_support() const { return is_rewritten() ? 0 : earlier_supports; }

  // Returns the products as they were. The caller writes new ones, and may do so in place.
  Matrix<R> rewrite() { return std::exchange(products, rewritten_); }

  // out [count, columns] = every row's products with `mixes` [count, supports] of the supports.
  void project(Strided<R> mixes, int64_t count, Matrix<R> out) {
    if (has_query_products()) {
      return multiply(mixes, products, out, count, supports, columns());
    }
    multiply(mixes, gram(), out.from(0, offset), count, supports, supports);
    multiply<R>(mixes, rows_.held(), mixes_, count, supports, dim);
    rows_.multiply_rows(mixes_, count, deferred_, queries, out, gathered_lengths_);
    restore_lengths(offset);
  }

  R sum_over_supports(const R* values) const {
    Pack<R> total = {};
    for (int64_t at = 0; at < supports; at += kPack<R>) {
      total += zero_from<R>(supports, at, pack_at(values + offset + at));
    }
    return sum_lanes(total);
  }

  // The largest of any support, or NaN if any is not finite.
  R support_noise() const {
    Pack<R> most = {};
    for (int64_t at = 0; at < supports; at += kPack<R>) {
      most = max(most, zero_from<R>(supports, at, pack_at(noise + offset + at)));
    }
    return largest_lane(most) + 0 * sum_over_supports(noise);
  }

  const int64_t ways;
  int64_t dim = 0;  // of the rows as they now are
  int64_t supports = 0, queries = 0, offset = 0;
  int64_t earlier_supports = 0;     // at the last shot that was run
  const int64_t* labels = nullptr;  // [supports]
  std::vector<R> counts;            // of each way's supports
  Matrix<R> products{};             // [supports, columns]
  R* lengths;                       // [columns], squared
  R* noise;  // [columns]; two rows' product is off by less than the geometric mean of theirs
  OwnedMatrix<R> logits;  // the head's [ways, queries]
  R* errors;  // the head's [queries]: how far a margin may be off, or -1 if the logits are exact

 private:
  void restore_lengths(int64_t end) {
    for (int64_t at = 0; at < end; at += kPack<R>) {
      pack_at(lengths + at) = pack_at(gathered_lengths_ + at);
      pack_at(noise + at) = kRounding<R> * pack_at(lengths + at) + kUnderflow<R>;
    }
  }

  const int64_t full_dim_;
  RowProducts<R> rows_;
  OwnedMatrix<R> gathered_, rewritten_, mixes_, vectors_;
  R* gathered_lengths_;
  const Row* deferred_ = nullptr;  // the queries, if they have not been multiplied
  int64_t gathered_count_ = 0;
};

// A transform rewrites an episode's products, lengths and noise. A head writes logits and errors.
template <class R>
struct Stage {
  virtual ~Stage() = default;
  // Returns false if it cannot be done in this precision.
  virtual bool run(Episode<R>& episode) = 0;

  // A head's, for the pack of queries at column `at`, once it has run: minus the largest logit.
  virtual Pack<R> novelty(const Episode<R>& episode, int64_t at) {
    Pack<R> best = episode.logits.pack(0, at);
    for (int64_t way = 1; way < episode.ways; ++way) best = max(best, episode.logits.pack(way, at));
    return -best;
  }
};
