"""The backward kernels. Each result has one writer, so there are no atomics.

P = exp2((x - max) c - log_sum)    dP = dO V'    dS = P (dP - delta)
dQ = dS K    dK = dS' Q    dV = P' dO
"""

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
from varattn.backends.triton.scores import INFINITY, LOG2_E, dot, kept, logits, mask_keys, slopes_of
from varattn.backends.triton.sequence import (
    Band,
    find_tile,
    key_span,
    position_of,
    rows_of_key,
    slot_of,
)


@triton.jit(do_not_specialize=LENGTHS)
def query_gradients(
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
    dout_rows: Rows,
    stats: tl.tensor,
    deltas: tl.tensor,
    out_rows: Rows,
    dlse: tl.tensor,
    dq_rows: Rows,
    V: tl.constexpr,
) -> None:
    """dQ and delta for one tile of rows."""
    kv_head, b, place = find_tile(pack.cu_q, sequences, queries, V.group, V.block_m)
    q_slot = slot_of(pack.cu_q, pack.used_q, b, sequences, queries)
    k_slot = slot_of(pack.cu_k, pack.used_k, b, sequences, keys)
    band = Band(q_slot.used, k_slot.used, left, right)
    first_row = (tl.cdiv(q_slot.size * V.group, V.block_m) - 1 - place) * V.block_m
    if first_row < 0:
        return

    row = first_row + tl.arange(0, V.block_m)
    live, owned = row < q_slot.used * V.group, row < q_slot.size * V.group
    token, head = token_and_head(q_slot.start, row, kv_head, V)
    query = token - q_slot.start
    q = load_rows(q_rows, token, head, live, V.head_size, V.head_block)
    dout = load_rows(dout_rows, token, head, live, V.value_size, V.value_block)
    out = load_rows(out_rows, token, head, live, V.value_size, V.value_block)
    stat = stat_offset(q_slot.start, kv_head, queries, V) + row
    top = tl.load(stats + stat, mask=live, other=0.0)
    log_sum = tl.load(log_sums(stats, queries, V) + stat, mask=live, other=INFINITY)
    delta = tl.sum(dout.to(tl.float32) * out.to(tl.float32), 1)
    if dlse is not None:
        delta -= tl.load(dlse + head.to(tl.int64) * queries + token, mask=live, other=0.0)
    delta = tl.where(log_sum == INFINITY, 0.0, delta)
    tl.store(deltas + stat, delta, mask=owned)
    slope = slopes_of(scoring, b, head, live, V)
    to_log2 = scoring.scale * LOG2_E

    dq = tl.full((V.block_m, V.head_block), 0.0, tl.float32)
    begin, end, inner_begin, inner_end = key_span(band, first_row, V)
    for first_key in tl.range(begin, end, V.block_n):
        key = first_key + tl.arange(0, V.block_n)
        k = load_rows(k_rows, k_slot.start + key, kv_head, key < end, V.head_size, V.head_block)
        v = load_rows(v_rows, k_slot.start + key, kv_head, key < end, V.value_size, V.value_block)
        x = dot(q, k.T, None, V)
        position = position_of(band, query)
        x, bend = logits(scoring, x, slope[:, None], position[:, None], key[None, :])
        x = mask_keys(x, band, query, first_key, inner_begin, inner_end, V)
        p = tl.exp2((x - top[:, None]) * to_log2 - log_sum[:, None])
        dp = dot(dout, v.T, None, V)
        if scoring.seed is not None:
            keep = kept(scoring, token[:, None], head[:, None], key[None, :])
            dp = tl.where(keep, dp * scoring.kept_scale, 0.0)
        dq = dot(p * (dp - delta[:, None]) * bend, k, dq, V)

    dq = tl.where(live[:, None], dq * scoring.scale, 0.0)
    store_rows(dq_rows, token, head, owned, dq, V.head_size)


