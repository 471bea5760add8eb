"""Device helpers: keys and values in pages, as in csrc/cache.h. `cache` is None for a pack."""

import triton
import triton.language as tl

from varattn.backends.triton.kernels.arguments import Cache, Chunks, Pack, Rows
from varattn.backends.triton.kernels.forest import Sizes, link_of
from varattn.backends.triton.kernels.memory import Place, operand
from varattn.backends.triton.kernels.sequence import Band, Slot, clamp


@triton.jit
def keys_and_band(
    pack: Pack,
    cache: Cache,
    sizes: Sizes,
    ancestor: tl.tensor,
    b: tl.tensor,
    gap: tl.tensor,
    V: tl.constexpr,
) -> tuple[Slot, Band]:
    """The last two results of `link_of`. In a cache, boundaries give only the keys' number."""
    q_slot, k_slot, band = link_of(pack, sizes, ancestor, b, gap, V)
    if V.cached:
        real = (b >= 0) & (b < sizes.sequences)
        start = tl.load(pack.cu_k + b, mask=real, other=0)
        between = tl.load(pack.cu_k + b + 1, mask=real, other=0) - start
        used = tl.load(pack.used_k + b, mask=real & (pack.has_used_k != 0), other=0)
        keys = clamp(tl.where(pack.has_used_k != 0, used, between), 0, sizes.keys)
        band = Band(q_slot.used, keys, sizes.left, sizes.right, keys - q_slot.used)
    return k_slot, band


@triton.jit
def find_in_cache(
    cache: Cache,
    b: tl.tensor,
    key: tl.tensor,
    wanted: tl.tensor,
    keys: tl.tensor,
    V: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The page and the slot of each of sequence b's keys. `keys` is the most that it could have."""
    slot, row = key, cache.table + b.to(tl.int64) * cache.columns
    if cache.slots is not None:
        slot = tl.load(cache.slots + b.to(tl.int64) * keys + key, mask=wanted, other=0)
        slot = clamp(slot, 0, cache.columns * cache.page_size - 1)
    if V.one_page:
        page = tl.load(row)
    else:
        column = (slot.to(tl.uint32) // cache.page_size.to(tl.uint32)).to(tl.int32)
        page = tl.load(row + column, mask=wanted, other=0)
        slot -= column * cache.page_size
    return clamp(page, 0, cache.pages - 1), slot


@triton.jit
def cached_operand(
    rows: Rows,
    page_stride: tl.tensor,
    page: tl.tensor,
    slot: tl.tensor,
    kv_head: tl.tensor,
    wanted: tl.tensor,
    COLUMNS: tl.constexpr,
) -> "Chunks":
    """`operand`, with each row moved to its own place. See `_rows_at` there for the rounding."""
    UNIT: tl.constexpr = 128 // rows.data.dtype.element_ty.primitive_bitwidth
    STEP: tl.constexpr = UNIT if COLUMNS.size % UNIT == 0 else 1
    offset = page.to(tl.int64) * (page_stride // STEP * STEP)
    offset += slot.to(tl.int64) * (rows.token_stride // STEP * STEP)
    moved = Rows(rows.data + offset[:, None], rows.token_stride, rows.head_stride)
    zero, zeros = tl.full((), 0, tl.int32), tl.full(slot.shape, 0, tl.int32)
    return operand(moved, Place(zero, kv_head, zeros, zeros), wanted, COLUMNS)
