// Which rows a sequence owns, and which keys a query sees. Every other bound follows from these.
#pragma once

#include "params.h"

namespace varattn {

VARATTN_INLINE int lesser(int a, int b) { return a < b ? a : b; }
VARATTN_INLINE int greater(int a, int b) { return a > b ? a : b; }
VARATTN_INLINE int clamp(int x, int low, int high) { return lesser(greater(x, low), high); }

// [begin, end). It is empty when end <= begin.
struct Range {
  int begin, end;
  VARATTN_INLINE int size() const { return end - begin; }
  VARATTN_INLINE bool empty() const { return end <= begin; }
  VARATTN_INLINE bool holds(int x) const { return begin <= x && x < end; }
};

VARATTN_INLINE Range overlap(Range a, Range b) {
  return {greater(a.begin, b.begin), lesser(a.end, b.end)};
}

VARATTN_INLINE int boundary(const Side& side, int b) { return clamp(side.cu[b], 0, side.tokens); }

// The tokens that sequence b owns. They lie inside the tensor whatever the boundaries hold.
VARATTN_INLINE Range slot_of(const Side& side, int b) {
  return {boundary(side, b), greater(boundary(side, b), boundary(side, b + 1))};
}

// The same, where the tokens before the first boundary are sequence -1, and those after the last
// are sequence `sequences`.
VARATTN_INLINE Range any_slot(const Side& side, int sequences, int b) {
  if (b < 0) return {0, boundary(side, 0)};
  return b < sequences ? slot_of(side, b) : Range{boundary(side, sequences), side.tokens};
}

// The tokens of its slot that sequence b uses.
VARATTN_INLINE Range tokens_of(const Side& side, int b) {
  const Range slot = slot_of(side, b);
  return side.used ? Range{slot.begin, slot.begin + clamp(side.used[b], 0, slot.size())} : slot;
}

// One sequence's mask. Row r is query r / group. Neither end of a range falls as its index rises.
struct Band {
  // Zero until given, or a Band that is declared first would work out `offset` from garbage.
  int queries = 0, keys = 0, left = 0, right = 0, group = 0;
  int offset = keys - queries;  // the first query's position among the keys

  VARATTN_INLINE int position(int query) const { return query + offset; }

  VARATTN_INLINE Range keys_of_query(int query) const {
    return around(position(query), left, right, keys);
  }

  VARATTN_INLINE Range queries_of_key(int key) const {
    return around(key - offset, right, left, queries);
  }

  // The keys that any of these rows sees.
  VARATTN_INLINE Range keys_of_rows(Range rows) const {
    return {keys_of_query(rows.begin / group).begin, keys_of_query((rows.end - 1) / group).end};
  }

  // The rows that see any of these keys.
  VARATTN_INLINE Range rows_of_keys(Range some) const {
    return {queries_of_key(some.begin).begin * group, queries_of_key(some.end - 1).end * group};
  }

 private:
  // [centre - before, centre + after] within [0, length), in an order that cannot overflow. If that
  // is empty, its begin may lie past the length.
  static VARATTN_INLINE Range around(int centre, int before, int after, int length) {
    return {greater(centre, before) - before,
            greater(lesser(centre, length - 1 - after) + after + 1, 0)};
  }
};

VARATTN_INLINE Band band_of(const Params& p, int b) {
  return {tokens_of(p.queries, b).size(), tokens_of(p.keys, b).size(), p.left, p.right, p.group};
}

}  // namespace varattn
