// What each instruction set provides, and the jobs that its kernels take.
#pragma once

// Every library header that the body needs comes in here, ahead of a target's pragma. Included
// after it, their inline functions would be built for that target and then shared with the others.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "batch.h"
#include "table.h"
#include "threads.h"

namespace fastproto {

struct ScoreJob {
  Table table;
  const int64_t* support;  // [episodes, ways, max(shots)] row numbers
  const int64_t* query;    // [episodes, ways, queries]
  int64_t episodes, ways, queries;
  std::vector<int64_t> shots;  // ascending
  int32_t* correct;            // out [shots, episodes]
  double* loss;                // out [shots, episodes], summed over the queries
};

struct Kernels {
  const char* name;
  void (*score_episodes)(const ScoreJob&, int threads);
  void (*forward)(const Batch&, void* output, void* accuracy, int threads);
  void (*backward)(const Batch&, const Gradients&, int threads);
  double (*peak_magnitude)(const Table&, int threads);
};

extern const Kernels kAvx512, kAvx2, kBaseline;

}  // namespace fastproto
