// What is fixed when a kernel is compiled. varattn/backends/hopper/variants.py chooses the values.
#pragma once

#include "warp.cuh"

namespace varattn {

constexpr int kHeadSize = VARATTN_HEAD_SIZE;
constexpr int kGroup = VARATTN_GROUP;
constexpr bool kSoftcap = VARATTN_SOFTCAP;

// An item is the rows of the score matrix that a block finishes at one go, and a step is the
// columns that one iteration covers. The rows are queries and the columns keys, except in the dK/dV
// kernel, whose matrix is transposed.
constexpr int kItemTokens = VARATTN_ITEM_TOKENS;
constexpr int kStep = VARATTN_STEP;
constexpr int kItemStages = VARATTN_ITEM_STAGES;     // how many items shared memory holds
constexpr bool kInRegisters = VARATTN_IN_REGISTERS;  // whether Q and dO move there for the loop
constexpr bool kTurns = VARATTN_TURNS;  // whether the consumers take turns on the tensor cores

// A block is a producer warpgroup, which moves data, and two consumers, which compute.
constexpr int kGroupWarps = 4, kGroupThreads = kGroupWarps * kWarpSize;
constexpr int kConsumers = 2, kThreads = (1 + kConsumers) * kGroupThreads;
constexpr int kProducerRegisters = 24, kConsumerRegisters = 240;

// A consumer multiplies 64 rows at a time. Row r of a query tile is token r / G under head r % G,
// and the rows past its last whole token are spare.
constexpr int kRows = 64;
constexpr int kTileTokens = kRows / kGroup, kQueryRows = kTileTokens * kGroup;

static_assert(kHeadSize % 32 == 0 && kGroup <= kRows);

}  // namespace varattn
