// What each instruction set provides, and the methods that its kernel runs.
#pragma once

#include "../common/library.h"
#include "../common/score_job.h"

namespace fastproto {

enum class Kind {
  l2,
  whiten,
  lda,
  est,
  prototype,
  ridge,
  kernel,
  knn,
  matching,
  logistic,
  auto_whiten,
  auto_head,
  whitened_prototype
};

// A per-episode transform or a head, with its constructor's arguments in order.
struct Step {
  Kind kind;
  std::vector<double> arguments;
};

// Which products the first step needs beforehand.
enum class Needs {
  all,
  gram,   // it is linear, and multiplies the queries by a few mixes of the supports instead
  cross,  // it only compares queries with supports
};

struct Method {
  std::vector<Step> steps;  // the last is the head
  bool centres;             // whether rows may be shifted, which keeps the digits under an offset
  Needs needs;
  int64_t most_supports;  // an episode with more is declined
};

// Queries of no class. With them, every query's novelty is wanted too.
struct Outliers {
  const int64_t* rows;  // [episodes, count] of the pool, or -1
  int64_t count;
  double* novelty;  // out [episodes, ways * queries + count, shots], or null
};

struct Kernels {
  const char* name;
  void (*score_method)(const ScoreJob&, const Method&, const Outliers&, int threads);
};

extern const Kernels kAvx512, kAvx2, kBaseline;

}  // namespace fastproto
