"""The two kernels that decode. varattn/backends/decoding.py explains them, and sizes their grids.

A partial result is a row of the workspace: the output, not yet divided by the row's sum, and then
the row's maximum and that sum.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from varattn.backends import decoding
from varattn.backends.triton.kernels.arguments import Cache, Pack, Rows, Scoring
from varattn.backends.triton.kernels.cache import keys_and_band
from varattn.backends.triton.kernels.forest import Sizes, link_of
from varattn.backends.triton.kernels.forward import (
    LOWEST,
    KeySource,
    QueryRows,
    add_keys,
    store_stats,
)
from varattn.backends.triton.kernels.memory import (
    Place,
    load_rows,
    operand,
    place_of_rows,
    stat_offset,
    store_rows,
    zero_rows,
)
from varattn.backends.triton.kernels.scores import INFINITY, LOG2_E, slopes_of
from varattn.backends.triton.kernels.sequence import Band, Slot, Span, keys_of_query

_SPLIT_UNIT = tl.constexpr(decoding.SPLIT_UNIT)
_MERGED_AT_ONCE = tl.constexpr(32)


class Splits(NamedTuple):
    """As in csrc/splits.h."""

    begin: Any
    end: Any
    size: Any
    number: Any


@triton.jit
def varattn_decode(
    q_rows: Rows,
    k_rows: Rows,
    v_rows: Rows,
    pack: Pack,
    scoring: Scoring,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    partials: Rows,
    cache: Cache,
    most_splits: tl.tensor,
    V: tl.constexpr,
) -> None:
    """One tile of a sequence's rows, under one key head, against some of its splits."""
    TILES: tl.constexpr = (V.group + V.block_m - 1) // V.block_m
    first_row, program = tl.program_id(0) % TILES * V.block_m, tl.program_id(0) // TILES
    kv_head, b, gap = program % V.kv_heads, program // V.kv_heads, tl.full((), 0, tl.int32)
    sizes = Sizes(sequences, queries, keys, left, right)
    q_slot, _own_keys, _own_band = link_of(pack, sizes, b, b, gap, V)
    k_slot, band = keys_and_band(pack, cache, sizes, b, b, gap, V)
    splits = _splits_of(band, most_splits)
    if (q_slot.size * V.group > TILES * V.block_m) | (tl.program_id(1) >= splits.number):
        return

    row, zeros = first_row + tl.arange(0, V.block_m), tl.full((V.block_m,), 0, tl.int32)
    live = row < q_slot.used * V.group
    place = place_of_rows(q_slot.start, first_row, kv_head, V)
    token, head = place.token + place.token_step, place.head + place.head_step
    q = operand(q_rows, place, live, V.qk)
    rows = QueryRows(token, head, token - q_slot.start, slopes_of(scoring, b, head, live, V))
    source = KeySource(b, k_slot.start, kv_head, keys, gap)
    _first_begin, inner_end = keys_of_query(band, gap)
    inner_begin, _last_end = keys_of_query(band, band.queries - 1)
    first = _first_partial(k_slot, b, keys, cache, most_splits, TILES * V.block_m, V)

    for split in tl.range(tl.program_id(1), splits.number, tl.num_programs(1)):
        begin = splits.begin + split * splits.size
        end = begin + tl.minimum(splits.size, splits.end - begin)
        span = Span(begin, end, inner_begin, inner_end)
        out = zero_rows(tl.constexpr(V.block_m), V.vo)
        row_max = tl.full((V.block_m,), LOWEST, tl.float32)
        row_sum = tl.full((V.block_m,), 0.0, tl.float32)
        out, row_max, row_sum = add_keys(
            out, row_max, row_sum, q, rows, k_rows, v_rows, cache, source, band, span, scoring, V
        )
        own = Place(first + split * q_slot.used * V.group, kv_head, row, zeros)
        store_rows(partials, own, live, live, out, 1.0, V.vo)
        maxima = _maxima(partials, own, V.vo)
        tl.store(maxima, row_max, mask=live)
        tl.store(maxima + 1, row_sum, mask=live)


