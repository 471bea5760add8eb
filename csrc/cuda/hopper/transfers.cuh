// A kernel's arguments, and the copies between its tensors and shared memory.
#pragma once

#include "hopper/pipeline.cuh"

namespace varattn {

// varattn/backends/hopper/launch.py has the same layout, and tensor_maps.py makes the maps.
struct Arguments {
  ptx::TensorMap q, k, v, out, dout, dq, dk, dv;
  Params p;
  WorkList* list;
  float* offset;  // (kv_heads, tokens, group); see scores.cuh
  float to_log2;  // scale * log2(e)
  float cap, over_cap;  // softcap / scale, and its inverse
};

// A tensor map has the axes (column, head, x, y, z), and its token is x + y - z. With y = end,
// z = kReach and x = kReach - (end - token), x leaves its bounds exactly at the token `end`. From
// there on loads give zeros and stores do nothing, so no sequence touches its neighbour's memory.
VARATTN_INLINE ptx::Coordinates coordinates(int panel, int head, Range tokens) {
  constexpr int kReach = 1 << 30;
  return {panel * kPanelColumns, head, kReach - tokens.size(), tokens.end, kReach};
}

// Loads as many of the tokens as the map's box holds. `head` is the first head in the box.
template <int Height>
VARATTN_INLINE void load_tile(SharedTile<Height> to, const ptx::TensorMap& map, int head,
                              Range tokens, Stage stage) {
  VARATTN_UNROLLED(n, kPanels) {
    ptx::tma_load(to.panel(n), map, coordinates(n, head, tokens), stage.filled());
  }
}

VARATTN_INLINE void store_tile(const ptx::TensorMap& map, int head, Range tokens, RowTile from) {
  VARATTN_UNROLLED(n, kPanels) ptx::tma_store(map, coordinates(n, head, tokens), from.panel(n));
}

constexpr int kQueryTileBytes = kQueryRows * kHeadBytes;  // that TMA moves

VARATTN_INLINE int first_query(const ItemNote& item, int consumer) {
  return item.first + consumer * kTileTokens;
}

VARATTN_INLINE void load_query_tile(RowTile to, const ptx::TensorMap& map, const ItemNote& item,
                                    int consumer, Stage stage) {
  load_tile(to, map, item.kv_head * kGroup, {first_query(item, consumer), item.live_end}, stage);
}

// Stores the results that the consumers left in the first two tiles of their item's stage.
VARATTN_INLINE void store_query_tiles(const ptx::TensorMap& map, const ItemNote& item,
                                      Stage stage) {
  VARATTN_UNROLLED(consumer, kConsumers) {
    store_tile(map, item.kv_head * kGroup, {first_query(item, consumer), item.end},
               RowTile{stage.tiles} + consumer);
  }
}

// Where a token's first row lies in a (kv_heads, tokens, group) array.
VARATTN_INLINE Offset statistics_index(const Params& p, int kv_head, int token) {
  return (Offset(kv_head) * p.queries.tokens + token) * kGroup;
}

// One of a consumer's rows of queries.
struct QueryRow {
  int token, head;
  bool owned;  // whether the item must write its results

  VARATTN_INLINE QueryRow(const ItemNote& item, int consumer, unsigned row)
      : token(first_query(item, consumer) + row / kGroup),
        head(item.kv_head * kGroup + row % kGroup),
        owned(row < kQueryRows && token < item.end) {}

  VARATTN_INLINE Offset statistics_index(const Params& p) const {
    return varattn::statistics_index(p, unsigned(head) / kGroup, token) + unsigned(head) % kGroup;
  }
  VARATTN_INLINE Offset lse_index(const Params& p) const {
    return Offset(head) * p.queries.tokens + token;
  }
};

constexpr int kStatisticBytes = kRows * sizeof(float);

// The loader's lanes copy one float for each row of a query tile, and zeros for its other rows.
// TMA could not, because it needs a start that is a multiple of 16 bytes.
VARATTN_INLINE void load_statistic(Shared to, const float* array, const Params& p, int kv_head,
                                   Range tokens) {
  const int rows = clamp(tokens.size(), 0, kTileTokens) * kGroup;
  const float* from = array + statistics_index(p, kv_head, tokens.begin);
  VARATTN_UNROLLED(half, 2) {
    const int row = half * kWarpSize + lane();
    ptx::copy_float(to + row * sizeof(float), row < rows ? from + row : array, row < rows);
  }
}

}  // namespace varattn