@triton.jit(do_not_specialize=LENGTHS)
def key_gradients(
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
    dout_rows: Rows,
    stats: tl.tensor,
    deltas: tl.tensor,
    dk_rows: Rows,
    dv_rows: Rows,
    V: tl.constexpr,
) -> None:
    """dK and dV for one tile of keys, summed over the group. Its tiles are (keys, rows).

    The grid's second axis splits the rows into parts. Part i writes head i * Hkv + kv_head.
    """
    kv_head, b, place = find_tile(pack.cu_k, sequences, keys, 1, V.block_n)
    q_slot = slot_of(pack.cu_q, pack.used_q, b, sequences, queries)
    k_slot = slot_of(pack.cu_k, pack.used_k, b, sequences, keys)
    band = Band(q_slot.used, k_slot.used, left, right)
    if place >= tl.cdiv(k_slot.size, V.block_n):
        return

    first_key = place * V.block_n
    key = first_key + tl.arange(0, V.block_n)
    live = key < k_slot.used
    k = load_rows(k_rows, k_slot.start + key, kv_head, live, V.head_size, V.head_block)
    v = load_rows(v_rows, k_slot.start + key, kv_head, live, V.value_size, V.value_block)
    first_stat = stat_offset(q_slot.start, kv_head, queries, V)
    to_log2 = scoring.scale * LOG2_E

    last_key = tl.minimum(first_key + V.block_n, k_slot.used) - 1
    begin, inner_end = rows_of_key(band, tl.minimum(first_key, last_key), V.group)
    inner_begin, end = rows_of_key(band, last_key, V.group)
    end = tl.where(last_key < first_key, begin, end)
    tiles = tl.cdiv(end - begin, V.block_m)
    share = tl.cdiv(tiles, tl.num_programs(1))
    first_tile = tl.program_id(1) * share

    dk = tl.full((V.block_n, V.head_block), 0.0, tl.float32)
    dv = tl.full((V.block_n, V.value_block), 0.0, tl.float32)
    for tile in tl.range(first_tile, tl.minimum(first_tile + share, tiles)):
        # A row past the end loads as zeros, so it adds nothing and needs no mask.
        first_row = begin + tile * V.block_m
        row = first_row + tl.arange(0, V.block_m)
        wanted = row < end
        token, head = token_and_head(q_slot.start, row, kv_head, V)
        q = load_rows(q_rows, token, head, wanted, V.head_size, V.head_block)
        dout = load_rows(dout_rows, token, head, wanted, V.value_size, V.value_block)
        top = tl.load(stats + first_stat + row, mask=wanted, other=0.0)
        log_sum = tl.load(log_sums(stats, queries, V) + first_stat + row, mask=wanted, other=0.0)
        delta = tl.load(deltas + first_stat + row, mask=wanted, other=0.0)

        x = dot(k, q.T, None, V)
        slope = slopes_of(scoring, b, head, wanted, V)
        position = position_of(band, token - q_slot.start)
        x, bend = logits(scoring, x, slope[None, :], position[None, :], key[:, None])
        x = _mask_rows(x, band, key, first_row, inner_begin, inner_end, V)
        p = tl.exp2((x - top[None, :]) * to_log2 - log_sum[None, :])
        dp = dot(v, dout.T, None, V)
        kept_p = p
        if scoring.seed is not None:
            keep = kept(scoring, token[None, :], head[None, :], key[:, None])
            kept_p = tl.where(keep, p, 0.0)
            dp = tl.where(keep, dp * scoring.kept_scale, 0.0)
        dv = dot(kept_p, dout, dv, V)
        dk = dot(p * (dp - delta[None, :]) * bend, q, dk, V)

    if scoring.seed is not None:
        dv *= scoring.kept_scale
    owned = key < k_slot.size
    part_head = tl.program_id(1) * V.kv_heads + kv_head
    dk = tl.where(live[:, None], dk * scoring.scale, 0.0)
    store_rows(dk_rows, k_slot.start + key, part_head, owned, dk, V.head_size)
    dv = tl.where(live[:, None], dv, 0.0)
    store_rows(dv_rows, k_slot.start + key, part_head, owned, dv, V.value_size)


@triton.jit
def _mask_rows(
    x: tl.tensor,
    band: Band,
    key: tl.tensor,
    first_row: tl.tensor,
    inner_begin: tl.tensor,
    inner_end: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """`mask_keys` for a (keys, rows) tile."""
    on_edge = first_row < inner_begin
    if V.windowed:
        on_edge |= first_row + V.block_m > inner_end
    if on_edge:
        begin, end = rows_of_key(band, key, V.group)
        column = tl.arange(0, V.block_m)[None, :]
        seen = column >= (begin - first_row)[:, None]
        if V.windowed:
            seen &= column < (end - first_row)[:, None]
        x = tl.where(seen, x, -INFINITY)
    return x


@triton.jit(do_not_specialize=["count"])
def add_parts(
    parts: tl.tensor, total: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """total[token, :] = the sum of parts[token, i, :], in the order of i."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    running = tl.full((BLOCK,), 0.0, tl.float32)
    for part in tl.range(count):
        running += tl.load(parts + (token * count + part) * WIDTH + column, column < WIDTH, 0.0)
    tl.store(total + token * WIDTH + column, running.to(total.dtype.element_ty), column < WIDTH)
