// The one kernel body. Each file in targets/ includes it inside a namespace of its own, after
// defining kLanes (floats in a vector), kRegisters, load_halves and repeat_quad.

#include "../common/simd.h"
#include "../common/rows.h"
#include "../common/product.h"
#include "../common/combine.h"
#include "row_product.h"
#include "scans.h"
#include "scatter.h"
#include "episode_rows.h"
#include "rescore.h"
#include "judge.h"
#include "score.h"
#include "means.h"
#include "by_class.h"
#include "forward.h"
#include "backward.h"
#include "project.h"
#include "linear.h"
#include "span.h"
#include "tabulate.h"
#include "descent.h"

constexpr Kernels kernels_named(const char* name) {
  return {name,       score_episodes, score_by_table,    forward,
          backward,   peak_magnitude, add_class_sums,    add_scatter,
          hash_rows,  score_linear,   multiply_supports, mix_supports,
          train_heads};
}
