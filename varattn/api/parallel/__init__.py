"""`context_parallel_attention`: one pack, cut across the ranks of a group.

The ranks exchange tokens for heads, so each attends over the whole pack with some of the heads,
and the work is even whatever the lengths. This is the method of DeepSpeed's Ulysses.

A key head goes to every rank that has one of its query heads. If the ranks do not divide the query
heads, some have one more, and the others wait. The exchanges do not overlap the computation.
"""

from typing import Any

import torch
from torch import Tensor

from varattn import backends, tracing
from varattn.api.parallel import exchange, heads, ranks
from varattn.backends.boundaries import checks_are_on, may_read, read_sequences
from varattn.backends.call import Call
from varattn.plan import BatchPlan
from varattn.plan.checks import NO_WINDOW
from varattn.plan.describe import describe_batch, describe_call, draw_seed


def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor | None = None,
    *,
    group: Any,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softmax_scale: float | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    backend: str | None = None,
    parents: Tensor | None = None,
    bidirectional: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Any:
    """This rank's slice of `varlen_attention` over the whole pack. Every rank must call it.

    Rank r gives the r-th of equal, contiguous slices of q, k and v. Every other argument describes
    the whole pack and all its heads, and is the same on each rank. The gradient of `sinks` is this
    rank's part of a sum over the group.

    Args:
        group: A process group, or a one-dimensional `DeviceMesh`.
    """
    group = ranks.process_group(group)
    of_the_batch: dict[str, Any] = {
        "cu_seqlens": cu_seqlens,
        "cu_seqlens_k": cu_seqlens_k,
        "seqused_q": seqused_q,
        "seqused_k": seqused_k,
        "causal": causal,
        "window_size": window_size,
        "backend": backend,
        "parents": parents,
        "bidirectional": bidirectional,
        "block_table": block_table,
    }
    of_the_layer: dict[str, Any] = {
        "softmax_scale": softmax_scale,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "dropout_p": dropout_p,
        "return_lse": return_lse,
    }
    if tracing.values_are_known() and checks_are_on():
        ranks.require_agreement(group, {"q": q, "k": k, "v": v}, of_the_batch | of_the_layer)
    batch = describe_batch(max_seqlen=max_seqlen, max_seqlen_k=max_seqlen_k, **of_the_batch)
    return attend(BatchPlan(batch), group, q, k, v, **of_the_layer)


def attend(
    plan: BatchPlan,
    group: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    **numbers: Any,
) -> Any:
    """`plan(q, k, v, ...)`, where the plan is the whole pack's and q, k and v are slices."""
    size, rank = group.size(), group.rank()
    if size == 1:
        return plan(q, k, v, alibi_slopes=alibi_slopes, sinks=sinks, **numbers)
    # Bad input must raise before the first collective, and on ranks with no heads too.
    call = describe_call(plan.batch, q, k, v, alibi_slopes, sinks, **numbers)
    if tracing.values_are_known() and may_read(call.cu_q):
        read_sequences(call._replace(q=as_if_whole(call.q, size), k=as_if_whole(call.k, size)))
    shares = heads.shares(q.shape[1], k.shape[-2], size)
    query_spans, key_spans = [x.queries for x in shares], [x.keys for x in shares]
    q, k, v = exchange.to_heads(group, (query_spans, key_spans, key_spans), call.q, call.k, call.v)

    own = heads.calls(shares[rank], call.group)
    query_counts, key_counts = [len(x.queries) for x in own], [len(x.keys) for x in own]
    parts = zip(own, _split(q, query_counts), *(_split(x, key_counts) for x in (k, v)), strict=True)
    with_lse: dict[str, Any] = numbers | {"return_lse": True}
    # Ranks that were seeded alike would drop the same scores in different heads. So each draws the
    # seed of every rank's calls, and uses only its own.
    _skip_seeds(call, shares[:rank])
    results = [
        plan(own_q, own_k, own_v, **_for_heads(call, part.queries), **with_lse)
        for part, own_q, own_k, own_v in parts
    ]
    _skip_seeds(call, shares[rank + 1 :])

    outs, lses = zip(*results or [_with_no_heads(call, q, k, v)], strict=True)
    if not numbers.get("return_lse"):
        return exchange.to_tokens(group, [query_spans], _joined(outs, 1))[0]
    out, lse = exchange.to_tokens(
        group, [query_spans] * 2, _joined(outs, 1), _joined(lses, 0).T[..., None]
    )
    return out, lse[..., 0].T.contiguous()


def as_if_whole(x: Tensor, size: int, dim: int = 0) -> Tensor:
    """A tensor with the shape that the ranks' slices have together. It takes no memory."""
    return x.new_empty(()).expand(*x.shape[:dim], size * x.shape[dim], *x.shape[dim + 1 :])


def _split(x: Tensor, counts: list[int]) -> Any:
    """By heads. For one part, `split` would only add a copy to the backward."""
    return x.split(counts, -2) if len(counts) > 1 else [x] * len(counts)


def _joined(parts: Any, dim: int) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


def _for_heads(call: Call, span: range) -> dict[str, Any]:
    given = {"alibi_slopes": call.slopes, "sinks": call.sinks}
    return {name: x[..., span.start : span.stop] for name, x in given.items() if x is not None}


def _skip_seeds(call: Call, shares: list[heads.Heads]) -> None:
    for share in shares if call.dropout_p else ():
        for _ in heads.calls(share, call.group):
            draw_seed(call.q.device)


def _with_no_heads(call: Call, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Empty results that depend on the inputs, so that the backward joins the others' exchanges."""
    if tracing.values_are_known():
        backends.chosen_name(call)  # it raises where the other ranks' calls do
    zero = q.sum() + k.sum() + v.sum() + (0 if call.sinks is None else call.sinks[:0].sum())
    return zero.to(q.dtype).expand(len(q), 0, v.shape[-1]), zero.to(call.sum_dtype).expand(
        0, len(q)
    )
