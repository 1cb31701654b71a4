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
  auto_head
};

// A per-episode transform or a head, with its constructor's arguments in order.
struct Step {
  Kind kind;
  std::vector<double> arguments;
};

struct Method {
  std::vector<Step> steps;  // the last is the head
  bool centres;             // whether rows may be shifted, which keeps the digits under an offset
  bool defers_queries;      // whether the first step reads the queries' rows and not their products
};

struct Kernels {
  const char* name;
  void (*score_method)(const ScoreJob&, const Method&, int threads);
};

extern const Kernels kAvx512, kAvx2, kBaseline;

}  // namespace fastproto
