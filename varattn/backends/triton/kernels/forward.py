"""The forward kernel: one program walks the keys for one tile of rows."""

import triton
import triton.language as tl

from varattn.backends.triton.kernels.arguments import Pack, Rows, Scoring
from varattn.backends.triton.kernels.forest import Sizes, link_of, next_ancestor, path_of
from varattn.backends.triton.kernels.memory import (
    load_rows,
    log_sums,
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
    find_tile,
    first_row_of,
    key_span,
    mask_of_keys,
    position_of,
)

_LOWEST = tl.constexpr(-3.0e38)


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
    V: tl.constexpr,
) -> None:
    kv_head, b, nth = find_tile(pack.cu_q, sequences, queries, V.group, V.block_m, V)
    sizes, gap = Sizes(sequences, queries, keys, left, right), tl.full((), 0, tl.int32)
    q_slot, _own_keys, _own_band = link_of(pack, sizes, b, b, gap, V)
    first_row = first_row_of(q_slot, nth, V)
    if first_row < 0:
        return

    row = first_row + tl.arange(0, V.block_m)
    live = row < q_slot.used * V.group
    place = place_of_rows(q_slot.start, first_row, kv_head, V)
    token, head = place.token + place.token_step, place.head + place.head_step
    query = token - q_slot.start
    q = load_rows(q_rows, place, live, V.qk)
    slope = slopes_of(scoring, b, head, live, V)
    to_log2 = scoring.scale * LOG2_E

    # A sink is the softmax's first term. A finite maximum keeps -inf minus it from being NaN.
    row_max = tl.full((V.block_m,), _LOWEST, tl.float32)
    row_sum = tl.full((V.block_m,), 0.0, tl.float32)
    out = zero_rows(tl.constexpr(V.block_m), V.vo)
    if scoring.sinks is not None:
        sink = tl.load(scoring.sinks + head)
        row_max = tl.maximum(row_max, sink)
        row_sum = tl.exp2((sink - row_max) * to_log2)

    links = path_of(pack, sizes, b, V)[0] if V.forest else 1
    ancestor = b
    for _link in tl.range(links):
        _own_queries, k_slot, band = link_of(pack, sizes, ancestor, b, gap, V)
        span = key_span(band, first_row, V)
        # One loop for inner and edge tiles alike, so a short sequence fills the load pipeline once.
        for first_key in tl.range(span.begin, span.end, V.block_n):
            mask = mask_of_keys(band, query, first_key, span, V)
            key = first_key + tl.arange(0, V.block_n)
            key_place = place_of_keys(k_slot.start + first_key, kv_head, V)
            wanted = key_place.token_step < span.end - first_key
            k = load_rows(k_rows, key_place, wanted, V.qk)
            distance = position_of(band, query)[:, None] - key[None, :]
            x, _ = logits(scoring, mask, q, k, slope[:, None], distance, V)

            new_max = tl.maximum(row_max, tl.max(x, 1))
            rescale = tl.exp2((row_max - new_max) * to_log2)
            p = tl.exp2((x - new_max[:, None]) * to_log2)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(p, 1)
            if scoring.seed is not None:
                p = tl.where(
                    kept(scoring, token[:, None], head[:, None], key[None, :] - gap), p, 0.0
                )
            v = load_rows(v_rows, key_place, wanted, V.vo)
            out = add_weighted(scaled(out, rescale[:, None]), p, v, V)
        if V.forest:
            ancestor, gap = next_ancestor(pack, sizes, ancestor, gap)

    empty = (row_sum == 0) | ~live
    factor = (1.0 if scoring.seed is None else scoring.kept_scale) / row_sum
    log_sum = tl.log2(row_sum)
    owned = row < q_slot.size * V.group
    store_rows(out_rows, place, owned, ~empty, out, factor[:, None], V.vo)
    row_lse = tl.where(empty, -INFINITY, row_max * scoring.scale + log_sum * LN_2)
    tl.store(lse + head.to(tl.int64) * queries + token, row_lse, mask=owned)
    stats += stat_offset(q_slot.start, kv_head, queries, V)
    tl.store(stats + row, tl.where(empty, 0.0, row_max), mask=owned)
    tl.store(log_sums(stats, queries, V) + row, tl.where(empty, INFINITY, log_sum), mask=owned)
