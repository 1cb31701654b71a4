// Softmax regression on many rows. fastproto/kernels/reference_regression.py is the specification.
#pragma once

#include <functional>

#include "../common/library.h"

namespace fastproto {

struct RegressionJob {
  const float* rows;      // centred [episodes, count, dim]
  const int64_t* labels;  // [episodes, count]
  float* weights;         // in and out [episodes, ways, dim + 1], with the bias last
  int64_t episodes, count, dim, ways;
  float penalty, tolerance;
  int64_t iterations, rank;  // at the most; and the rows a class for the preconditioner
  void (*poll)();            // called now and then on the calling thread; it may throw
};

struct Kernels {
  const char* name;
  bool (*solve)(const RegressionJob&, int threads);  // whether every episode converged
};

extern const Kernels kAvx512, kAvx2, kBaseline;

}  // namespace fastproto
