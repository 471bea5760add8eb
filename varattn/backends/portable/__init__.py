"""The "torch" backend: tiled PyTorch operations in linear memory, for any device and dtype.

Sequences of about one length are padded into a bucket, so a pack of many short ones costs a few
batched matmuls. A long one is walked tile by tile with an online softmax.
"""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from varattn.backends.boundaries import read_sequences
from varattn.backends.call import (
    LOG2_E,
    BackwardPass,
    Call,
    ForwardPass,
    Gradients,
    Outputs,
    Upstream,
)
from varattn.backends.portable.buckets import Bucket, Layout


def why_not(call: Call) -> str | None:
    return None


def prepare_forward(call: Call, tiles: None = None) -> ForwardPass:
    return forward


def prepare_backward(call: Call, upstream: Upstream, tiles: None = None) -> BackwardPass:
    return backward


class _Softmax(NamedTuple):
    """An online softmax, for each row of a bucket or for each token and head of the pack."""

    weighted: Tensor  # the output, not yet divided by the sum
    row_max: Tensor
    row_sum: Tensor

    @staticmethod
    def start(call: Call, rows: tuple[int, ...], sinks: Tensor | None) -> "_Softmax":
        """A sink is its first term."""
        weighted = call.q.new_zeros(*rows, call.v.shape[-1], dtype=call.sum_dtype)
        row_max = weighted.new_full((*rows, 1), torch.finfo(call.sum_dtype).min)
        if sinks is None:
            return _Softmax(weighted, row_max, torch.zeros_like(row_max))
        row_max = torch.maximum(row_max, sinks)
        return _Softmax(weighted, row_max, torch.exp2((sinks - row_max) * (call.scale * LOG2_E)))


def forward(call: Call, outputs: Outputs) -> None:
    _refuse_capture(call)
    outputs.out.zero_()
    outputs.lse.fill_(-torch.inf)
    outputs.stats[0] = 0
    outputs.stats[1] = torch.inf
    layout, sinks = Layout(call, read_sequences(call)), call.sinks
    with _no_autocast(call):
        begun = None if call.parents is None else _over_ancestors(layout)
        for bucket in layout.own_buckets():
            if begun is None:
                rows = bucket.q.shape[:3]
                by_row = None if sinks is None else bucket.by_head(sinks, slice(0, rows[2]))
                softmax = _Softmax.start(call, rows, by_row)
            else:
                softmax = _Softmax(*map(bucket.queries.gather, begun))
            _add_keys(bucket, softmax)
            _finish(bucket, softmax, outputs)


def backward(call: Call, upstream: Upstream, grads: Gradients) -> None:
    _refuse_capture(call)
    for grad in grads:
        grad.zero_()
    layout, sums = Layout(call, read_sequences(call)), grads
    if call.parents is not None:  # several buckets then add to one row
        sums = Gradients(*(grad.to(call.sum_dtype) for grad in grads))
    with _no_autocast(call):
        for bucket in layout.own_buckets():
            _backward_bucket(bucket, upstream, sums, add=False)
        for bucket in layout.ancestor_buckets():
            _backward_bucket(bucket, upstream, sums, add=True)
    for grad, summed in zip(grads, sums, strict=True):
        if summed is not grad:
            grad.copy_(summed)


def _refuse_capture(call: Call) -> None:
    if call.q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError(
            "the 'torch' backend cannot run this call: it reads the boundaries on the host, which "
            "a CUDA graph cannot capture"
        )


def _over_ancestors(layout: Layout) -> _Softmax:
    """The softmax of every token and head, over its ancestors' keys."""
    call = layout.call
    sinks = None if call.sinks is None else call.sinks[:, None]
    whole = _Softmax.start(call, call.q.shape[:2], sinks)
    for bucket in layout.ancestor_buckets():
        softmax = _Softmax(*map(bucket.queries.gather, whole))
        _add_keys(bucket, softmax)
        for packed, padded in zip(whole, softmax, strict=True):
            bucket.queries.scatter(packed, padded)
    return whole


