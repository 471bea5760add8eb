"""The backward kernels. Each result has one writer, so there are no atomics.

P = exp2((x - max) c - log_sum)    dP = dO V'    dS = P (dP - delta)
dQ = dS K    dK = dS' Q    dV = P' dO
"""

import triton
import triton.language as tl

from varattn.backends.triton.kernels.arguments import Pack, Rows, Scoring
from varattn.backends.triton.kernels.forest import (
    Sizes,
    link_of,
    next_ancestor,
    next_descendant,
    path_of,
    subtree_end,
)
from varattn.backends.triton.kernels.memory import (
    is_first_part,
    load_stat,
    load_stats,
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
    add_weighted,
    kept,
    logits,
    probabilities,
    row_dots,
    row_products,
    slopes_of,
)
from varattn.backends.triton.kernels.sequence import (
    find_tile,
    first_row_of,
    key_span,
    keys_of_query,
    mask_of_keys,
    mask_of_rows,
    position_of,
    row_span,
)


@triton.jit
def varattn_bwd_dq(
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
    kv_head, b, nth = find_tile(pack.cu_q, sequences, queries, V.group, V.block_m, V)
    sizes, gap = Sizes(sequences, queries, keys, left, right), tl.full((), 0, tl.int32)
    q_slot, _own_keys, own_band = link_of(pack, sizes, b, b, gap, V)
    first_row = first_row_of(q_slot, nth, V)
    if first_row < 0:
        return

    row = first_row + tl.arange(0, V.block_m)
    live, owned = row < q_slot.used * V.group, row < q_slot.size * V.group
    place = place_of_rows(q_slot.start, first_row, kv_head, V)
    token, head = place.token + place.token_step, place.head + place.head_step
    query = token - q_slot.start
    # A row that sees no key gets no gradient, whatever it holds.
    if V.forest:
        links, seeing_begin, seeing_end = path_of(pack, sizes, b, V)
        seeing = (seeing_begin <= row) & (row < seeing_end)
    else:
        links, seeing = 1, live & (keys_of_query(own_band, query)[1] > 0)
    q = operand(q_rows, place, seeing, V.qk)
    dout = operand(dout_rows, place, seeing, V.vo)
    out = operand(out_rows, place, seeing, V.vo)
    stat = stat_offset(q_slot.start, kv_head, queries, V) + row
    row_max = tl.load(stats + stat, mask=live, other=0.0)
    log_sum = tl.load(log_sums(stats, queries, V) + stat, mask=live, other=INFINITY)
    delta = row_dots(dout, out, tl.constexpr(V.block_m), V.vo)
    if dlse is not None:
        delta -= tl.load(dlse + head.to(tl.int64) * queries + token, mask=live, other=0.0)
    delta = tl.where(log_sum == INFINITY, 0.0, delta)
    tl.store(deltas + stat, delta, mask=owned & is_first_part(V))
    slope = slopes_of(scoring, b, head, live, V)

    dq = zero_rows(tl.constexpr(V.block_m), V.qk)
    ancestor = b
    for _link in tl.range(links):
        _own_queries, k_slot, band = link_of(pack, sizes, ancestor, b, gap, V)
        span = key_span(band, first_row, V)
        for first_key in tl.range(span.begin, span.end, V.block_n):
            mask = mask_of_keys(band, query, first_key, span, V)
            key = first_key + tl.arange(0, V.block_n)
            key_place = place_of_keys(k_slot.start + first_key, kv_head, V)
            wanted = key_place.token_step < span.end - first_key
            k = operand(k_rows, key_place, wanted, V.qk)
            distance = position_of(band, query)[:, None] - key[None, :]
            x, softcap_derivative = logits(scoring, mask, q, k, slope[:, None], distance, V)
            p = probabilities(scoring, x, row_max[:, None], log_sum[:, None])
            dp = row_products(None, dout, operand(v_rows, key_place, wanted, V.vo), V.vo, V)
            if scoring.seed is not None:
                keep = kept(scoring, token[:, None], head[:, None], key[None, :] - gap)
                dp = tl.where(keep, dp * scoring.kept_scale, 0.0)
            ds = p * (dp - delta[:, None]) * softcap_derivative
            dq = add_weighted(dq, ds, own_part(k, V.qk), V)
        if V.forest:
            ancestor, gap = next_ancestor(pack, sizes, ancestor, gap)

    store_rows(dq_rows, place, owned, seeing, dq, scoring.scale, V.qk)


@triton.jit
def varattn_bwd_dkv(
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
    dk_workspace: Rows,
    dv_workspace: Rows,
    heavy_rows: tl.tensor,
    V: tl.constexpr,
) -> None:
    """dK and dV for one tile of keys, summed over the group. Its tiles are (keys, rows).

    The grid's second axis splits the loop over the rows, for each part. Of several splits, split i
    writes its float32 sums to head i * Hkv + kv_head of the workspaces.
    A third axis of 2 makes two rounds: first the tiles that see over `heavy_rows` rows, so that
    they do not start late, and then the rest.
    If `dk_rows` or `dv_rows` has no data, the compiler drops the work that only it needed.
    """
    kv_head, b, nth = find_tile(pack.cu_k, sequences, keys, 1, V.block_n, V)
    sizes, gap = Sizes(sequences, queries, keys, left, right), tl.full((), 0, tl.int32)
    own_queries, k_slot, own_band = link_of(pack, sizes, b, b, gap, V)
    if nth >= tl.cdiv(k_slot.size, V.block_n):
        return

    first_key = nth * V.block_n
    split, splits = tl.program_id(1) // V.parts, tl.num_programs(1) // V.parts
    own_span = row_span(own_band, first_key, V)
    links, rows = 1, own_span.end - own_span.begin
    if V.forest:
        links = subtree_end(pack, sizes, b) - b
        last = link_of(pack, sizes, b, b + links - 1, gap, V)[0]
        rows += (last.start + last.size - own_queries.start - own_queries.size) * V.group
    if tl.program_id(2) != tl.where(rows > heavy_rows, 0, tl.num_programs(2) - 1):
        return

    key = first_key + tl.arange(0, V.block_n)
    live = key < k_slot.used
    key_place = place_of_keys(k_slot.start + first_key, kv_head, V)
    k = operand(k_rows, key_place, live, V.qk)
    v = operand(v_rows, key_place, live, V.vo)

    dk = zero_rows(tl.constexpr(V.block_n), V.qk)
    dv = zero_rows(tl.constexpr(V.block_n), V.vo)
    descendant = b
    for _link in tl.range(links):
        q_slot, _own_keys, band = link_of(pack, sizes, b, descendant, gap, V)
        span = row_span(band, first_key, V)
        first_stat = stat_offset(q_slot.start, kv_head, queries, V)
        maxima_at, deltas_at = stats + first_stat, deltas + first_stat
        log_sums_at = log_sums(maxima_at, queries, V)

        tiles = tl.cdiv(span.end - span.begin, V.block_m)
        share = tl.cdiv(tiles, splits)
        first_tile = split * share

        for tile in tl.range(first_tile, tl.minimum(first_tile + share, tiles)):
            first_row = span.begin + tile * V.block_m
            mask = mask_of_rows(band, key, first_row, span, V)
            row = first_row + tl.arange(0, V.block_m)
            wanted = tl.arange(0, V.block_m) < span.end - first_row
            place = place_of_rows(q_slot.start, first_row, kv_head, V)
            token, head = place.token + place.token_step, place.head + place.head_step
            q = operand(q_rows, place, wanted, V.qk)
            slope = slopes_of(scoring, descendant, head, wanted, V)
            distance = position_of(band, token - q_slot.start)[None, :] - key[:, None]
            x, softcap_derivative = logits(scoring, mask, k, q, slope[None, :], distance, V)
            if V.stats_together:
                row_max, log_sum, delta = load_stats(maxima_at, log_sums_at, deltas_at, row, wanted)
            else:
                row_max = load_stat(maxima_at, row, wanted, span.end, V)
                log_sum = load_stat(log_sums_at, row, wanted, span.end, V)
            p = probabilities(scoring, x, row_max[None, :], log_sum[None, :])

            dout = operand(dout_rows, place, wanted, V.vo)
            dp = row_products(None, v, dout, V.vo, V)
            kept_p = p
            if scoring.seed is not None:
                keep = kept(scoring, token[None, :], head[None, :], key[:, None] - gap)
                kept_p = tl.where(keep, p, 0.0)
                dp = tl.where(keep, dp * scoring.kept_scale, 0.0)
            dv = add_weighted(dv, kept_p, own_part(dout, V.vo), V)
            if not V.stats_together:  # late, to spare registers
                delta = load_stat(deltas_at, row, wanted, span.end, V)
            ds = p * (dp - delta[None, :]) * softcap_derivative
            dk = add_weighted(dk, ds, own_part(q, V.qk), V)
        if V.forest:
            descendant, gap = next_descendant(pack, sizes, descendant, gap)

    owned = key < k_slot.size
    kept_scale = 1.0 if scoring.seed is None else scoring.kept_scale
    # One kernel serves both cases, so that a pack with few keys compiles nothing new.
    if splits == 1:
        if dk_rows.data is not None:
            store_rows(dk_rows, key_place, owned, live, dk, scoring.scale, V.qk)
        if dv_rows.data is not None:
            store_rows(dv_rows, key_place, owned, live, dv, kept_scale, V.vo)
    else:
        own = place_of_keys(key_place.token, split * V.kv_heads + kv_head, V)
        if dk_rows.data is not None:
            store_rows(dk_workspace, own, owned, live, dk, scoring.scale, V.qk)
        if dv_rows.data is not None:
            store_rows(dv_workspace, own, owned, live, dv, kept_scale, V.vo)


@triton.jit
def varattn_reduce_splits(
    dk_workspace: tl.tensor,
    dv_workspace: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    splits: tl.tensor,
    DK_WIDTH: tl.constexpr,
    DV_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One token's dK and dV, BLOCK columns at a time. A width covers all of the token's heads."""
    _sum_splits(dk_workspace, dk, splits, DK_WIDTH, BLOCK)
    _sum_splits(dv_workspace, dv, splits, DV_WIDTH, BLOCK)


@triton.jit
def _sum_splits(
    workspace: tl.tensor,
    grad: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """grad[token, :] = the sum of workspace[token, i, :], in the order of i."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.full((BLOCK,), 0.0, tl.float32)
    for split in tl.range(splits):
        acc += tl.load(workspace + (token * splits + split) * WIDTH + column, column < WIDTH, 0.0)
    tl.store(grad + token * WIDTH + column, acc.to(grad.dtype.element_ty), column < WIDTH)
