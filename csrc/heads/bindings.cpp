// The Python face of the kernel for heads and per-episode transforms.
#include "../common/binding.h"
#include "kernels.h"

using namespace fastproto;

namespace {

Method make_method(const std::vector<std::pair<int, std::vector<double>>>& steps, bool centres,
                   int needs, int64_t most_supports) {
  Method method{{}, centres, Needs(needs), most_supports};
  for (const auto& [kind, arguments] : steps) method.steps.push_back({Kind(kind), arguments});
  return method;
}

void score_method(const Kernels& kernels, const ScoreJob& job, const Method& method,
                  Address outliers, int64_t count, Address novelty, int threads) {
  kernels.score_method(job, method, {at<int64_t>(outliers), count, at<double>(novelty)}, threads);
}

}  // namespace

PYBIND11_MODULE(_heads, module) {
  py::class_<Method>(module, "Method", py::module_local()).def(py::init(&make_method));
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def_readonly("name", &Kernels::name)
      .def("score_method", score_method, WithoutGil());
  module.def("instruction_sets", [] { return supported(kAvx512, kAvx2, kBaseline); });
}
