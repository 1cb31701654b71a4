// The Python face of softmax regression.
#include "../common/binding.h"
#include "kernels.h"

using namespace fastproto;

namespace {

bool solve(const Kernels& kernels, Address rows, Address labels, Address weights,
           std::array<int64_t, 4> sizes, float penalty, float tolerance, int64_t iterations,
           int64_t rank, int threads) {
  const auto [episodes, count, dim, ways] = sizes;
  return kernels.solve({at<float>(rows), at<int64_t>(labels), at<float>(weights), episodes, count,
                        dim, ways, penalty, tolerance, iterations, rank, raise_pending_signal},
                       threads);
}

}  // namespace

PYBIND11_MODULE(_regression, module) {
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def_readonly("name", &Kernels::name)
      .def("solve", solve, WithoutGil());
  module.def("instruction_sets", [] { return supported(kAvx512, kAvx2, kBaseline); });
}
