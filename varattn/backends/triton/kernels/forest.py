"""Device helpers: the walks of csrc/forest.h, from a sequence to its ancestors or its descendants.

A link is the queries of a descendant against the keys of an ancestor, which may be itself. Its gap
counts the key slots along the path, from the ancestor's first to the descendant's. Outside a forest
each count is the constant 1, and the compiler removes the loop over the links.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from varattn.backends.triton.kernels.arguments import Pack
from varattn.backends.triton.kernels.sequence import Band, Slot, clamp, rows_of_key, slot_of

_UNBOUNDED = tl.constexpr(2**31 - 1)


class Sizes(NamedTuple):
    """The kernels' arguments of these names."""

    sequences: Any
    queries: Any
    keys: Any
    left: Any
    right: Any


@triton.jit
def link_of(
    pack: Pack,
    sizes: Sizes,
    ancestor: tl.tensor,
    descendant: tl.tensor,
    gap: tl.tensor,
    V: tl.constexpr,
) -> tuple[Slot, Slot, Band]:
    """The descendant's queries, the ancestor's keys, and the mask between them."""
    sequences = sizes.sequences
    q_slot = slot_of(pack.cu_q, pack.used_q, pack.has_used_q, descendant, sequences, sizes.queries)
    k_slot = slot_of(pack.cu_k, pack.used_k, pack.has_used_k, ancestor, sequences, sizes.keys)
    right, offset = sizes.right, k_slot.used - q_slot.used
    if V.forest:  # positions count slots, used or not
        slots = _key_slots(pack, sizes, descendant)
        least = tl.where(ancestor == descendant, 0, k_slot.size)
        offset = clamp(gap, least, sizes.keys - slots) + slots - q_slot.size
        if pack.bidirectional is not None:
            real = (descendant >= 0) & (descendant < sequences)
            both_ways = tl.load(pack.bidirectional + descendant, mask=real, other=0)
            right = tl.where(both_ways != 0, _UNBOUNDED, right)
    return q_slot, k_slot, Band(q_slot.used, k_slot.used, sizes.left, right, offset)


@triton.jit
def path_of(pack: Pack, sizes: Sizes, b: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, ...]:
    """How many links lead up from b within the window, and its rows [begin, end) that see a key."""
    links, gap = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    begin, end, ancestor = tl.full((), _UNBOUNDED, tl.int32), tl.full((), 0, tl.int32), b
    while ancestor >= 0:
        _, _, band = link_of(pack, sizes, ancestor, b, gap, V)
        first, _first_end = rows_of_key(band, 0, V.group)
        _last_begin, beyond = rows_of_key(band, band.keys - 1, V.group)
        seen = (band.keys > 0) & (first < beyond)
        begin = tl.where(seen, tl.minimum(begin, first), begin)
        end = tl.where(seen, tl.maximum(end, beyond), end)
        ancestor, gap = next_ancestor(pack, sizes, ancestor, gap)
        if V.windowed:
            ancestor = tl.where(band.offset < band.left, ancestor, -1)
        links += 1
    return links, begin, end


@triton.jit
def next_ancestor(
    pack: Pack, sizes: Sizes, ancestor: tl.tensor, gap: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    parent = parent_of(pack, sizes, ancestor)
    return parent, gap + _key_slots(pack, sizes, parent)


@triton.jit
def subtree_end(pack: Pack, sizes: Sizes, b: tl.tensor) -> tl.tensor:
    """The first sequence after b that does not descend from it. It tries 32 at a time."""
    end, ahead = b + 1, tl.arange(0, 32)
    if pack.parents is not None:
        more = (b >= 0) & (b < sizes.sequences)
        while more:
            parents = tl.load(pack.parents + end + ahead, end + ahead < sizes.sequences, -1)
            inside = tl.min(tl.where(parents < b, ahead, 32))
            end, more = end + inside, inside == 32
    return end


@triton.jit
def next_descendant(
    pack: Pack, sizes: Sizes, descendant: tl.tensor, gap: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """In preorder it is the next of the pack, and its parent lies on the path to this one."""
    parent, b = parent_of(pack, sizes, descendant + 1), descendant
    gap += _key_slots(pack, sizes, descendant)
    while (b > parent) & (parent >= 0):
        gap -= _key_slots(pack, sizes, b)
        b = parent_of(pack, sizes, b)
    return descendant + 1, gap


@triton.jit
def parent_of(pack: Pack, sizes: Sizes, b: tl.tensor) -> tl.tensor:
    parent = tl.full((), -1, tl.int32)
    if pack.parents is not None:
        real = (b >= 0) & (b < sizes.sequences)
        parent = clamp(tl.load(pack.parents + b, mask=real, other=-1), -1, tl.maximum(b - 1, -1))
    return parent


@triton.jit
def _key_slots(pack: Pack, sizes: Sizes, b: tl.tensor) -> tl.tensor:
    return slot_of(pack.cu_k, pack.used_k, pack.has_used_k, b, sizes.sequences, sizes.keys).size
