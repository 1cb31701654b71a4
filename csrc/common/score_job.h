// A chunk of episodes to score, as every family's kernels take it.
#pragma once

#include <vector>

#include "table.h"

namespace fastproto {

struct ScoreJob {
  Table table, pool;       // of the supports and of the queries, alike in type and width
  const int64_t* support;  // [episodes, ways, max(shots)] row numbers, or -1 past the first
  const int64_t* query;    // [episodes, ways, queries] row numbers, or -1
  int64_t episodes, ways, queries;
  std::vector<int64_t> shots;  // ascending
  int32_t* correct;            // added to, [shots, episodes]
  double* loss;                // likewise, summed over the queries
  int32_t* predictions;        // out [episodes, ways, queries, shots], or null
  const int32_t* truth;  // each query slot's way, ascending in an episode; null for the slot's own

  int64_t way_of(int64_t episode, int64_t slot) const {
    return truth ? truth[episode * ways * queries + slot] : slot / queries;
  }
};

}  // namespace fastproto
