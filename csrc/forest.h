// Sequences that continue other sequences. A query sees its own sequence's keys and its ancestors'.
//
// Everything is found by following `parents`, so nothing is prepared that an edit could outdate.
// Whatever `parents` and the boundaries hold, each walk ends and each range stays in its tensor.
#pragma once

#include "mask.h"

namespace varattn {

VARATTN_INLINE bool is_forest(const Params& p) { return p.parents || p.bidirectional; }

VARATTN_INLINE int parent_of(const Params& p, int b) {
  return p.parents ? clamp(p.parents[b], -1, b - 1) : -1;
}

// The queries of one sequence against the keys of another, which is an ancestor or itself.
struct Link {
  int ancestor, descendant;
  unsigned gap;  // the key slots along the path, from the ancestor's first to the descendant's

  static VARATTN_INLINE Link own(int b) { return {b, b, 0}; }

  // Moves to the ancestor's parent, if it has one and the window reaches that far.
  VARATTN_INLINE bool next_ancestor(const Params& p) {
    const int parent = parent_of(p, ancestor);
    if (parent < 0) return false;
    const int before_queries = key_slots(p, descendant) - slot_of(p.queries, descendant).size();
    if (Offset(gap) + before_queries >= p.left) return false;
    ancestor = parent, gap += key_slots(p, parent);
    return true;
  }

  // Moves to the next sequence of the ancestor's subtree, if there is one. In preorder that is the
  // next of the pack, and its parent lies on the path to this one.
  VARATTN_INLINE bool next_descendant(const Params& p) {
    if (descendant + 1 == p.sequences) return false;
    const int parent = parent_of(p, descendant + 1);
    if (parent < ancestor) return false;
    gap += key_slots(p, descendant);
    for (int b = descendant; b > parent; b = parent_of(p, b)) gap -= key_slots(p, b);
    ++descendant;
    return true;
  }

  // Positions count slots, used or not, from the ancestor's first key.
  VARATTN_INLINE Band band(const Params& p) const {
    const int slots = key_slots(p, descendant);
    const int least = ancestor == descendant ? 0 : key_slots(p, ancestor);
    const int start = clamp(int(gap), least, p.keys.tokens - slots);  // for bad boundaries
    const bool both_ways = p.bidirectional && p.bidirectional[descendant];
    return {tokens_of(p.queries, descendant).size(),
            tokens_of(p.keys, ancestor).size(),
            p.left,
            both_ways ? kUnbounded : p.right,
            p.group,
            start + slots - slot_of(p.queries, descendant).size()};
  }

 private:
  static VARATTN_INLINE int key_slots(const Params& p, int b) { return slot_of(p.keys, b).size(); }
};

// Sequence b's queries from the first to the last that sees any key.
VARATTN_INLINE Range seeing_queries(const Params& p, int b) {
  Range all = {0, 0};
  Link link = Link::own(b);
  do {
    const Band band = link.band(p);
    const Range some = {band.queries_of_key(0).begin, band.queries_of_key(band.keys - 1).end};
    if (band.keys == 0 || some.empty()) continue;
    all = all.empty() ? some : Range{lesser(all.begin, some.begin), greater(all.end, some.end)};
  } while (link.next_ancestor(p));
  return all;
}

}  // namespace varattn
