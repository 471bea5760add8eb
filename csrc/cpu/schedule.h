// Runs one pass over a whole pack.
#pragma once

#include "interrupt.h"
#include "task.h"

namespace varattn {

// Bytes of scratch space that `run` needs. They do not grow with the pack.
Offset scratch_bytes(const Kernel& kernel, const Params& p, bool backward, int threads);

// Writes every element of the pass's results, which must be contiguous. `scratch` starts on a
// cache line.
void run(const Kernel& kernel, const Params& p, bool backward, int threads, float* scratch,
         Interrupt& interrupt);

}  // namespace varattn
