// Each file in targets/ includes this inside a namespace of its own.

// clang-format off
#include "../common/simd.h"
#include "../common/combine.h"
#include "problem.h"
#include "preconditioner.h"
#include "solver.h"
// clang-format on

constexpr Kernels kernels_named(const char* name) { return {name, solve}; }
