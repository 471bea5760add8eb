"""Device helpers: where a tile lies, and loading and storing it as a tuple of column chunks."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from varattn.backends.triton.kernels.arguments import Chunks, Rows


class Place(NamedTuple):
    """A tile's row i is at (token + token_step[i], head + head_step[i]).

    Only the two scalars need 64-bit arithmetic. The steps are small, and seldom change in a loop.
    """

    token: Any
    head: Any
    token_step: Any
    head_step: Any


class Operand(NamedTuple):
    """A tile of rows that is not yet loaded."""

    rows: Any
    place: Any
    wanted: Any


@triton.jit
def place_of_rows(
    start: tl.tensor, first_row: tl.tensor, kv_head: tl.tensor, V: tl.constexpr
) -> Place:
    """Row r of the sequence at `start` is its token r // group, under head r % group."""
    step = tl.arange(0, V.block_m)
    if V.block_m % V.group != 0:  # else every tile starts on a token's first head
        step += first_row % V.group
    token_step = (step.to(tl.uint32) // V.group).to(tl.int32)  # unsigned division is cheaper
    head_step = step - token_step * V.group
    return Place(start + first_row // V.group, kv_head * V.group, token_step, head_step)


@triton.jit
def place_of_keys(token: tl.tensor, kv_head: tl.tensor, V: tl.constexpr) -> Place:
    return Place(token, kv_head, tl.arange(0, V.block_n), tl.full((V.block_n,), 0, tl.int32))


@triton.jit
def load_rows(rows: Rows, place: Place, wanted: tl.tensor, COLUMNS: tl.constexpr) -> "Chunks":
    """Zeros stand past the head size, and in the rows not wanted."""
    chunks = ()  # type: Chunks
    for i in tl.static_range(tl.constexpr(len(COLUMNS.widths))):
        pointers, mask = _locate(rows, place, wanted, COLUMNS, i)
        chunks += (tl.load(pointers, mask=mask, other=0.0),)
    return chunks


@triton.jit
def operand(rows: Rows, place: Place, wanted: tl.tensor, COLUMNS: tl.constexpr) -> "Chunks":
    """A side of `row_products`. It is loaded now, unless its columns are streamed."""
    if COLUMNS.streamed:
        result = Operand(rows, place, wanted)  # type: Chunks
    else:
        result = load_rows(rows, place, wanted, COLUMNS)
    return result


@triton.jit
def own_part(x: Operand, COLUMNS: tl.constexpr) -> "Chunks":
    """The columns of an operand for which this program has results."""
    return load_rows(x.rows, x.place, x.wanted, COLUMNS) if COLUMNS.streamed else x


@triton.jit
def is_first_part(V: tl.constexpr) -> tl.tensor:
    return True if V.parts == 1 else tl.program_id(1) % V.parts == 0


@triton.jit
def first_columns(x: Operand, COLUMNS: tl.constexpr) -> tl.tensor:
    """Points at the first step of a streamed operand."""
    start, steps = _rows_at(x.rows, x.place, COLUMNS)
    return start + (steps[:, None] + tl.arange(0, COLUMNS.streamed)[None, :])


@triton.jit
def load_columns(
    pointers: tl.tensor, wanted: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The step that starts at column `first`."""
    mask = wanted[:, None]
    if COLUMNS.size % COLUMNS.streamed != 0:
        mask = mask & (first + tl.arange(0, COLUMNS.streamed)[None, :] < COLUMNS.size)
    return tl.load(pointers + first, mask=mask, other=0.0)


@triton.jit
def store_rows(
    rows: Rows,
    place: Place,
    owned: tl.tensor,
    live: tl.tensor,
    chunks: "Chunks",
    factor: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Of the rows owned, the live ones get chunks * factor and the others 0, whatever they held."""
    for i in tl.static_range(tl.constexpr(len(COLUMNS.widths))):
        pointers, mask = _locate(rows, place, owned, COLUMNS, i)
        values = tl.where(live[:, None], chunks[i] * factor, 0.0)
        tl.store(pointers, values.to(rows.data.dtype.element_ty), mask=mask)


@triton.jit
def zero_rows(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> "Chunks":
    chunks = ()  # type: Chunks
    for i in tl.static_range(tl.constexpr(len(COLUMNS.widths))):
        chunks += (tl.full((ROWS, COLUMNS.widths[i]), 0.0, tl.float32),)
    return chunks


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
def load_stat(
    stat: tl.tensor, row: tl.tensor, wanted: tl.tensor, end: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """One number for each row below `end`, which are those wanted, and 0 for the others."""
    if V.rdna3:  # there each masked element is a branch, and the loop then spills
        values = tl.where(wanted, tl.load(stat + tl.minimum(row, end - 1)), 0.0)
    else:
        values = tl.load(stat + row, mask=wanted, other=0.0)
    return values


@triton.jit
def load_stats(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, row: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, ...]:
    """`load_stat` of three arrays, as one load.

    Triton spreads a load over the threads only if it has an element for each. It fetches a smaller
    one in the layout where it is used, at a dozen instructions an iteration where this takes one.
    """
    which = tl.arange(0, 4)[:, None]
    first = tl.where(which == 0, a, tl.where(which == 1, b, c))
    four = tl.load(first + row[None, :], mask=wanted[None, :], other=0.0)
    even, odd = tl.split(tl.reshape(four.T, (row.shape[0], 2, 2)))
    of_a, of_c = tl.split(even)
    of_b, _ = tl.split(odd)
    return of_a, of_b, of_c


@triton.jit
def _rows_at(rows: Rows, place: Place, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A pointer, and each row's offset from it."""
    # Where a row is a whole number of 16-byte units, the launcher has made the strides so too.
    # Rounding them changes nothing, but tells the compiler, which then loads 16 bytes at a time.
    UNIT: tl.constexpr = 128 // rows.data.dtype.element_ty.primitive_bitwidth
    STEP: tl.constexpr = UNIT if COLUMNS.size % UNIT == 0 else 1
    token_stride, head_stride = rows.token_stride // STEP * STEP, rows.head_stride // STEP * STEP
    first = place.token.to(tl.int64) * token_stride + place.head.to(tl.int64) * head_stride
    OFFSET: tl.constexpr = tl.int64 if COLUMNS.far_apart else tl.int32
    steps = place.token_step.to(OFFSET) * token_stride + place.head_step.to(OFFSET) * head_stride
    return rows.data + first, steps


@triton.jit
def _locate(
    rows: Rows, place: Place, wanted: tl.tensor, COLUMNS: tl.constexpr, INDEX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    start, steps = _rows_at(rows, place, COLUMNS)
    START: tl.constexpr = INDEX * COLUMNS.widths[0]
    column = tl.arange(0, COLUMNS.widths[INDEX])[None, :]
    if COLUMNS.parts > 1:
        column += tl.program_id(1) % COLUMNS.parts * COLUMNS.part_size
    mask = wanted[:, None]
    if (COLUMNS.parts - 1) * COLUMNS.part_size + START + COLUMNS.widths[INDEX] > COLUMNS.size:
        mask = mask & (column < COLUMNS.size - START)
    return start + (steps[:, None] + column) + START, mask
