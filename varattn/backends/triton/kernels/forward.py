"""The forward kernel: one program walks the keys for one tile of rows."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from varattn.backends.triton.kernels.arguments import Cache, Chunks, Pack, Rows, Scoring
from varattn.backends.triton.kernels.bad_indices import MOST_CHECKERS, check_indices
from varattn.backends.triton.kernels.cache import cached_operand, find_in_cache, keys_and_band
from varattn.backends.triton.kernels.forest import Sizes, link_of, next_ancestor, path_of
from varattn.backends.triton.kernels.memory import (
    is_first_part,
    log_sums,
    operand,
    own_part,
    place_of_keys,
    place_of_rows,
    stat_offset,
    store_rows,
    zero_rows,
)
from varattn.backends.triton.kernels.scores import (
    INFINITY,
    LN_2,
    LOG2_E,
    add_weighted,
    kept,
    logits,
    scaled,
    slopes_of,
)
from varattn.backends.triton.kernels.sequence import (
    Band,
    Span,
    find_tile,
    first_row_of,
    key_span,
    mask_of_keys,
    position_of,
)

# A softmax's maximum starts here. Being finite keeps -inf minus it from being NaN.
LOWEST = tl.constexpr(-3.0e38)


class QueryRows(NamedTuple):
    """What is known of each row of a tile."""

    token: Any  # in the pack
    head: Any
    query: Any  # in its sequence
    slope: Any


class KeySource(NamedTuple):
    """Where a tile's keys are: from token `start` of a pack on, or in sequence b's pages."""

    b: Any
    start: Any
    kv_head: Any
    keys: Any  # the kernels' argument of that name
    gap: Any  # see forest.py


@triton.jit
def varattn_fwd(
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
    cache: Cache,
    decode_rows: tl.tensor,
    late_error: tl.tensor,
    V: tl.constexpr,
) -> None:
    """It leaves the sequences of at most `decode_rows` rows to decode.py."""
    sizes, gap = Sizes(sequences, queries, keys, left, right), tl.full((), 0, tl.int32)
    # The last programs only check. Beside the loop, that code would make it spill registers.
    from_the_end = tl.num_programs(0) - 1 - tl.program_id(0)
    if from_the_end < tl.minimum(sequences + 1, MOST_CHECKERS):
        checked = tl.where(is_first_part(V), from_the_end, sequences + 1)
        while checked <= sequences:
            check_indices(late_error, pack, cache, sizes, checked, V)
            checked += MOST_CHECKERS
        return

    kv_head, b, nth = find_tile(pack.cu_q, sequences, queries, V.group, V.block_m, V)
    q_slot, _own_keys, _own_band = link_of(pack, sizes, b, b, gap, V)
    first_row = first_row_of(q_slot, nth, V)
    if (first_row < 0) | ((b >= 0) & (b < sequences) & (q_slot.size * V.group <= decode_rows)):
        return

    row = first_row + tl.arange(0, V.block_m)
    live = row < q_slot.used * V.group
    place = place_of_rows(q_slot.start, first_row, kv_head, V)
    token, head = place.token + place.token_step, place.head + place.head_step
    q = operand(q_rows, place, live, V.qk)
    rows = QueryRows(token, head, token - q_slot.start, slopes_of(scoring, b, head, live, V))

    # A sink is the softmax's first term.
    row_max = tl.full((V.block_m,), LOWEST, tl.float32)
    row_sum = tl.full((V.block_m,), 0.0, tl.float32)
    out = zero_rows(tl.constexpr(V.block_m), V.vo)
    if scoring.sinks is not None:
        sink = tl.load(scoring.sinks + head)
        row_max = tl.maximum(row_max, sink)
        row_sum = tl.exp2((sink - row_max) * (scoring.scale * LOG2_E))

    links = path_of(pack, sizes, b, V)[0] if V.forest else 1
    ancestor = b
    for _link in tl.range(links):
        k_slot, band = keys_and_band(pack, cache, sizes, ancestor, b, gap, V)
        span, source = key_span(band, first_row, V), KeySource(b, k_slot.start, kv_head, keys, gap)
        out, row_max, row_sum = add_keys(
            out, row_max, row_sum, q, rows, k_rows, v_rows, cache, source, band, span, scoring, V
        )
        if V.forest:
            ancestor, gap = next_ancestor(pack, sizes, ancestor, gap)

    empty = (row_sum == 0) | ~live
    factor = (1.0 if scoring.seed is None else scoring.kept_scale) / row_sum
    owned = row < q_slot.size * V.group
    store_rows(out_rows, place, owned, ~empty, out, factor[:, None], V.vo)
    stats += stat_offset(q_slot.start, kv_head, queries, V)
    lse += head.to(tl.int64) * queries + token
    owned &= is_first_part(V)
    store_stats(lse, stats, row, owned, empty, row_max, row_sum, scoring, queries, V)


@triton.jit
def add_keys(
    out: "Chunks",
    row_max: tl.tensor,
    row_sum: tl.tensor,
    q: "Chunks",
    rows: QueryRows,
    k_rows: Rows,
    v_rows: Rows,
    cache: Cache,
    source: KeySource,
    band: Band,
    span: Span,
    scoring: Scoring,
    V: tl.constexpr,
) -> "tuple[Chunks, tl.tensor, tl.tensor]":
    """Carries an online softmax, the first three arguments, over a span of keys."""
    to_log2, kv_head = scoring.scale * LOG2_E, source.kv_head
    # One loop for inner and edge tiles alike, so a short sequence fills the load pipeline once.
    for first_key in tl.range(span.begin, span.end, V.block_n):
        mask = mask_of_keys(band, rows.query, first_key, span, V)
        key = first_key + tl.arange(0, V.block_n)
        place = place_of_keys(source.start + first_key, kv_head, V)
        wanted = place.token_step < span.end - first_key
        if not V.cached:
            k = operand(k_rows, place, wanted, V.qk)
        else:
            page, slot = find_in_cache(cache, source.b, key, wanted, source.keys, V)
            k = cached_operand(k_rows, cache.k_page_stride, page, slot, kv_head, wanted, V.qk)
        distance = position_of(band, rows.query)[:, None] - key[None, :]
        x, _ = logits(scoring, mask, q, k, rows.slope[:, None], distance, V)

        new_max = tl.maximum(row_max, tl.max(x, 1))
        rescale = tl.exp2((row_max - new_max) * to_log2)
        p = tl.exp2((x - new_max[:, None]) * to_log2)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(p, 1)
        if scoring.seed is not None:
            own_key = key[None, :] - source.gap
            p = tl.where(kept(scoring, rows.token[:, None], rows.head[:, None], own_key), p, 0.0)
        if not V.cached:
            v = operand(v_rows, place, wanted, V.vo)
        else:
            v = cached_operand(v_rows, cache.v_page_stride, page, slot, kv_head, wanted, V.vo)
        out = add_weighted(scaled(out, rescale[:, None]), p, own_part(v, V.vo), V)
    return out, row_max, row_sum


@triton.jit
def store_stats(
    lse: tl.tensor,
    stats: tl.tensor,
    row: tl.tensor,
    owned: tl.tensor,
    empty: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    scoring: Scoring,
    queries: tl.tensor,
    V: tl.constexpr,
) -> None:
    """`lse` points at each row's element, and `stats` at that of the sequence's row 0."""
    log_sum = tl.log2(row_sum)
    tl.store(lse, tl.where(empty, -INFINITY, row_max * scoring.scale + log_sum * LN_2), mask=owned)
    tl.store(stats + row, tl.where(empty, 0.0, row_max), mask=owned)
    tl.store(log_sums(stats, queries, V) + row, tl.where(empty, INFINITY, log_sum), mask=owned)
