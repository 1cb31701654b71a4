// The Python face of the transductive heads' kernel.
#include "../common/binding.h"
#include "kernels.h"

using namespace fastproto;
using namespace pybind11::literals;

namespace {

void score_episodes(const Kernels& kernels, const ScoreJob& job, const Head& head, Address outliers,
                    int64_t count, Address novelty, int threads) {
  kernels.score_episodes(job, {at<int64_t>(outliers), count, at<double>(novelty)}, head,
                         raise_pending_signal, threads);
}

}  // namespace

PYBIND11_MODULE(_transductive, module) {
  py::class_<SoftKMeans>(module, "SoftKMeans").def(py::init<float, int64_t>(), "tau"_a, "steps"_a);
  py::class_<BDCSPN>(module, "BDCSPN").def(py::init<float>(), "tau"_a);
  py::class_<LaplacianShot>(module, "LaplacianShot")
      .def(py::init<float, int64_t, int64_t, float>(), "lam"_a, "neighbours"_a, "steps"_a, "tau"_a);
  py::class_<TIM>(module, "TIM")
      .def(py::init<float, float, float, float, int64_t>(), "tau"_a, "cross_entropy"_a,
           "marginal"_a, "conditional"_a, "steps"_a);
  py::class_<AlphaTIM>(module, "AlphaTIM")
      .def(py::init<std::optional<float>, float, float, int64_t>(), "alpha"_a, "tau"_a, "rate"_a,
           "steps"_a);
  py::class_<PTMAP>(module, "PTMAP")
      .def(py::init<float, float, float, int64_t, int64_t>(), "beta"_a, "lam"_a, "rate"_a,
           "steps"_a, "sweeps"_a);
  py::class_<OSLO>(module, "OSLO")
      .def(py::init<float, float, int64_t>(), "lam_xi"_a, "lam_z"_a, "steps"_a);
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def_readonly("name", &Kernels::name)
      .def("score_episodes", score_episodes, WithoutGil());
  module.def("instruction_sets", [] { return supported(kAvx512, kAvx2, kBaseline); });
}
