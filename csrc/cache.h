// Keys and values that lie in pages, which a block table lists for each sequence.
// Whatever the table and the lengths hold, every address stays inside the cache.
#pragma once

#include "mask.h"

namespace varattn {

// `band_of` for a call with a cache. The keys' boundaries then give only their number.
VARATTN_INLINE Band cached_band_of(const Params& p, int b) {
  const Side& side = p.keys;
  const int keys = side.used ? side.used[b] : int(unsigned(side.cu[b + 1]) - unsigned(side.cu[b]));
  return {tokens_of(p.queries, b).size(), clamp(keys, 0, side.tokens), p.left, p.right, p.group};
}

struct PageSlot {
  int page, slot;
};

// Where sequence b's key lies. It must be one of those that `cached_band_of` counts.
VARATTN_INLINE PageSlot find_in_cache(const Params& p, int b, int key) {
  const Cache& cache = p.cache;
  const int last = cache.columns * cache.page_size - 1;
  const unsigned slot =
      cache.slots ? clamp(cache.slots[Offset(b) * p.keys.tokens + key], 0, last) : key;
  const unsigned column = cache.columns == 1 ? 0 : slot / cache.page_size;
  return {clamp(cache.table[Offset(b) * cache.columns + column], 0, cache.pages - 1),
          int(slot - column * cache.page_size)};
}

}  // namespace varattn
