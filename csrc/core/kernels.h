// What each instruction set provides, and the jobs that its kernels take.
#pragma once

#include "../common/library.h"
#include "batch.h"

namespace fastproto {

struct ScoreJob {
  Table table,
      pool;                // of the supports and of the queries, alike in type and width
  const int64_t* support;  // [episodes, ways, max(shots)] row numbers, or -1 past the first
  const int64_t* query;    // [episodes, ways, queries] row numbers, or -1
  int64_t episodes, ways, queries;
  std::vector<int64_t> shots;  // ascending
  int32_t* correct;            // added to, [shots, episodes]
  double* loss;                // likewise, summed over the queries
  int32_t* predictions;        // out [episodes, ways, queries, shots], or null
};

// What scoring from a table of products needs besides.
struct TableJob {
  Classes classes, pool_classes;  // alike in number and order
  const void* centre;             // [dim], float64 for rows of float64 and otherwise float32
  void (*poll)();                 // called now and then on the calling thread; it may throw
};

// `centres` and `scales` are float64 for rows of float64, and otherwise float32.
struct ScatterJob {
  Table table;
  const int64_t* classes;  // [rows]
  const void* centres;     // [classes, dim]
  const void* scales;      // [classes], which multiply the residuals, or null
  double* total;           // added to, [dim, dim]; only its lower triangle is whole
};

struct ProjectJob {
  Table table;
  const int64_t* numbers;  // [episodes, rows]
  int64_t episodes, rows;
  const float* directions;  // [episodes, columns, dim padded to 16], on a 64-byte boundary
  int64_t columns;
  float* products;  // out [episodes, rows, columns]
};

// Each episode's supports in float64, if `centred` less the first of them.
struct SpanJob {
  Table table;
  const int64_t* numbers;  // [episodes, rows]
  int64_t episodes, rows;
  bool centred;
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
  void (*project)(const ProjectJob&, int threads);
  void (*multiply_supports)(const SpanJob&, int threads);
  void (*mix_supports)(const SpanJob&, int threads);
  void (*train_heads)(const DescentJob&, int threads);
};

extern const Kernels kAvx512, kAvx2, kBaseline;

}  // namespace fastproto
