"""Device helpers: which tile a program has, and which keys a query sees."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Slot(NamedTuple):
    """One sequence's tokens on one side. They lie inside the tensor whatever the boundaries hold."""

    start: Any
    size: Any
    used: Any


class Band(NamedTuple):
    """One sequence's mask."""

    queries: Any
    keys: Any
    left: Any
    right: Any


@triton.jit
def find_tile(
    cu: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, GROUP: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's key head, its sequence b, and its place among that sequence's programs.

    Sequence b's first program is number cu[b] * GROUP // BLOCK + b + 1. That rises strictly and
    leaves room for all its tiles, so the grid follows from shapes alone. The tokens before the first
    boundary are sequence -1, and those after the last are sequence `sequences`.
    """
    programs_a_head = tokens * GROUP // BLOCK + sequences + 2
    kv_head = tl.program_id(0) // programs_a_head
    program = tl.program_id(0) % programs_a_head
    b, beyond, first = tl.full((), -1, tl.int32), sequences + 1, tl.full((), 0, tl.int32)
    while beyond - b > 1:
        middle = b + (beyond - b) // 2
        candidate = _clamp(tl.load(cu + middle), 0, tokens) * GROUP // BLOCK + middle + 1
        reached = candidate <= program
        b = tl.where(reached, middle, b)
        beyond = tl.where(reached, beyond, middle)
        first = tl.where(reached, candidate, first)
    return kv_head, b, program - first


@triton.jit
def slot_of(
    cu: tl.tensor, used: tl.tensor, b: tl.tensor, sequences: tl.tensor, tokens: tl.tensor
) -> Slot:
    start = _clamp(tl.load(cu + b, mask=b >= 0, other=0), 0, tokens)
    size = _clamp(tl.load(cu + b + 1, mask=b < sequences, other=tokens), start, tokens) - start
    real = (b >= 0) & (b < sequences)
    if used is None:
        count = tl.where(real, size, 0)
    else:
        count = _clamp(tl.load(used + b, mask=real, other=0), 0, size)
    return Slot(start, size, count)


@triton.jit
def position_of(band: Band, query: tl.tensor) -> tl.tensor:
    return query + (band.keys - band.queries)


@triton.jit
def keys_of_query(band: Band, query: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The keys [begin, end) that a query sees. Neither end falls as the query rises."""
    return _around(position_of(band, query), band.left, band.right, band.keys)


@triton.jit
def rows_of_key(band: Band, key: tl.tensor, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows [begin, end) that see a key: the transpose of `keys_of_query`."""
    begin, end = _around(key + (band.queries - band.keys), band.right, band.left, band.queries)
    return begin * GROUP, end * GROUP


@triton.jit
def key_span(band: Band, first_row: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For a tile of rows: the keys to walk, from a whole tile, and those that every row sees."""
    last_row = tl.minimum(first_row + V.block_m, band.queries * V.group) - 1
    begin, inner_end = keys_of_query(band, first_row // V.group)
    inner_begin, end = keys_of_query(band, last_row // V.group)
    begin = begin // V.block_n * V.block_n if V.windowed else 0
    return begin, tl.where(last_row < first_row, begin, end), inner_begin, inner_end


@triton.jit
def _around(
    centre: tl.tensor, before: tl.tensor, after: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """[centre - before, centre + after] within [0, length), in an order that cannot overflow."""
    begin = tl.maximum(centre, before) - before
    return begin, tl.maximum(tl.minimum(centre, length - 1 - after) + after + 1, 0)


@triton.jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high).to(tl.int32)
