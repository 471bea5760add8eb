// What is fixed when a kernel is compiled. varattn/backends/cuda/variants.py chooses the values.
#pragma once

#include "warp.cuh"

namespace varattn {

// A large head does not fit a warp's registers. A block is then two parts, each of which runs as a
// block would on its half of every head's columns. They share only their scores: see partner.cuh.
// All the sizes below are those of one part.
constexpr int kParts = VARATTN_PARTS;
constexpr int kHeadSize = VARATTN_HEAD_SIZE / kParts, kValueSize = VARATTN_VALUE_SIZE / kParts;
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

VARATTN_INLINE unsigned part() { return kParts == 1 ? 0 : threadIdx.x / kThreads; }
VARATTN_INLINE unsigned thread() { return kParts == 1 ? threadIdx.x : threadIdx.x % kThreads; }
VARATTN_INLINE int warp_in_part() { return kParts == 1 ? warp() : warp() % kWarps; }
// Both parts know a row's statistics, and this one stores them.
VARATTN_INLINE bool is_last_part() { return part() == kParts - 1; }

static_assert(kHeadSize % 8 == 0 && kValueSize % 8 == 0, "a row is whole 16-byte chunks");
static_assert(kWarpRows % 16 == 0 && kStep % 16 == 0, "a product is made of 16 x 16 squares");

}  // namespace varattn
