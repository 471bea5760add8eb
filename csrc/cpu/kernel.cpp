// The build compiles this file once for each instruction set, and names it in VARATTN_ISA.
#include "backward.h"
#include "forward.h"

namespace varattn::VARATTN_ISA {

static Offset scratch_floats(const Params& p, int rows, bool for_backward) {
  Arena counter(nullptr);
  if (for_backward) {
    BackwardScratch(counter, p, whole_panels(rows));
  } else {
    ForwardScratch(counter, p, whole_panels(rows));
  }
  return counter.used();
}

extern const Kernel kernel{scratch_floats, forward, backward};

}  // namespace varattn::VARATTN_ISA
