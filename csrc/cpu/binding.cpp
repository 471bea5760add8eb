// The private Python module varattn._cpu. It takes addresses, so it needs nothing from libtorch.
#include <pybind11/pybind11.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "schedule.h"

namespace py = pybind11;

namespace varattn {

namespace portable { extern const Kernel kernel; }
namespace avx2 { extern const Kernel kernel; }
namespace avx512 { extern const Kernel kernel; }

namespace {

// The kernels that this machine can run, fastest first.
std::vector<std::pair<std::string, const Kernel*>> usable_kernels() {
  std::vector<std::pair<std::string, const Kernel*>> found;
#if defined(VARATTN_X86_KERNELS)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {  // these imply F16C
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      found.emplace_back("avx512", &avx512::kernel);
    }
    found.emplace_back("avx2", &avx2::kernel);
  }
#endif
  found.emplace_back("portable", &portable::kernel);
  return found;
}

const Kernel& kernel_named(const std::string& name) {
  for (const auto& [known, kernel] : usable_kernels()) {
    if (known == name) return *kernel;
  }
  throw py::value_error("this machine cannot run the instruction set '" + name + "'");
}

Params read_params(const py::buffer& bytes) {
  const py::buffer_info view = bytes.request();
  if (view.size * view.itemsize != sizeof(Params)) {
    throw py::value_error("varattn's C++ kernel is from another version; reinstall varattn");
  }
  return *static_cast<const Params*>(view.ptr);
}

// `allocate(bytes)` returns a tensor, so that torch accounts for the scratch space.
void run_pass(const py::buffer& params, bool backward, const std::string& instruction_set,
              int threads, const py::function& allocate) {
  const Params p = read_params(params);
  const Kernel& kernel = kernel_named(instruction_set);
  const py::object scratch = allocate(scratch_bytes(kernel, p, backward, threads));
  float* const base = reinterpret_cast<float*>(scratch.attr("data_ptr")().cast<std::uintptr_t>());
  const py::gil_scoped_release release;
  run(kernel, p, backward, threads, base);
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
