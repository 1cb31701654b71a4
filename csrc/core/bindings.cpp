// The Python face of the prototype, loss and statistics kernels.
#include "../common/binding.h"
#include "kernels.h"

using namespace fastproto;

namespace {

Table make_table(Address data, int dtype, int64_t rows, int64_t dim, int64_t stride) {
  return {at<void>(data), Dtype(dtype), rows, dim, stride};
}

Classes make_classes(Address members, Address starts, Address sizes, int64_t count) {
  return {at<int64_t>(members), at<int64_t>(starts), at<int64_t>(sizes), count};
}

ScoreJob make_score_job(const Table& table, const Table& pool, Address support, Address query,
                        int64_t episodes, int64_t ways, int64_t queries, std::vector<int64_t> shots,
                        Address correct, Address loss, Address predictions, Address truth) {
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
          at<int32_t>(predictions),
          at<int32_t>(truth)};
}

template <auto kKernel, class Job>
void run(const Kernels& kernels, const Job& job, int threads) {
  (kernels.*kKernel)(job, threads);
}

void score_by_table(const Kernels& kernels, const ScoreJob& job, const Classes& classes,
                    const Classes& pool_classes, Address centre, int threads) {
  kernels.score_by_table(job, {classes, pool_classes, at<void>(centre), raise_pending_signal},
                         threads);
}

// A batch as fastproto/kernels/cpp/ flattens it: one tuple converts faster than many arguments.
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
                 Address scales, Address total, bool is_wide, int threads) {
  kernels.add_scatter({table, at<int64_t>(classes), at<void>(centres), at<void>(scales),
                       at<double>(total), is_wide},
                      threads);
}

void hash_rows(const Kernels& kernels, const Table& table, Address multipliers, Address hashes,
               int threads) {
  kernels.hash_rows(table, at<uint32_t>(multipliers), at<uint64_t>(hashes), threads);
}

void score_linear(const Kernels& kernels, const ScoreJob& job, Address weight, Address bias,
                  Address centre, double length_offset, int64_t part_slots, int threads) {
  kernels.score_linear(
      job, {at<double>(weight), at<double>(bias), at<double>(centre), length_offset, part_slots},
      threads);
}

SpanJob make_span_job(const Table& table, int64_t episodes, Address given, int64_t count,
                      Address output) {
  return {table, episodes, table.rows / episodes, at<double>(given), count, at<double>(output)};
}

void train_heads(const Kernels& kernels, Address features, Address weights, Address order,
                 Address labels, std::array<int64_t, 5> sizes, std::array<float, 5> descent,
                 int threads) {
  const auto [episodes, rows, dim, ways, epochs] = sizes;
  const auto [rate, momentum, dampening, decay, cosine_scale] = descent;
  kernels.train_heads({at<float>(features), at<float>(weights), at<int32_t>(order),
                       at<int64_t>(labels), episodes, rows, dim, ways, epochs, rate, momentum,
                       dampening, decay, cosine_scale, raise_pending_signal},
                      threads);
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  py::class_<Table>(module, "Table").def(py::init(&make_table));
  py::class_<Classes>(module, "Classes").def(py::init(&make_classes));
  py::class_<ScoreJob>(module, "ScoreJob").def(py::init(&make_score_job));
  py::class_<SpanJob>(module, "SpanJob").def(py::init(&make_span_job));
  py::class_<Kernels>(module, "Kernels", py::module_local())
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
      .def("score_linear", score_linear, WithoutGil())
      .def("train_heads", train_heads, WithoutGil())
      .def("peak_magnitude", peak, WithoutGil());
  module.def("instruction_sets", [] { return supported(kAvx512, kAvx2, kBaseline); });
  module.def("renumber", renumber_labels);
}
