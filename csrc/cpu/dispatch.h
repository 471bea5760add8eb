// Chooses among the copies of the kernel, each built for one instruction set.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "task.h"

namespace varattn {

// The kernels that this machine can run, fastest first.
std::vector<std::pair<std::string, const Kernel*>> usable_kernels();

const Kernel& kernel_named(const std::string& name);

}  // namespace varattn
