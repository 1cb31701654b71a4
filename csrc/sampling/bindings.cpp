// The Python face of the episode samplers.
#include "../common/binding.h"
#include "sampler.h"

using namespace fastproto;

namespace {

SampleJob make_sample_job(const Classes& classes, uint64_t key, int64_t first, int64_t episodes,
                          int64_t ways, int64_t shots, int64_t queries, Address support,
                          Address query, Address numbers, Address support_counts,
                          Address query_counts) {
  return {classes,
          key,
          first,
          episodes,
          ways,
          shots,
          queries,
          at<int64_t>(support),
          at<int64_t>(query),
          at<int64_t>(numbers),
          at<int64_t>(support_counts),
          at<int64_t>(query_counts)};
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

}  // namespace

PYBIND11_MODULE(_sampling, module) {
  py::class_<SampleJob>(module, "SampleJob").def(py::init(&make_sample_job));
  py::class_<Groups>(module, "Groups").def(py::init(&make_groups));
  module.def("sample_episodes", sample_episodes, WithoutGil());
  module.def("sample_apart", sample_apart, WithoutGil());
}
