// The private Python module varattn._cpu. It takes addresses, so it needs nothing from libtorch.
#include <pybind11/pybind11.h>

#include <cstdint>
#include <functional>
#include <string>

#include "dispatch.h"
#include "schedule.h"

namespace py = pybind11;

namespace varattn {
namespace {

Params read_params(const py::buffer& bytes) {
  const py::buffer_info view = bytes.request();
  if (view.size * view.itemsize != sizeof(Params)) {
    throw py::value_error("varattn's C++ kernel is from another version; reinstall varattn");
  }
  return *static_cast<const Params*>(view.ptr);
}

// Runs Python's signal handlers, and says whether one raised. Only the main thread has any.
std::function<bool()> signal_check() {
  const py::object main_thread = py::module_::import("threading").attr("main_thread")();
  if (main_thread.attr("ident").cast<unsigned long>() != PyThread_get_thread_ident()) return {};
  return [] {
    const py::gil_scoped_acquire acquire;
    return PyErr_CheckSignals() != 0;
  };
}

// `allocate(bytes)` returns a tensor, so that torch accounts for the scratch space.
void run_pass(const py::buffer& params, bool backward, const std::string& instruction_set,
              int threads, const py::function& allocate) {
  const Params p = read_params(params);
  const Kernel& kernel = kernel_named(instruction_set);
  const py::object scratch = allocate(scratch_bytes(kernel, p, backward, threads));
  float* const base = reinterpret_cast<float*>(scratch.attr("data_ptr")().cast<std::uintptr_t>());
  Interrupt interrupt(signal_check());
  {
    const py::gil_scoped_release release;
    run(kernel, p, backward, threads, base, interrupt);
  }
  if (PyErr_Occurred()) throw py::error_already_set();
}

}  // namespace
}  // namespace varattn

PYBIND11_MODULE(_cpu, module) {
  module.def("run", &varattn::run_pass);
  module.def("instruction_sets", [] {
    py::list names;
    for (const auto& kernel : varattn::usable_kernels()) names.append(kernel.first);
    return names;
  });
}
