// The transductive heads' arguments, and the job that scores episodes by one of them.
// fastproto/heads/transductive/ is the specification, and has the same names.
#pragma once

#include <optional>
#include <variant>

#include "../common/library.h"
#include "../common/score_job.h"

namespace fastproto {

struct SoftKMeans {
  float tau;
  int64_t steps;
};
struct BDCSPN {
  float tau;
};
struct LaplacianShot {
  float lam;
  int64_t neighbours, steps;
  float tau;
};
struct TIM {
  float tau, cross_entropy, marginal, conditional;
  int64_t steps;
};
struct AlphaTIM {
  std::optional<float> alpha;
  float tau, rate;
  int64_t steps;
};
struct PTMAP {
  float beta, lam, rate;
  int64_t steps, sweeps;
};
struct OSLO {
  float lam_xi, lam_z;
  int64_t steps;
};
using Head = std::variant<SoftKMeans, BDCSPN, LaplacianShot, TIM, AlphaTIM, PTMAP, OSLO>;

// Queries of no way's class, which join the others, and where to write every query's novelty.
struct OpenSet {
  const int64_t* outliers;  // [episodes, count] rows of the pool, or -1
  int64_t count;
  double* novelty;  // out [episodes, ways * queries + count, shots], or null
};

struct Kernels {
  const char* name;
  // `poll` is called now and then on the calling thread, and may throw.
  void (*score_episodes)(const ScoreJob&, const OpenSet&, const Head&, void (*poll)(), int threads);
};

extern const Kernels kAvx512, kAvx2, kBaseline;

}  // namespace fastproto