@triton.jit
def varattn_merge(
    q_rows: Rows,
    k_rows: Rows,
    v_rows: Rows,
    pack: Pack,
    scoring: Scoring,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    out_rows: Rows,
    lse: tl.tensor,
    stats: tl.tensor,
    partials: Rows,
    cache: Cache,
    most_splits: tl.tensor,
    V: tl.constexpr,
) -> None:
    """The results of one head in one sequence, a row at a time."""
    MOST_ROWS: tl.constexpr = (V.group + V.block_m - 1) // V.block_m * V.block_m
    kv_head, b = tl.program_id(0) % V.kv_heads, tl.program_id(0) // V.kv_heads
    sizes, gap = Sizes(sequences, queries, keys, left, right), tl.full((), 0, tl.int32)
    q_slot, _own_keys, _own_band = link_of(pack, sizes, b, b, gap, V)
    k_slot, band = keys_and_band(pack, cache, sizes, b, b, gap, V)
    if q_slot.size * V.group > MOST_ROWS:
        return

    splits, to_log2 = _splits_of(band, most_splits), scoring.scale * LOG2_E
    first = _first_partial(k_slot, b, keys, cache, most_splits, MOST_ROWS, V)
    head, zero = kv_head * V.group + tl.program_id(1), tl.full((1,), 0, tl.int32)
    nth, zeros = tl.arange(0, _MERGED_AT_ONCE), tl.full((_MERGED_AT_ONCE,), 0, tl.int32)
    sink = tl.full((1,), -INFINITY, tl.float32)
    if scoring.sinks is not None:
        sink = tl.load(scoring.sinks + head + zero)
    for query in tl.range(q_slot.size):
        row, live, rows = query * V.group + tl.program_id(1), query < q_slot.used, band.queries
        row_max = tl.maximum(sink, LOWEST)
        row_sum, out = tl.exp2((sink - row_max) * to_log2), zero_rows(1, V.vo)
        for split in tl.range(0, tl.where(live, splits.number, 0), _MERGED_AT_ONCE):
            wanted = split + nth < splits.number
            some = Place(first + row, kv_head, (split + nth) * rows * V.group, zeros)
            maxima = tl.load(_maxima(partials, some, V.vo), mask=wanted, other=LOWEST)
            sums = tl.load(_maxima(partials, some, V.vo) + 1, mask=wanted, other=0.0)
            outs = load_rows(partials, some, wanted, V.vo)
            new_max = tl.maximum(row_max, tl.max(maxima, 0))
            rescale = tl.exp2((row_max - new_max) * to_log2)
            weights = tl.exp2((maxima - new_max) * to_log2)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(sums * weights, 0)
            merged = ()  # type: tuple[tl.tensor, ...]
            for i in tl.static_range(len(outs)):
                added = tl.sum(outs[i] * weights[:, None], 0)
                merged += (out[i] * rescale[:, None] + added[None, :],)
            out = merged

        token, empty, owned = q_slot.start + query, (row_sum == 0) | ~live, zero == 0
        place = Place(token, head, zero, zero)
        store_rows(out_rows, place, owned, ~empty, out, (1.0 / row_sum)[:, None], V.vo)
        store_stats(
            lse + head.to(tl.int64) * queries + token + zero,
            stats + stat_offset(q_slot.start, kv_head, queries, V),
            row + zero, owned, empty, row_max, row_sum, scoring, queries, V,
        )  # fmt: skip


@triton.jit
def _splits_of(band: Band, allowed: tl.tensor) -> Splits:
    most = tl.maximum(allowed // tl.maximum(band.queries, 1), 1)
    begin, _first_end = keys_of_query(band, tl.full((), 0, tl.int32))
    _last_begin, end = keys_of_query(band, band.queries - 1)
    units = tl.where(band.queries > 0, tl.cdiv(tl.maximum(end - begin, 0), _SPLIT_UNIT), 0)
    each = tl.maximum(tl.cdiv(units, most), 1)
    return Splits(begin, end, each * _SPLIT_UNIT, tl.cdiv(units, each))


@triton.jit
def _first_partial(
    k_slot: Slot,
    b: tl.tensor,
    keys: tl.tensor,
    cache: Cache,
    most_splits: tl.tensor,
    MOST_ROWS: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """Sequence b's first row of the workspace. Each split's rows follow the last one's.

    From b to b + 1 it rises by at least what b needs, so shapes alone size the workspace.
    """
    if not V.cached:
        first = (k_slot.start // _SPLIT_UNIT + b.to(tl.int64)) * MOST_ROWS
    else:
        QUERIES: tl.constexpr = MOST_ROWS // V.group
        each = tl.minimum(QUERIES * tl.cdiv(keys, _SPLIT_UNIT), tl.maximum(most_splits, QUERIES))
        first = b.to(tl.int64) * V.group * each
    return first


@triton.jit
def _maxima(partials: Rows, place: Place, COLUMNS: tl.constexpr) -> tl.tensor:
    """Points at each row's maximum. Its sum comes next."""
    row = place.token + place.token_step
    offset = row * partials.token_stride + place.head.to(tl.int64) * partials.head_stride
    return partials.data + offset + COLUMNS.size
