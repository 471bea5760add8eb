// Reports bad boundaries, lengths, parents and block tables to the host. The kernels clamp all of
// these, so they stay inside their tensors. varattn/backends/late_errors.py raises the error.
#pragma once

#include "forest.h"
#include "warp.cuh"

namespace varattn {

enum Fault {
  kStart = 1, kFall, kEnd, kUsed,  // of the queries; add kOfKeys for the keys'
  kParent = 9, kPreorder, kCachedKeys, kSlot, kPage
};
constexpr int kOfKeys = 4;

// Where several threads report, any one of them may win.
VARATTN_INLINE void report(const Params& p, int fault, int at, int value) {
  const unsigned low = fault | unsigned(lesser(at, (1 << 28) - 1)) << 4;
  *p.late_error = static_cast<unsigned long long>(unsigned(value)) << 32 | low;
}

// `in_a_cache` means that the side's tokens are not in the rows that its boundaries count.
VARATTN_INLINE void check_side(const Params& p, const Side& side, int b, int of, bool in_a_cache) {
  const int start = side.cu[b];
  if (b == 0 && start < 0) return report(p, of + kStart, b, start);
  if (b == p.sequences) {
    if (start > side.tokens && !in_a_cache) report(p, of + kEnd, b, start);
    return;
  }
  const int end = side.cu[b + 1];
  if (end < start) return report(p, of + kFall, b + 1, end);
  if (!side.used || in_a_cache) return;
  const int used = side.used[b];
  if (used < 0 || unsigned(used) > unsigned(end) - unsigned(start)) report(p, of + kUsed, b, used);
}

// In preorder, a parent lies on the path from the sequence before to its root.
VARATTN_INLINE void check_parent(const Params& p, int b) {
  const int parent = p.parents[b];
  if (parent < -1 || parent >= b) return report(p, kParent, b, parent);
  if (parent < 0) return;
  int on_path = b - 1;
  while (on_path > parent) on_path = parent_of(p, on_path);
  if (on_path != parent) report(p, kPreorder, b, parent);
}

// Only the entries that list a page in use are looked at.
VARATTN_INLINE void check_pages(const Params& p, int b) {
  const Cache& cache = p.cache;
  const Side& side = p.keys;
  const int keys = side.used ? side.used[b] : int(unsigned(side.cu[b + 1]) - unsigned(side.cu[b]));
  if (keys < 0 || keys > side.tokens) return report(p, kCachedKeys, b, keys);
  if (keys == 0) return;
  const int* slots = cache.slots + Offset(b) * side.tokens;
  const int first = cache.slots ? slots[0] : 0, last = cache.slots ? slots[keys - 1] : keys - 1;
  if (first < 0) return report(p, kSlot, b, first);
  if (last >= cache.columns * cache.page_size) return report(p, kSlot, b, last);
  for (int at = first / cache.page_size + lane(); at <= last / cache.page_size; at += kWarpSize) {
    const int page = cache.table[Offset(b) * cache.columns + at];
    if (page < 0 || page >= cache.pages) report(p, kPage, b, page);
  }
}

// One warp of each block of the grid calls this.
template <bool Forest, bool Cached>
VARATTN_INLINE void check_indices(const Params& p) {
#pragma unroll 1
  for (unsigned b = blockIdx.x; b <= p.sequences; b += gridDim.x) {
    if (Cached && b < p.sequences) check_pages(p, b);
    if (Forest && b < p.sequences && p.parents) check_parent(p, b);
    check_side(p, p.keys, b, kOfKeys, Cached);
    check_side(p, p.queries, b, 0, false);  // last, as it may be the keys' tensor too
  }
}

}  // namespace varattn