def _add_keys(bucket: Bucket, softmax: _Softmax) -> None:
    to_log2 = bucket.call.scale * LOG2_E
    for rows in bucket.row_tiles():
        weighted, tile_max, tile_sum = (x[:, :, rows] for x in softmax)
        for keys in bucket.key_tiles(rows):
            x, _ = bucket.logits(rows, keys)
            new_max = torch.maximum(tile_max, x.amax(dim=3, keepdim=True))
            rescale = torch.exp2((tile_max - new_max) * to_log2)
            p = x.sub_(new_max).mul_(to_log2).exp2_()
            tile_max.copy_(new_max)
            tile_sum.mul_(rescale).add_(p.sum(dim=3, keepdim=True))
            if (kept := bucket.kept(rows, keys)) is not None:
                p *= kept
            weighted.mul_(rescale).add_(p @ bucket.tile_of("v", keys))


def _finish(bucket: Bucket, softmax: _Softmax, outputs: Outputs) -> None:
    (out, row_max, row_sum), scatter = softmax, bucket.queries.scatter
    empty = row_sum == 0
    row_max.masked_fill_(empty, 0)
    scatter(outputs.out, out.div_(row_sum).masked_fill_(empty, 0))
    scatter(outputs.lse.T, row_max * bucket.call.scale + row_sum.log())
    scatter(outputs.stats[0].transpose(0, 1), row_max)
    scatter(outputs.stats[1].transpose(0, 1), row_sum.log2().masked_fill_(empty, torch.inf))


def _backward_bucket(bucket: Bucket, upstream: Upstream, grads: Gradients, add: bool) -> None:
    call, queries = bucket.call, bucket.queries
    # A query that sees no key passes nothing on, not even a NaN.
    blind = bucket.row_high <= bucket.row_low
    bucket.q.masked_fill_(blind, 0)
    dout = queries.gather(upstream.dout).masked_fill_(blind, 0)
    row_max, log_sum = (queries.gather_stat(stat) for stat in upstream.stats)
    delta = (dout * queries.gather(upstream.out)).sum(dim=3, keepdim=True)
    if upstream.dlse is not None:
        delta -= queries.gather(upstream.dlse.T[..., None])
    delta.masked_fill_(log_sum == torch.inf, 0)

    dq, dk, dv = (torch.zeros_like(x) for x in (bucket.q, bucket.k, bucket.v))
    for rows in bucket.row_tiles():
        for keys in bucket.key_tiles(rows):
            x, tanh = bucket.logits(rows, keys)
            p = x.sub_(row_max[:, :, rows]).mul_(call.scale * LOG2_E)
            p = p.sub_(log_sum[:, :, rows]).exp2_()
            dp = dout[:, :, rows] @ bucket.v[:, :, keys].mT
            kept = bucket.kept(rows, keys)
            if kept is not None:
                dp *= kept
            ds = dp.sub_(delta[:, :, rows]).mul_(p)
            if tanh is not None:
                ds *= 1 - tanh * tanh
            dv[:, :, keys] += (p if kept is None else p * kept).mT @ dout[:, :, rows]
            dk[:, :, keys] += ds.mT @ bucket.q[:, :, rows]
            dq[:, :, rows] += ds @ bucket.k[:, :, keys]

    queries.scatter(grads.dq, dq.mul_(call.scale), add)
    queries.scatter(grads.delta.transpose(0, 1), delta)
    if bucket.keys.length:
        bucket.keys.scatter(grads.dk, dk.mul_(call.scale), add)
        bucket.keys.scatter(grads.dv, dv, add)


def _no_autocast(call: Call) -> contextlib.AbstractContextManager[Any]:
    kind = call.q.device.type
    if torch.amp.is_autocast_available(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()
