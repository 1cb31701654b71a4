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
};

// Each `stream` picks the same classes, and shuffles their rows afresh.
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

// Deals episodes in which no group holds both a support and a query. Returns -1, or a class whose
// groups would not divide in `attempts` tries.
int64_t sample_apart(const SampleJob& job, const Groups& groups, int64_t attempts, int threads);

}  // namespace fastproto
