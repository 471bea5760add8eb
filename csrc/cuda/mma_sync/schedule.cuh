// Which rows of the score matrix a block owns, and which columns of them it visits.
#pragma once

#include "forest.h"
#include "mma_sync/transfers.cuh"

namespace varattn {

enum class Axis { queries, keys };

// A block's tile, as one of its warps sees it. Rows and columns count from the sequence's start.
// In a forest the columns are one sequence's at a time: first its own, and then its relatives'.
template <Axis kAxis>
class Tile {
  static constexpr bool kByQueries = kAxis == Axis::queries;
  static constexpr int kRowsPerToken = kByQueries ? kGroup : 1;

 public:
  int kv_head;
  int sequence;                // that of the queries
  int first_query, first_key;  // their sequences' first tokens in the pack
  Band band;
  bool idle;     // a sequence may have one block more than it has tiles
  int first;     // this warp's first row
  int owned;     // how many rows the sequence's slot has, which must all be written
  int live;      // how many of them are in use
  Range walk;    // the columns that any row of the block sees

  // Sequence b's first block is number cu[b] * G / kBlockRows + b + 1. That rises strictly and
  // leaves room for all its tiles, so the grid follows from shapes alone. Unused tokens count
  // as two more sequences, as in `any_slot`.
  VARATTN_INLINE explicit Tile(const Params& p) {
    const Side& side = kByQueries ? p.queries : p.keys;
    kv_head = blockIdx.x % p.kv_heads;
    const int block = blockIdx.x / p.kv_heads;
    enter(p, find_sequence(side, p.sequences, block));

    // Under a causal mask the last rows and the first keys have the most work, and start first.
    const int nth = block - (sequence < 0 ? 0 : first_block(side, sequence));
    const int tiles = (owned + kBlockRows - 1) / kBlockRows;
    idle = nth < 0 || nth >= tiles;  // only bad boundaries make it negative
    start = idle ? 0 : (kByQueries ? tiles - 1 - nth : nth) * kBlockRows;
    // A warp is tied to one tensor core, and a short tile leaves its last warps idle. Rotating the
    // warps from block to block spreads the work over all the tensor cores.
    first = start + (warp() + blockIdx.x + blockIdx.x / kWarps) % kWarps * kWarpRows;
    find_columns();
  }

  // The tile of one warp that starts at this row of sequence b.
  VARATTN_INLINE Tile(const Params& p, int b, int its_kv_head, int first_row) {
    kv_head = its_kv_head, idle = false, start = first = first_row;
    enter(p, b);
    find_columns();
  }

  // Whether the sequence is left to decode.cu and merge.cu.
  VARATTN_INLINE bool decodes(const Params& p) const { return real && owned <= p.decode_rows; }

  // Moves on to the keys of the next ancestor, or the queries of the next descendant, if any.
  VARATTN_INLINE bool next_relative(const Params& p) {
    if (!kForest || start >= live) return false;
    if (!(kByQueries ? link.next_ancestor(p) : link.next_descendant(p))) return false;
    band = link.band(p), band.group = kGroup;
    if (kByQueries) first_key = boundary(p.keys, link.ancestor);
    else sequence = link.descendant, first_query = boundary(p.queries, sequence);
    find_columns();
    return true;
  }

  // A position among the keys, counted instead from the first key of the queries' own sequence.
  VARATTN_INLINE int from_own_start(int key) const { return kForest ? key - link.gap : key; }

  // The rows of queries from the first to the last that sees any key.
  VARATTN_INLINE Range seeing_rows(const Params& p) const {
    if (!kForest) return band.keys ? band.rows_of_keys({0, band.keys}) : Range{};
    const Range queries = real ? seeing_queries(p, sequence) : Range{};
    return {queries.begin * kGroup, queries.end * kGroup};
  }

  VARATTN_INLINE int row(int i) const { return first + row_in_warp(i); }

  // Whether the warp has work in the step that starts at this column.
  VARATTN_INLINE bool sees(int column) const {
    return column < outer.end && column + kStep > outer.begin;
  }

  // Sets to -inf what the mask hides of that step. Only a step on the mask's edge pays for it.
  VARATTN_INLINE void mask(Sums<kStep>& logits, int column) const {
    if (column >= inner.begin && column + kStep <= inner.end) return;
    const int from = ptx::pinned(first);
    VARATTN_UNROLLED(i, kLaneRows) {
      const Range seen = seen_by(from + row_in_warp(i));
      const int mine = column + column_in_row(0);
      const Range shifted = {seen.begin - mine, seen.end - mine};
      VARATTN_UNROLLED(j, logits.kColumns) {
        if (!shifted.holds(column_in_row(j) - column_in_row(0))) logits(i, j) = -infinity();
      }
    }
  }

