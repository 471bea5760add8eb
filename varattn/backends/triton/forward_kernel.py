"""The forward kernel: one program walks the keys for one tile of rows."""

import triton
import triton.language as tl

from varattn.backends.triton.arguments import LENGTHS, Pack, Rows, Scoring
from varattn.backends.triton.memory import (
    load_rows,
    log_sums,
    stat_offset,
    store_rows,
    token_and_head,
)
from varattn.backends.triton.scores import (
    INFINITY,
    LN_2,
    LOG2_E,
    dot,
    kept,
    logits,
    mask_keys,
    slopes_of,
)
from varattn.backends.triton.sequence import Band, find_tile, key_span, position_of, slot_of

_LOWEST = tl.constexpr(-3.0e38)


@triton.jit(do_not_specialize=LENGTHS)
def attend(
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
    kv_head, b, place = find_tile(pack.cu_q, sequences, queries, V.group, V.block_m)
    q_slot = slot_of(pack.cu_q, pack.used_q, b, sequences, queries)
    k_slot = slot_of(pack.cu_k, pack.used_k, b, sequences, keys)
    band = Band(q_slot.used, k_slot.used, left, right)
    # Last rows first: under a causal mask they have the most keys.
    first_row = (tl.cdiv(q_slot.size * V.group, V.block_m) - 1 - place) * V.block_m
    if first_row < 0:
        return

    row = first_row + tl.arange(0, V.block_m)
    live = row < q_slot.used * V.group
    token, head = token_and_head(q_slot.start, row, kv_head, V)
    query = token - q_slot.start
    q = load_rows(q_rows, token, head, live, V.head_size, V.head_block)
    slope = slopes_of(scoring, b, head, live, V)
    to_log2 = scoring.scale * LOG2_E

    # A sink is the softmax's first term. A finite maximum keeps -inf minus it from being NaN.
    top = tl.full((V.block_m,), _LOWEST, tl.float32)
    total = tl.full((V.block_m,), 0.0, tl.float32)
    out = tl.full((V.block_m, V.value_block), 0.0, tl.float32)
    if scoring.sinks is not None:
        sink = tl.load(scoring.sinks + head)
        top = tl.maximum(top, sink)
        total = tl.exp2((sink - top) * to_log2)

    # One loop for inner and edge tiles alike, so a short sequence fills the load pipeline once.
    begin, end, inner_begin, inner_end = key_span(band, first_row, V)
    for first_key in tl.range(begin, end, V.block_n):
        key = first_key + tl.arange(0, V.block_n)
        k = load_rows(k_rows, k_slot.start + key, kv_head, key < end, V.head_size, V.head_block)
        x = dot(q, k.T, None, V)
        x, _ = logits(scoring, x, slope[:, None], position_of(band, query)[:, None], key[None, :])
        x = mask_keys(x, band, query, first_key, inner_begin, inner_end, V)

        new_top = tl.maximum(top, tl.max(x, 1))
        shrink = tl.exp2((top - new_top) * to_log2)
        p = tl.exp2((x - new_top[:, None]) * to_log2)
        top, total = new_top, total * shrink + tl.sum(p, 1)
        if scoring.seed is not None:
            p = tl.where(kept(scoring, token[:, None], head[:, None], key[None, :]), p, 0.0)
        v = load_rows(v_rows, k_slot.start + key, kv_head, key < end, V.value_size, V.value_block)
        out = dot(p, v, out * shrink[:, None], V)

    empty = (total == 0) | ~live
    factor = (1.0 if scoring.seed is None else scoring.kept_scale) / total
    out = tl.where(empty[:, None], 0.0, out * factor[:, None])
    log_sum = tl.log2(total)
    owned = row < q_slot.size * V.group
    store_rows(out_rows, token, head, owned, out, V.value_size)
    row_lse = tl.where(empty, -INFINITY, top * scoring.scale + log_sum * LN_2)
    tl.store(lse + head.to(tl.int64) * queries + token, row_lse, mask=owned)
    stats += stat_offset(q_slot.start, kv_head, queries, V)
    tl.store(stats + row, tl.where(empty, 0.0, top), mask=owned)
    tl.store(log_sums(stats, queries, V) + row, tl.where(empty, INFINITY, log_sum), mask=owned)
