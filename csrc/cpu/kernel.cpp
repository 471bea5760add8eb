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

template <bool kPairs>
constexpr Kernel kernel_that_pairs{
    scratch_floats,
    [](const Params& p, const Task& task, float* scratch) { forward(p, task, scratch, kPairs); },
    [](const Params& p, const Task& task, float* scratch) { backward(p, task, scratch, kPairs); },
    decode, merge};

extern const Kernel kernel = kernel_that_pairs<false>, bfloat16_kernel = kernel_that_pairs<kMayPair>;

}  // namespace varattn::VARATTN_ISA
