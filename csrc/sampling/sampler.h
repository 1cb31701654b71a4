// Counter-based episode sampling. fastproto/kernels/reference.py is the specification.
#pragma once

#include <cstdint>

#include "../common/table.h"

namespace fastproto {

struct SampleJob {
  Classes classes;
  uint64_t key;
  int64_t first_episode, episodes, ways, shots, queries;
  int64_t* support;  // out [episodes, ways, shots]
  int64_t* query;    // out [episodes, ways, queries]
  // Each of these may be null. A way that has fewer rows than slots leaves -1 in the rest.
  const int64_t* numbers;         // [episodes], in place of first_episode, first_episode + 1, ...
  const int64_t* support_counts;  // [episodes, ways], in place of `shots`
  const int64_t* query_counts;    // [episodes, ways], in place of `queries`

  int64_t number(int64_t episode) const {
    return numbers ? numbers[episode] : first_episode + episode;
  }
  // `place` numbers a way among those of all the episodes.
  int64_t supports_at(int64_t place) const {
    return support_counts ? support_counts[place] : shots;
  }
  int64_t queries_at(int64_t place) const { return query_counts ? query_counts[place] : queries; }
};

// Each `stream` picks the same classes, and shuffles their rows afresh. A class must have rows for
// its queries, and gives as many of its supports as it can.
void sample_episodes(const SampleJob& job, int64_t stream, int threads);

// The rows of one class in one group.
struct Cell {
  int64_t number;          // of the class
  int64_t supports;        // how many may be supports
  int64_t first, queries;  // the run of Groups::by_cell that may be queries
};

struct Groups {
  Classes pool;                             // from which queries come; may be the job's own
  const int64_t *of_supports, *of_queries;  // each row's group
  const int64_t* first_cells;               // [count + 1]
  const Cell* cells;                        // group after group
  const int64_t* by_cell;                   // the pool's rows
  int64_t count;
};

// Deals episodes in which no group holds both a support and a query, and each way has at least
// `least_shots` supports. Returns -1, or a class whose groups would not divide in `attempts` tries.
int64_t sample_apart(const SampleJob& job, const Groups& groups, int64_t least_shots,
                     int64_t attempts, int threads);

}  // namespace fastproto
