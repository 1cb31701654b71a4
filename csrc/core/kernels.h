// What each instruction set provides, and the jobs that its kernels take.
#pragma once

#include "../common/library.h"
#include "../common/score_job.h"
#include "batch.h"

namespace fastproto {

// What scoring from a table of products needs besides.
struct TableJob {
  Classes classes, pool_classes;  // alike in number and order
  const void* centre;             // [dim], float64 for rows of float64 and otherwise float32
  void (*poll)();                 // called now and then on the calling thread; it may throw
};

struct ScatterJob {
  Table table;
  const int64_t* classes;  // [rows], or null for one class
  const void* centres;     // [classes, dim]
  const void* scales;      // [classes], which multiply the residuals, or null
  double* total;           // added to, [dim, dim]; only its lower triangle is whole
  bool is_wide;  // whether `centres` and `scales` are float64, as for such rows they must be
};

// Each episode's linear heads, for which ScoreJob's supports and shots' sizes do not matter.
struct LinearJob {
  const double* weight;  // [episodes, shots, ways, dim]
  const double* bias;    // [episodes, shots, ways], the logits at the centre
  const double* centre;  // [episodes, dim], exact in the type in which rows are centred
  double length_offset;  // if positive, products are divided by |q - centre| plus it
  int64_t part_slots;    // query slots for a thread to take; totals are [parts, shots, episodes]
};

struct SpanJob {
  Table table;  // [episodes * rows, dim]
  int64_t episodes, rows;
  const double* given;  // `count` rows for each episode
  int64_t count;
  double* output;
};

struct DescentJob {
  const float* features;  // [episodes, rows, dim]
  float* weights;         // in and out [episodes, ways, dim + 1]
  const int32_t* order;   // [epochs, rows]
  const int64_t* labels;  // [episodes, rows]
  int64_t episodes, rows, dim, ways, epochs;
  float rate, momentum, dampening, decay, cosine_scale;
  void (*poll)();  // as in TableJob
};

struct Kernels {
  const char* name;
  void (*score_episodes)(const ScoreJob&, int threads);
  void (*score_by_table)(const ScoreJob&, const TableJob&, int threads);
  void (*forward)(const Batch&, void* output, void* accuracy, int threads);
  void (*backward)(const Batch&, const Gradients&, int threads);
  double (*peak_magnitude)(const Table&, int threads);
  void (*add_class_sums)(const Table&, const int64_t* classes, double* sums, int threads);
  void (*add_scatter)(const ScatterJob&, int threads);
  void (*hash_rows)(const Table&, const uint32_t* multipliers, uint64_t* hashes, int threads);
  void (*score_linear)(const ScoreJob&, const LinearJob&, int threads);
  void (*multiply_supports)(const SpanJob&, int threads);
  void (*mix_supports)(const SpanJob&, int threads);
  void (*train_heads)(const DescentJob&, int threads);
};

extern const Kernels kAvx512, kAvx2, kBaseline;

}  // namespace fastproto
