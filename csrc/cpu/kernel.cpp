// The build compiles this file once for each instruction set, and names it in VARATTN_ISA.
#include "backward.h"
#include "decode.h"
#include "forward.h"

namespace varattn::VARATTN_ISA {

static Offset scratch_floats(const Params& p, int rows, bool for_backward) {
  Arena counter(nullptr), decoding(nullptr);
  if (for_backward) {
    BackwardScratch(counter, p, whole_panels(rows));
  } else {
    ForwardScratch(counter, p, whole_panels(rows));
    DecodeScratch(decoding, p);
  }
  return counter.used() > decoding.used() ? counter.used() : decoding.used();
}

extern const Kernel kernel{scratch_floats, forward, backward, decode, merge};

}  // namespace varattn::VARATTN_ISA
