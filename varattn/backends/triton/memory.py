"""Device helpers: loading and storing tiles of rows, with 64-bit offsets."""

import triton
import triton.language as tl

from varattn.backends.triton.arguments import Rows


@triton.jit
def load_rows(
    rows: Rows,
    token: tl.tensor,
    head: tl.tensor,
    wanted: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A (rows, BLOCK) tile, with zeros past SIZE and in the rows not wanted."""
    pointers, mask = _locate(rows, token, head, wanted, SIZE, BLOCK)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_rows(
    rows: Rows,
    token: tl.tensor,
    head: tl.tensor,
    wanted: tl.tensor,
    tile: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    pointers, mask = _locate(rows, token, head, wanted, SIZE, tile.shape[1])
    tl.store(pointers, tile.to(rows.data.dtype.element_ty), mask=mask)


@triton.jit
def token_and_head(
    start: tl.tensor, row: tl.tensor, kv_head: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a sequence's rows lie in q. Unsigned division by a constant is the cheaper kind."""
    query = (row.to(tl.uint32) // V.group).to(tl.int32)
    return start + query, kv_head * V.group + (row - query * V.group)


@triton.jit
def stat_offset(
    start: tl.tensor, kv_head: tl.tensor, queries: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Where a sequence's row 0 lies in a (Hkv, Tq, G) array."""
    return (kv_head.to(tl.int64) * queries + start) * V.group


@triton.jit
def log_sums(stats: tl.tensor, queries: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The second half of the statistics. The first holds the rows' maxima."""
    return stats + queries.to(tl.int64) * (V.kv_heads * V.group)


@triton.jit
def _locate(
    rows: Rows,
    token: tl.tensor,
    head: tl.tensor,
    wanted: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # Where a row is a whole number of 16-byte units, the launcher has made the strides so too.
    # Rounding them changes nothing, but tells the compiler, which then loads 16 bytes at a time.
    UNIT: tl.constexpr = 128 // rows.data.dtype.element_ty.primitive_bitwidth
    STEP: tl.constexpr = UNIT if SIZE % UNIT == 0 else 1
    offset = token.to(tl.int64) * (rows.token_stride // STEP * STEP)
    offset += head.to(tl.int64) * (rows.head_stride // STEP * STEP)
    column = tl.arange(0, BLOCK)[None, :]
    mask = wanted[:, None]
    if SIZE < BLOCK:
        mask = mask & (column < SIZE)
    return rows.data + offset[:, None] + column, mask