  template <int Width>
  VARATTN_INLINE Matrix<Width, kGroup> query_rows(const Rows& rows) const {
    return {rows, first_query, kv_head * kGroup};
  }

  template <int Width>
  VARATTN_INLINE Matrix<Width, 1> key_rows(const Rows& rows) const {
    return {rows, first_key, kv_head};
  }

#if VARATTN_CACHED
  VARATTN_INLINE CachedMatrix<kHeadSize> keys(const Params& p) const {
    return {p, p.k, p.cache.k_page_stride, sequence, kv_head};
  }
  VARATTN_INLINE CachedMatrix<kValueSize> values(const Params& p) const {
    return {p, p.v, p.cache.v_page_stride, sequence, kv_head};
  }
#else
  VARATTN_INLINE auto keys(const Params& p) const { return key_rows<kHeadSize>(p.k); }
  VARATTN_INLINE auto values(const Params& p) const { return key_rows<kValueSize>(p.v); }
#endif

  VARATTN_INLINE int query_of(unsigned row) const { return row / kGroup; }
  VARATTN_INLINE int head_of(unsigned row) const { return kv_head * kGroup + row % kGroup; }

  // Where a row lies in a (kv_heads, tokens, group) array, and in a (heads, tokens) one.
  VARATTN_INLINE Offset stat_index(const Params& p, int row) const {
    return (Offset(kv_head) * p.queries.tokens + first_query) * kGroup + row;
  }
  VARATTN_INLINE Offset lse_index(const Params& p, int row) const {
    return Offset(head_of(row)) * p.queries.tokens + (first_query + query_of(row));
  }

 private:
  Range outer, inner;  // the columns that any of the warp's rows sees, and that all of them do
  Link link;
  int start;  // the block's first row
  bool real;  // false for unused tokens

  VARATTN_INLINE void enter(const Params& p, int b) {
    sequence = b, real = b >= 0 && b < p.sequences;
    link = Link::own(b);
    const Range queries = any_slot(p.queries, p.sequences, b);
    const Range keys = any_slot(p.keys, p.sequences, b);
    first_query = queries.begin, first_key = keys.begin;
    band = !real ? Band{} : kForest ? link.band(p) : kCached ? cached_band_of(p, b) : band_of(p, b);
    band.left = p.left, band.right = kForest ? band.right : p.right, band.group = kGroup;
    owned = (kByQueries ? queries : keys).size() * kRowsPerToken;
    live = kByQueries ? band.queries * kGroup : band.keys;
  }

  VARATTN_INLINE void find_columns() {
    walk = seen_by_any({start, lesser(start + kBlockRows, live)});
    const Range mine = {first, lesser(first + kWarpRows, live)};
    outer = seen_by_any(mine);
    inner = {seen_by(mine.end - 1).begin, seen_by(mine.begin).end};
  }

  VARATTN_INLINE Range seen_by_any(Range rows) const {
    if (rows.empty()) return {0, 0};
    return kByQueries ? band.keys_of_rows(rows) : band.rows_of_keys(rows);
  }

  // A row past the last one in use is discarded later, so it takes that last row's range.
  VARATTN_INLINE Range seen_by(int row) const {
    row = clamp(row, 0, live - 1);
    return seen_by_any({row, row + 1});
  }

  static VARATTN_INLINE int first_block(const Side& side, int b) {
    return unsigned(boundary(side, b) * kRowsPerToken) / kBlockRows + b + 1;
  }

  // The last sequence whose first block is not past this one. Each lane tries one candidate, so a
  // thousand sequences take two waits for memory where a binary search would take ten.
  static VARATTN_INLINE int find_sequence(const Side& side, int sequences, int block) {
    int found = -1;
    for (int candidates = sequences + 2; candidates > 1;) {
      const int stride = (candidates + kWarpSize - 1) / kWarpSize, ahead = lane() * stride;
      const bool reached = ahead && ahead < candidates && first_block(side, found + ahead) <= block;
      const int skipped = __popc(__ballot_sync(ptx::kAllLanes, reached)) * stride;
      found += skipped;
      candidates = lesser(stride, candidates - skipped);
    }
    return found;
  }
};

}  // namespace varattn
