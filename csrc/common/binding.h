// What every family's bindings share. Arrays arrive as addresses: fastproto/kernels/cpp/ checks
// them and keeps them alive, so that the modules need neither libtorch nor NumPy.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>
#include <vector>

namespace py = pybind11;

namespace fastproto {

using Address = uintptr_t;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// The builds of a family that this processor can run, fastest first.
template <class Kernels>
std::vector<Kernels> supported([[maybe_unused]] const Kernels& avx512,
                               [[maybe_unused]] const Kernels& avx2, const Kernels& baseline) {
  std::vector<Kernels> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    found.push_back(avx512);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(avx2);
#endif
  found.push_back(baseline);
  return found;
}

// Lets Ctrl-C through. Taking the GIL may mean a wait, so most calls return at once.
inline void raise_pending_signal() {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point last;
  if (Clock::now() - last < std::chrono::milliseconds(100)) return;
  py::gil_scoped_acquire hold;
  last = Clock::now();
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

}  // namespace fastproto
