"""Device helpers: which tile a program has, and which keys a query sees."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Slot(NamedTuple):
    """One sequence's tokens on one side: inside the tensor, whatever the boundaries hold."""

    start: Any
    size: Any
    used: Any


class Band(NamedTuple):
    """One sequence's mask."""

    queries: Any
    keys: Any
    left: Any
    right: Any
    offset: Any  # the first query's position among the keys


class Span(NamedTuple):
    """What a tile walks over, [begin, end), and the part of that which all of the tile sees."""

    begin: Any
    end: Any
    inner_begin: Any
    inner_end: Any


@triton.jit
def find_tile(
    cu: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    V: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's key head, its sequence b, and its number among that sequence's programs.

    The tokens before the first boundary are sequence -1, and those after the last are sequence
    `sequences`. A tile's key heads are neighbours in the grid, so its heavy ones start together.
    """
    kv_head, program = tl.program_id(0) % V.kv_heads, tl.program_id(0) // V.kv_heads
    b, beyond = tl.full((), -1, tl.int32), sequences + 1
    while beyond - b > 1:  # a 32-way search: each round costs one memory latency
        step = (beyond - b + 30) >> 5
        candidate = b + (tl.arange(0, 32) + 1) * step
        inside = candidate < beyond
        reached = inside & (_first_program(cu, candidate, inside, tokens, GROUP, BLOCK) <= program)
        b += tl.sum(reached.to(tl.int32)) * step
        beyond = tl.minimum(beyond, b + step)
    nth = program - _first_program(cu, b, b >= 0, tokens, GROUP, BLOCK)
    return kv_head, b, tl.maximum(nth, 0)  # only bad boundaries make it negative


@triton.jit
def _first_program(
    cu: tl.tensor,
    b: tl.tensor,
    has_start: tl.tensor,
    tokens: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The number of sequence b's first program.

    It rises with b and leaves room for all of each sequence's tiles, so the size of the grid
    follows from the shapes alone.
    """
    return clamp(tl.load(cu + b, mask=has_start, other=0), 0, tokens) * GROUP // BLOCK + b + 1


@triton.jit
def first_row_of(slot: Slot, nth: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Last rows first: under a causal mask they have the most keys. Negative for no tile."""
    return (tl.cdiv(slot.size * V.group, V.block_m) - 1 - nth) * V.block_m


@triton.jit
def position_of(band: Band, query: tl.tensor) -> tl.tensor:
    return query + band.offset


@triton.jit
def keys_of_query(band: Band, query: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The keys [begin, end) that a query sees. Neither end falls as the query rises."""
    return _around(position_of(band, query), band.left, band.right, band.keys)


@triton.jit
def rows_of_key(band: Band, key: tl.tensor, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows [begin, end) that see a key: the transpose of `keys_of_query`."""
    begin, end = _around(key - band.offset, band.right, band.left, band.queries)
    return begin * GROUP, end * GROUP


@triton.jit
def key_span(band: Band, first_row: tl.tensor, V: tl.constexpr) -> Span:
    """The keys of a tile of rows. Key tiles are counted from the sequence's start."""
    last_row = tl.minimum(first_row + V.block_m, band.queries * V.group) - 1
    begin, inner_end = keys_of_query(band, first_row // V.group)
    inner_begin, end = keys_of_query(band, last_row // V.group)
    begin = begin // V.block_n * V.block_n if V.windowed else tl.full((), 0, tl.int32)
    return Span(begin, tl.where(last_row < first_row, begin, end), inner_begin, inner_end)


@triton.jit
def row_span(band: Band, first_key: tl.tensor, V: tl.constexpr) -> Span:
    """The rows of a tile of keys."""
    last_key = tl.minimum(first_key + V.block_n, band.keys) - 1
    begin, inner_end = rows_of_key(band, tl.minimum(first_key, last_key), V.group)
    inner_begin, end = rows_of_key(band, last_key, V.group)
    return Span(begin, tl.where(last_key < first_key, begin, end), inner_begin, inner_end)


@triton.jit
def _additive_mask(
    begin: tl.tensor, end: tl.tensor, on_edge: tl.tensor, LENGTH: tl.constexpr
) -> tl.tensor:
    """A tile whose row i is 0 in columns [begin[i], end[i]) and -inf elsewhere.

    A bound that is None is not tested, and a tile that is not on the mask's edge is all zeros.
    The result is the accumulator that q.k starts from. So the branch comes before the loop's loads
    and products and leaves them one basic block, in which the compiler keeps P in registers.
    """
    ROWS: tl.constexpr = (end if begin is None else begin).shape[0]
    mask = tl.full((ROWS, LENGTH), 0.0, tl.float32)
    if on_edge:
        column = tl.arange(0, LENGTH)[None, :]
        if begin is not None:
            mask = tl.where(column < begin[:, None], float("-inf"), mask)
        if end is not None:
            mask = tl.where(column >= end[:, None], float("-inf"), mask)
    return mask


@triton.jit
def mask_of_keys(
    band: Band, query: tl.tensor, first_key: tl.tensor, span: Span, V: tl.constexpr
) -> tl.tensor:
    """The additive mask of a (rows, keys) tile."""
    begin, end = keys_of_query(band, query)
    on_edge = first_key + V.block_n > span.inner_end
    if V.windowed:
        on_edge |= first_key < span.inner_begin
    return _additive_mask(
        begin - first_key if V.windowed else None, end - first_key, on_edge, V.block_n
    )


@triton.jit
def mask_of_rows(
    band: Band, key: tl.tensor, first_row: tl.tensor, span: Span, V: tl.constexpr
) -> tl.tensor:
    """The additive mask of a (keys, rows) tile. Rows past the last load as zeros, and need none."""
    begin, end = rows_of_key(band, key, V.group)
    on_edge = first_row < span.inner_begin
    if V.windowed:
        on_edge |= first_row + V.block_m > span.inner_end
    return _additive_mask(
        begin - first_row, end - first_row if V.windowed else None, on_edge, V.block_m
    )


@triton.jit
def slot_of(
    cu: tl.tensor,
    used: tl.tensor,
    has_used: tl.tensor,
    b: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
) -> Slot:
    start = clamp(tl.load(cu + b, mask=b >= 0, other=0), 0, tokens)
    size = clamp(tl.load(cu + b + 1, mask=b < sequences, other=tokens), start, tokens) - start
    real = (b >= 0) & (b < sequences)
    # `other` must be a constant. With `size` there, Triton 3.8 stops vectorising dK/dV's loads.
    count = clamp(tl.load(used + b, mask=real & (has_used != 0), other=2**31 - 1), 0, size)
    return Slot(start, size, tl.where(real, count, 0))


@triton.jit
def _around(
    centre: tl.tensor, before: tl.tensor, after: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """[centre - before, centre + after] within [0, length), in an order that cannot overflow."""
    begin = tl.maximum(centre, before) - before
    return begin, tl.maximum(tl.minimum(centre, length - 1 - after) + after + 1, 0)


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high).to(tl.int32)
