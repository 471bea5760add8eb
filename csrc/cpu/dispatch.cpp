#include "dispatch.h"

#include <stdexcept>

namespace varattn {

namespace portable { extern const Kernel kernel, bfloat16_kernel; }
namespace avx2 { extern const Kernel kernel; }
namespace avx512 { extern const Kernel kernel, bfloat16_kernel; }

std::vector<std::pair<std::string, const Kernel*>> usable_kernels() {
  std::vector<std::pair<std::string, const Kernel*>> found;
#if defined(VARATTN_X86_KERNELS)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {  // these imply F16C
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      found.emplace_back("avx512", &avx512::kernel);
#if defined(VARATTN_HAS_PAIRS)
      // The first is the default. Intel's cores multiply bfloat16 this way no faster than float32.
      if (__builtin_cpu_supports("avx512bf16")) {
        found.emplace(__builtin_cpu_is("amd") ? found.begin() : found.end(), "avx512_bf16",
                      &avx512::bfloat16_kernel);
      }
#endif
    }
    found.emplace_back("avx2", &avx2::kernel);
  }
#endif
  found.emplace_back("portable", &portable::kernel);
  found.emplace_back("portable_bf16", &portable::bfloat16_kernel);  // slow, and only for tests
  return found;
}

const Kernel& kernel_named(const std::string& name) {
  for (const auto& [known, kernel] : usable_kernels()) {
    if (known == name) return *kernel;
  }
  throw std::invalid_argument("this machine cannot run the instruction set '" + name + "'");
}

}  // namespace varattn
