// Which lines of the score matrix a block owns, and which cells of them it visits.
#pragma once

#include "mask.h"
#include "transfers.cuh"

namespace varattn {

enum class Lines { rows, keys };

// A block's tile, as one of its warps sees it. Lines and cells count from the sequence's start.
template <Lines kLines>
class Tile {
  static constexpr bool kByRows = kLines == Lines::rows;
  static constexpr int kLinesAToken = kByRows ? kGroup : 1;

 public:
  int kv_head, sequence;
  int first_query, first_key;  // the sequence's tokens in the pack
  Band band;
  bool idle;     // a sequence may have one block more than it has tiles
  int first;     // this warp's first line
  int owned;     // how many lines the sequence's slot has, which must all be written
  int live;      // how many of them are in use
  Range walk;    // the cells that any line of the block sees

  // Sequence b's first block is number cu[b] * G / kBlockLines + b + 1. That rises strictly and
  // leaves room for all its tiles, so the grid follows from shapes alone. The tokens before the
  // first boundary are sequence -1, and those after the last are sequence p.sequences.
  VARATTN_INLINE explicit Tile(const Params& p) {
    const Side& side = kByRows ? p.queries : p.keys;
    kv_head = blockIdx.x % p.kv_heads;
    const int block = blockIdx.x / p.kv_heads;
    sequence = find_sequence(side, p.sequences, block);

    const bool real = sequence >= 0 && sequence < p.sequences;
    const Range queries = any_slot(p.queries, p.sequences), keys = any_slot(p.keys, p.sequences);
    first_query = queries.begin, first_key = keys.begin;
    band = real ? band_of(p, sequence) : Band{};
    band.left = p.left, band.right = p.right, band.group = kGroup;
    owned = (kByRows ? queries : keys).size() * kLinesAToken;
    live = kByRows ? band.queries * kGroup : band.keys;

    // Under a causal mask the last rows and the first keys have the most work, and start first.
    const int nth = block - (sequence < 0 ? 0 : first_block(side, sequence));
    const int tiles = (owned + kBlockLines - 1) / kBlockLines;
    idle = nth < 0 || nth >= tiles;  // only bad boundaries make it negative
    const int start = idle ? 0 : (kByRows ? tiles - 1 - nth : nth) * kBlockLines;
    walk = seen_by_any({start, lesser(start + kBlockLines, live)});
    // A warp keeps to one tensor core. Turning the order spreads the busy lines over all of them.
    first = start + (warp() + blockIdx.x + blockIdx.x / kWarps) % kWarps * kWarpLines;
    const Range mine = {first, lesser(first + kWarpLines, live)};
    outer = seen_by_any(mine);
    inner = {seen_by(mine.end - 1).begin, seen_by(mine.begin).end};
  }

  VARATTN_INLINE int line(int i) const { return first + line_in_warp(i); }

  // Whether the warp has work in the step that starts at this cell.
  VARATTN_INLINE bool sees(int cell) const {
    return cell < outer.end && cell + kStep > outer.begin;
  }

  // Sets to -inf what the mask hides of that step. Only a step on the mask's edge pays for it.
  VARATTN_INLINE void mask(Sums<kStep>& logits, int cell) const {
    if (cell >= inner.begin && cell + kStep <= inner.end) return;
    const int from = ptx::pinned(first);
    VARATTN_UNROLLED(i, kLaneLines) {
      const Range seen = seen_by(from + line_in_warp(i));
      const int mine = cell + cell_in_line(0);
      const Range shifted = {seen.begin - mine, seen.end - mine};
      VARATTN_UNROLLED(j, logits.kCells) {
        if (!shifted.holds(cell_in_line(j) - cell_in_line(0))) logits(i, j) = -infinity();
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
  Range outer, inner;  // the cells that any of the warp's lines sees, and that all of them do

  VARATTN_INLINE Range seen_by_any(Range lines) const {
    if (lines.empty()) return {0, 0};
    return kByRows ? band.keys_of_rows(lines) : band.rows_of_keys(lines);
  }

  // A line past the last in use is thrown away, so it may as well be the last.
  VARATTN_INLINE Range seen_by(int line) const {
    line = clamp(line, 0, live - 1);
    return seen_by_any({line, line + 1});
  }

  VARATTN_INLINE Range any_slot(const Side& side, int sequences) const {
    if (sequence < 0) return {0, boundary(side, 0)};
    return sequence < sequences ? slot_of(side, sequence)
                                : Range{boundary(side, sequences), side.tokens};
  }

  static VARATTN_INLINE int first_block(const Side& side, int b) {
    return unsigned(boundary(side, b) * kLinesAToken) / kBlockLines + b + 1;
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
