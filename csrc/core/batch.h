// A batch of episodes for the differentiable ops. fastproto/kernels/batch.py is its other half.
#pragma once

#include <cstdint>
#include <vector>

#include "../common/table.h"

namespace fastproto {

constexpr int64_t kPadding = -100;

enum class Mode { prototypes, logits, losses, sum, mean };
enum class Metric { sqeuclidean, euclidean, cosine };

struct LabelledRows {
  Table table;            // of the first episode
  int64_t step;           // elements from one episode to the next
  const int64_t* labels;  // [episodes, rows]; null for the queries of `logits`

  template <class T>
  const T* row(int64_t episode, int64_t index) const {
    return table.row<T>(index) + episode * step;
  }
  int64_t label(int64_t episode, int64_t index) const {
    return labels ? labels[episode * table.rows + index] : 0;
  }
};

// The padded row length, and where each part of the saved state begins; centres come first.
struct Layout {
  int64_t width, means, classes, queries, values, partials, totals;
};

struct Batch {
  LabelledRows support, query;
  int64_t episodes, ways;
  Mode mode;
  Metric metric;
  double temperature;
  void* saved;
  Layout layout;

  bool is_loss() const { return mode >= Mode::losses; }
};

// Contiguous, and null where not wanted. The temperature's is one term a query.
struct Gradients {
  const void* output;
  void *support, *query, *temperature;
};

// One episode's view of the state that forward saves for backward.
template <class Real>
struct Saved {
  Saved(const Batch& batch, int64_t episode) {
    Real* base = static_cast<Real*>(batch.saved);
    const Layout& at = batch.layout;
    const int64_t ways = batch.ways, queries = batch.query.table.rows;
    centre = base + episode * at.width;
    means = base + at.means + episode * ways * at.width;
    counts = base + at.classes + episode * 2 * ways;
    mean_lengths = counts + ways;
    lengths = base + at.queries + episode * 3 * queries;
    nearest = lengths + queries;
    masses = nearest + queries;
    values = base + at.values + episode * queries * round_up(ways, 16);
    losses = base + at.partials + episode * queries;
    correct = losses + batch.episodes * queries;
    counted = base + at.totals;
  }

  Real *centre, *means, *counts, *mean_lengths, *lengths, *nearest, *masses, *values;
  Real *losses, *correct, *counted;
};

// The queries that are not padding: episode e has rows[starts[e]] to rows[starts[e + 1] - 1].
struct RealQueries {
  explicit RealQueries(const Batch& batch);
  std::vector<int64_t> starts, rows;
};

// Returns each class's supports [episodes, ways]. Throws std::invalid_argument for a bad label.
std::vector<int64_t> count_supports(const Batch& batch);

// Replaces, in place, each episode's labels by their places among its sorted support labels, and
// returns the most classes in an episode. Throws for a query label that no support has.
int64_t renumber(int64_t episodes, int64_t* labels, int64_t supports, int64_t* asked,
                 int64_t queries);

// Asks for huge pages under a large, untouched array, whose first use then costs far less.
void prefer_huge_pages(void* data, int64_t bytes);

}  // namespace fastproto
