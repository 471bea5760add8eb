// What is fixed when a kernel is compiled. varattn/backends/cuda/variants.py chooses the values.
#pragma once

#define VARATTN_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

namespace varattn {

constexpr bool kBfloat = VARATTN_BFLOAT;  // else float16
constexpr int kHeadSize = VARATTN_HEAD_SIZE, kValueSize = VARATTN_VALUE_SIZE;
constexpr int kGroup = VARATTN_GROUP;
constexpr bool kSoftcap = VARATTN_SOFTCAP, kAlibi = VARATTN_ALIBI, kDropout = VARATTN_DROPOUT;

// A block owns some lines of the score matrix, which are rows or keys, and walks along them.
constexpr int kWarps = VARATTN_WARPS;
constexpr int kWarpLines = VARATTN_WARP_LINES;
constexpr int kStep = VARATTN_STEP;  // the cells of a line that one trip covers

constexpr int kWarpSize = 32;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlockLines = kWarps * kWarpLines;

static_assert(kHeadSize % 8 == 0 && kValueSize % 8 == 0, "a row is whole 16-byte chunks");
static_assert(kWarpLines % 16 == 0 && kStep % 16 == 0, "a product is made of 16 x 16 squares");

}  // namespace varattn
