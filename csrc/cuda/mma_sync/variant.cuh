// What is fixed when a kernel is compiled. varattn/backends/cuda/variants.py chooses the values.
#pragma once

#include "warp.cuh"

namespace varattn {

constexpr int kHeadSize = VARATTN_HEAD_SIZE, kValueSize = VARATTN_VALUE_SIZE;
constexpr int kGroup = VARATTN_GROUP;
constexpr bool kSoftcap = VARATTN_SOFTCAP, kAlibi = VARATTN_ALIBI, kDropout = VARATTN_DROPOUT;
constexpr bool kForest = VARATTN_FOREST, kCached = VARATTN_CACHED;

// A block owns some rows of the score matrix and loops over its columns. The rows are queries
// and the columns keys, except in the dK/dV kernel, whose matrix is transposed.
constexpr int kWarps = VARATTN_WARPS;
constexpr int kWarpRows = VARATTN_WARP_ROWS;
constexpr int kStep = VARATTN_STEP;  // the columns that one iteration covers

constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlockRows = kWarps * kWarpRows;

static_assert(kHeadSize % 8 == 0 && kValueSize % 8 == 0, "a row is whole 16-byte chunks");
static_assert(kWarpRows % 16 == 0 && kStep % 16 == 0, "a product is made of 16 x 16 squares");

}  // namespace varattn
