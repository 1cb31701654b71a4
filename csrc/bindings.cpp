// The Python face of the CPU kernels. Arrays arrive as addresses: fastproto/kernels/cpp.py checks
// their layout and keeps them alive, so that this module needs neither libtorch nor NumPy.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>

#include "kernels.h"
#include "sampler.h"

namespace py = pybind11;
using namespace fastproto;

namespace {

using Address = uintptr_t;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// Fastest first.
std::vector<Kernels> instruction_sets() {
  std::vector<Kernels> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    found.push_back(kAvx512);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(kAvx2);
#endif
  found.push_back(kBaseline);
  return found;
}

Table make_table(Address data, int dtype, int64_t rows, int64_t dim, int64_t stride) {
  return {at<void>(data), Dtype(dtype), rows, dim, stride};
}

Classes make_classes(Address members, Address starts, Address sizes, int64_t count) {
  return {at<int64_t>(members), at<int64_t>(starts), at<int64_t>(sizes), count};
}

SampleJob make_sample_job(const Classes& classes, uint64_t key, int64_t first, int64_t episodes,
                          int64_t ways, int64_t shots, int64_t queries, Address support,
                          Address query) {
  return {classes,           key, first, episodes, ways, shots, queries, at<int64_t>(support),
          at<int64_t>(query)};
}

Groups make_groups(const Classes& pool, Address of_supports, Address of_queries,
                   Address first_cells, Address cells, Address by_cell, int64_t count) {
  return {pool,
          at<int64_t>(of_supports),
          at<int64_t>(of_queries),
          at<int64_t>(first_cells),
          at<Cell>(cells),
          at<int64_t>(by_cell),
          count};
}

ScoreJob make_score_job(const Table& table, const Table& pool, Address support, Address query,
                        int64_t episodes, int64_t ways, int64_t queries, std::vector<int64_t> shots,
                        Address correct, Address loss, Address guesses) {
  return {table,
          pool,
          at<int64_t>(support),
          at<int64_t>(query),
          episodes,
          ways,
          queries,
          std::move(shots),
          at<int32_t>(correct),
          at<double>(loss),
          at<int32_t>(guesses)};
}

template <auto kKernel, class Job>
void run(const Kernels& kernels, const Job& job, int threads) {
  (kernels.*kKernel)(job, threads);
}

// Lets Ctrl-C through. Taking the GIL may mean a wait, so most calls return at once.
void raise_pending_signal() {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point last;
  if (Clock::now() - last < std::chrono::milliseconds(100)) return;
  py::gil_scoped_acquire hold;
  last = Clock::now();
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

void score_by_table(const Kernels& kernels, const ScoreJob& job, const Classes& classes,
                    const Classes& pool_classes, Address centre, int threads) {
  kernels.score_by_table(job, {classes, pool_classes, at<void>(centre), raise_pending_signal},
                         threads);
}

// A batch as fastproto/kernels/cpp.py flattens it: one tuple converts faster than many arguments.
using FlatBatch = std::array<int64_t, 24>;

Batch unflatten(const FlatBatch& flat, double temperature) {
  const int64_t dtype = flat[0], episodes = flat[1], dim = flat[2];
  auto rows = [&](int first) {
    const int64_t* part = &flat[first];  // address, rows, the two strides, labels
    return LabelledRows{make_table(part[0], dtype, part[1], dim, part[3]), part[2],
                        at<int64_t>(part[4])};
  };
  const Layout layout{flat[17], flat[18], flat[19], flat[20], flat[21], flat[22], flat[23]};
  return {rows(3),          rows(8),     episodes,           flat[13], Mode(flat[14]),
          Metric(flat[15]), temperature, at<void>(flat[16]), layout};
}

void forward(const Kernels& kernels, const FlatBatch& batch, double temperature, Address output,
             Address accuracy, int threads) {
  kernels.forward(unflatten(batch, temperature), at<void>(output), at<void>(accuracy), threads);
}

void backward(const Kernels& kernels, const FlatBatch& batch, double temperature, Address output,
              Address of_support, Address of_query, Address of_temperature, int threads) {
  const Gradients gradients{at<void>(output), at<void>(of_support), at<void>(of_query),
                            at<void>(of_temperature)};
  kernels.backward(unflatten(batch, temperature), gradients, threads);
}

int64_t renumber_labels(int64_t episodes, Address labels, int64_t supports, Address asked,
                        int64_t queries) {
  return renumber(episodes, at<int64_t>(labels), supports, at<int64_t>(asked), queries);
}

double peak(const Kernels& kernels, const Table& table, int threads) {
  return kernels.peak_magnitude(table, threads);
}

void add_class_sums(const Kernels& kernels, const Table& table, Address classes, Address sums,
                    int threads) {
  kernels.add_class_sums(table, at<int64_t>(classes), at<double>(sums), threads);
}

void add_scatter(const Kernels& kernels, const Table& table, Address classes, Address centres,
                 Address scales, Address total, int threads) {
  kernels.add_scatter(
      {table, at<int64_t>(classes), at<void>(centres), at<void>(scales), at<double>(total)},
      threads);
}

void hash_rows(const Kernels& kernels, const Table& table, Address multipliers, Address hashes,
               int threads) {
  kernels.hash_rows(table, at<uint32_t>(multipliers), at<uint64_t>(hashes), threads);
}

void project(const Kernels& kernels, const Table& table, Address numbers, int64_t episodes,
             int64_t rows, Address directions, int64_t columns, Address products, int threads) {
  kernels.project({table, at<int64_t>(numbers), episodes, rows, at<float>(directions), columns,
                   at<float>(products)},
                  threads);
}

SpanJob make_span_job(const Table& table, Address numbers, int64_t episodes, int64_t rows,
                      bool centred, Address given, int64_t count, Address output) {
  return {table,   at<int64_t>(numbers), episodes, rows,
          centred, at<double>(given),    count,    at<double>(output)};
}

void train_heads(const Kernels& kernels, Address features, Address weights, Address order,
                 Address labels, std::array<int64_t, 5> sizes, std::array<float, 5> descent,
                 int threads) {
  const auto [episodes, rows, dim, ways, epochs] = sizes;
  const auto [rate, momentum, dampening, decay, cosine_scale] = descent;
  kernels.train_heads(
      {at<float>(features), at<float>(weights), at<int32_t>(order), at<int64_t>(labels), episodes,
       rows, dim, ways, epochs, rate, momentum, dampening, decay, cosine_scale},
      threads);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::class_<Table>(module, "Table").def(py::init(&make_table));
  py::class_<Classes>(module, "Classes").def(py::init(&make_classes));
  py::class_<SampleJob>(module, "SampleJob").def(py::init(&make_sample_job));
  py::class_<ScoreJob>(module, "ScoreJob").def(py::init(&make_score_job));
  py::class_<SpanJob>(module, "SpanJob").def(py::init(&make_span_job));
  py::class_<Groups>(module, "Groups").def(py::init(&make_groups));
  py::class_<Kernels>(module, "Kernels")
      .def_readonly("name", &Kernels::name)
      .def("score_episodes", run<&Kernels::score_episodes, ScoreJob>, WithoutGil())
      .def("multiply_supports", run<&Kernels::multiply_supports, SpanJob>, WithoutGil())
      .def("mix_supports", run<&Kernels::mix_supports, SpanJob>, WithoutGil())
      .def("score_by_table", score_by_table, WithoutGil())
      .def("forward", forward, WithoutGil())
      .def("backward", backward, WithoutGil())
      .def("add_class_sums", add_class_sums, WithoutGil())
      .def("add_scatter", add_scatter, WithoutGil())
      .def("hash_rows", hash_rows, WithoutGil())
      .def("project", project, WithoutGil())
      .def("train_heads", train_heads, WithoutGil())
      .def("peak_magnitude", peak, WithoutGil());
  module.def("instruction_sets", instruction_sets);
  module.def("renumber", renumber_labels);
  module.def("sample_episodes", sample_episodes, WithoutGil());
  module.def("sample_apart", sample_apart, WithoutGil());
}
