// The work list: every tile of the pack, in the order in which the blocks take them.
//
// Tiles are numbered from the boundaries alone. The list holds each number once, so a list made
// for other boundaries of the same shape gives the same results, only later.
#pragma once

#include "forest.h"

namespace varattn {

constexpr bool kForest = VARATTN_FOREST;

enum class Axis { queries, keys };

struct WorkList {
  struct Entry {
    int number;
    int sequence;  // which the tile was in when the list was made
  };

  unsigned drawn;  // counts the tickets of a launch, whose last draw sets it back to 0
  int busy;        // the entries after these had no rows when the list was made

  VARATTN_INLINE Entry* entries() { return reinterpret_cast<Entry*>(this + 1); }
};

// Some tokens of one sequence, on one axis, and what they see of the other.
struct Tile {
  int sequence;
  int nth;    // among its sequence's tiles; negative if the number names no tile
  int first;  // its first token in the pack
  Range slot, other_slot;
  int live, other_live;  // how many tokens of each slot are in use
};

// The tokens on the other axis that any of `tokens` sees. All count from their sequence's start.
// `right` is the window's side in a forest, where it may differ from sequence to sequence.
VARATTN_INLINE Range seen_by_any(const Params& p, Axis axis, int live, int other_live, int right,
                                 Range tokens) {
  if (!kForest) right = p.right;
  if (axis == Axis::queries) return Band{live, other_live, p.left, right, 1}.keys_of_rows(tokens);
  return Band{other_live, live, p.left, right, 1}.rows_of_keys(tokens);
}

// Tokens of one sequence on the other axis that a tile sees, counted from the pack's start.
struct Span {
  Range tokens;
  int diagonal;  // the token on which the window of the tile's first token is centred
  int right;
};

// Sequence b's first tile has the number cu[b] / tokens + b + 1. That rises strictly and leaves
// room for all its tiles. Unused tokens count as two more sequences, as in `any_slot`.
struct Tiling {
  const Params& p;
  Axis axis;
  int tokens;  // in a tile

  VARATTN_INLINE const Side& side() const { return axis == Axis::queries ? p.queries : p.keys; }
  VARATTN_INLINE const Side& other() const { return axis == Axis::queries ? p.keys : p.queries; }

  VARATTN_INLINE int numbers() const { return unsigned(side().tokens) / tokens + p.sequences + 2; }

  VARATTN_INLINE int first_number(int b) const {
    return b < 0 ? 0 : unsigned(boundary(side(), b)) / tokens + b + 1;
  }

  VARATTN_INLINE bool is_in(int number, int b) const {
    return first_number(b) <= number && (b == p.sequences || number < first_number(b + 1));
  }

  VARATTN_INLINE int find_sequence(int number) const {
    int low = -1, high = p.sequences;
    while (low < high) {
      const int middle = high - (high - low) / 2;
      if (first_number(middle) <= number) low = middle;
      else high = middle - 1;
    }
    return low;
  }

  // Under a causal mask the last queries and the first keys have the most work, and come first.
  VARATTN_INLINE Tile tile(int number, int b) const {
    const Range slot = any_slot(side(), p.sequences, b);
    const int count = unsigned(slot.size() + tokens - 1) / tokens, nth = number - first_number(b);
    const bool exists = nth >= 0 && nth < count, real = b >= 0 && b < p.sequences;
    const int index = !exists ? 0 : axis == Axis::queries ? count - 1 - nth : nth;
    return {b,
            exists ? nth : -1,
            slot.begin + index * tokens,
            slot,
            any_slot(other(), p.sequences, b),
            real ? tokens_of(side(), b).size() : 0,
            real ? tokens_of(other(), b).size() : 0};
  }
};

// A tile's spans, none of them empty: that of its own sequence, and in a forest those of its
// ancestors' keys or of its descendants' queries.
class Spans {
  const Params& p;
  const Axis axis;
  Range mine;  // the tile's tokens in use, counted from their sequence's start
  Link link;

  VARATTN_INLINE Span linked() const {
    Band band = link.band(p);
    band.group = 1;
    const bool by_queries = axis == Axis::queries;
    const int start = boundary(by_queries ? p.keys : p.queries,
                               by_queries ? link.ancestor : link.descendant);
    const Range seen = by_queries ? band.keys_of_rows(mine) : band.rows_of_keys(mine);
    const int centre = mine.begin + (by_queries ? band.offset : -band.offset);
    return {{start + seen.begin, start + seen.end}, start + centre, band.right};
  }

 public:
  Span now;  // empty after the last

  VARATTN_INLINE Spans(const Tiling& tiling, const Tile& tile)
      : p(tiling.p), axis(tiling.axis), link(Link::own(tile.sequence)) {
    const int first = tile.first - tile.slot.begin, start = tile.other_slot.begin;
    mine = {first, lesser(first + tiling.tokens, tile.live)};
    if (kForest) {
      now = mine.empty() ? Span{} : linked();
      if (!mine.empty() && now.tokens.empty()) advance();
      return;
    }
    const Range seen =
        mine.empty() ? Range{0, 0} : seen_by_any(p, axis, tile.live, tile.other_live, 0, mine);
    now = {{start + seen.begin, start + seen.end}, start + tile.other_live - (tile.live - first)};
  }

  VARATTN_INLINE void advance() {
    now = {};
    while (kForest && now.tokens.empty() &&
           (axis == Axis::queries ? link.next_ancestor(p) : link.next_descendant(p))) {
      now = linked();
    }
  }
};

}  // namespace varattn
