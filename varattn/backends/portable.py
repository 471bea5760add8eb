"""The "torch" backend: tiled PyTorch operations in linear memory, for any device and dtype.

Sequences of about one length are padded into a bucket, so a pack of many short ones costs a few
batched matmuls. A long one is walked tile by tile with an online softmax.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from varattn.backends import dropout
from varattn.backends.boundaries import Indices, read_sequences
from varattn.backends.call import (
    LOG2_E,
    BackwardPass,
    Call,
    ForwardPass,
    Gradients,
    Outputs,
    Upstream,
)

_TILE = 256  # queries, and keys
_BUCKET_ELEMENTS = 2**20  # sequences share a bucket until a tile's scores or rows reach this size


class _Side:
    """The queries or the keys of n sequences, padded to the longest, L."""

    def __init__(self, starts: Indices, lengths: Indices, call: Call) -> None:
        device = call.q.device
        self.kv_heads, self.dtype = call.k.shape[1], call.sum_dtype
        self.length = int(lengths.max())
        index = np.arange(self.length)
        real = index < lengths[:, None]
        rows = np.where(real, starts[:, None] + index, 0)
        self.rows = torch.from_numpy(rows).to(device)  # (n, L): rows of the pack
        self.padding = torch.from_numpy(~real).to(device)
        self.real = torch.from_numpy(np.flatnonzero(real)).to(device)

    def gather(self, packed: Tensor) -> Tensor:
        """(T, Hkv * G, D) to (n, Hkv, L * G, D), with zeros for padding."""
        rows = packed[self.rows].to(self.dtype).masked_fill_(self.padding[..., None, None], 0)
        return rows.unflatten(2, (self.kv_heads, -1)).transpose(1, 2).flatten(2, 3).contiguous()

    def scatter(self, packed: Tensor, padded: Tensor) -> None:
        """The reverse of `gather`. `packed` may also be (T, Hkv, G)."""
        rows = padded.unflatten(2, (self.length, -1)).transpose(1, 2)
        rows = rows.reshape(-1, *packed.shape[1:])[self.real]
        packed[self.rows.flatten()[self.real]] = rows.to(packed.dtype)

    def gather_stat(self, stat: Tensor) -> Tensor:
        """(Hkv, T, G) to (n, Hkv, L * G, 1)."""
        return self.gather(stat.transpose(0, 1).flatten(1)[..., None])


class Bucket:
    """Some sequences of similar lengths. Tiles are (n, Hkv, queries * G, keys)."""

    def __init__(self, call: Call, members: Indices, *sequences: Indices) -> None:
        q_starts, q_lengths, k_starts, k_lengths = (x[members] for x in sequences)
        self.call, self.group = call, call.group
        self.queries = _Side(q_starts, q_lengths, call)
        self.keys = _Side(k_starts, k_lengths, call)
        self.q = self.queries.gather(call.q)
        self.k, self.v = self.keys.gather(call.k), self.keys.gather(call.v)

        # Query i sees keys [low, high). Padding sees none.
        index = np.arange(self.queries.length)
        position = index + (k_lengths - q_lengths)[:, None]
        self.low = np.maximum(position - call.left, 0)
        self.high = np.clip(position + call.right + 1, 0, k_lengths[:, None])
        self.high[index >= q_lengths[:, None]] = 0
        self.row_position, self.row_low, self.row_high = (
            self._by_token(torch.from_numpy(x).to(call.q.device))
            for x in (position, self.low, self.high)
        )
        self.members = torch.from_numpy(members).to(call.q.device)

    def _by_token(self, x: Tensor) -> Tensor:
        """(n, L) to (n, 1, L * G, 1)."""
        return x.repeat_interleave(self.group, dim=1)[:, None, :, None]

    def by_head(self, x: Tensor, rows: slice) -> Tensor:
        """(H,) or (n, H) to (1 or n, Hkv, rows, 1)."""
        tokens = (rows.stop - rows.start) // self.group
        return x.reshape(-1, self.keys.kv_heads, self.group).repeat(1, 1, tokens)[..., None]

    def row_tiles(self) -> Iterator[slice]:
        for start in range(0, self.queries.length, _TILE):
            yield slice(start * self.group, min(start + _TILE, self.queries.length) * self.group)

    def key_tiles(self, rows: slice) -> Iterator[slice]:
        low, high = self._ranges(rows)
        stop = int(high.max())
        for start in range(int(low.min()), stop, _TILE):
            yield slice(start, min(start + _TILE, stop))

    def _ranges(self, rows: slice) -> tuple[Indices, Indices]:
        tokens = slice(rows.start // self.group, rows.stop // self.group)
        return self.low[:, tokens], self.high[:, tokens]

    def logits(self, rows: slice, keys: slice) -> tuple[Tensor, Tensor | None]:
        """The tile's logits in the units of q.k, and the softcap's tanh if there is one."""
        call = self.call
        x = self.q[:, :, rows] @ self.k[:, :, keys].mT
        j = torch.arange(keys.start, keys.stop, device=x.device)
        tanh = None
        if call.softcap:
            tanh = x.mul_(call.scale / call.softcap).tanh_()
            x = tanh * (call.softcap / call.scale)
        if call.slopes is not None:
            slopes = call.slopes[self.members] if call.slopes_stride else call.slopes
            x -= self.by_head(slopes, rows) * (self.row_position[:, :, rows] - j).abs()
        low, high = self._ranges(rows)
        if low.max() > keys.start or high.min() < keys.stop:
            unseen = (j < self.row_low[:, :, rows]) | (j >= self.row_high[:, :, rows])
            x.masked_fill_(unseen, -torch.inf)
        return x, tanh

    def kept(self, rows: slice, keys: slice) -> Tensor | None:
        """0 for a dropped element and 1 / (1 - p) for a kept one; None without dropout."""
        call = self.call
        if call.seed is None:
            return None
        head = self.by_head(torch.arange(call.q.shape[1], device=call.q.device), rows)
        row = self._by_token(self.queries.rows)[:, :, rows]
        key = torch.arange(keys.start, keys.stop, device=call.q.device)
        kept = dropout.kept(call.seed, head, row, key, call.dropout_p)
        return kept.to(call.sum_dtype) / (1 - call.dropout_p)


MakeBucket = Callable[..., Bucket]


def why_not(call: Call) -> str | None:
    return None


def prepare_forward(call: Call) -> ForwardPass:
    return forward


def prepare_backward(call: Call, upstream: Upstream) -> BackwardPass:
    return backward


def forward(call: Call, outputs: Outputs, make_bucket: MakeBucket = Bucket) -> None:
    _refuse_capture(call)
    outputs.out.zero_()
    outputs.lse.fill_(-torch.inf)
    outputs.stats[0] = 0
    outputs.stats[1] = torch.inf
    with _no_autocast(call):
        for bucket in _buckets(call, make_bucket):
            _forward_bucket(bucket, outputs)


def backward(
    call: Call, upstream: Upstream, grads: Gradients, make_bucket: MakeBucket = Bucket
) -> None:
    _refuse_capture(call)
    for grad in grads:
        grad.zero_()
    with _no_autocast(call):
        for bucket in _buckets(call, make_bucket):
            _backward_bucket(bucket, upstream, grads)


def _refuse_capture(call: Call) -> None:
    if call.q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError(
            "the 'torch' backend cannot run this call: it reads the boundaries on the host, which "
            "a CUDA graph cannot capture"
        )


def _buckets(call: Call, make_bucket: MakeBucket) -> Iterator[Bucket]:
    sequences = read_sequences(call).spans()
    _, q_lengths, _, k_lengths = sequences
    live = np.flatnonzero(q_lengths)
    if not len(live):
        return
    # Two length classes an octave, on each side.
    q_class, k_class = (np.ceil(2 * np.log2(x[live] + 1)) for x in (q_lengths, k_lengths))
    classes = q_class * 64 + k_class
    width = max(call.q.shape[2], call.v.shape[2])
    for members in (live[classes == one] for one in np.unique(classes)):
        queries, keys = int(q_lengths[members].max()), int(k_lengths[members].max())
        elements = call.q.shape[1] * max(queries, keys) * max(min(keys, _TILE), width)
        size = max(1, _BUCKET_ELEMENTS // elements)
        for start in range(0, len(members), size):
            yield make_bucket(call, members[start : start + size], *sequences)


def _forward_bucket(bucket: Bucket, outputs: Outputs) -> None:
    call, q = bucket.call, bucket.q
    to_log2 = call.scale * LOG2_E
    out = q.new_zeros(*q.shape[:3], call.v.shape[2])
    row_max = q.new_full((*q.shape[:3], 1), torch.finfo(q.dtype).min)
    row_sum = torch.zeros_like(row_max)
    if call.sinks is not None:
        sinks = bucket.by_head(call.sinks, slice(0, q.shape[2]))
        row_max = torch.maximum(row_max, sinks)
        row_sum = torch.exp2((sinks - row_max) * to_log2)

    for rows in bucket.row_tiles():
        tile_max, tile_sum, weighted = row_max[:, :, rows], row_sum[:, :, rows], out[:, :, rows]
        for keys in bucket.key_tiles(rows):
            x, _ = bucket.logits(rows, keys)
            new_max = torch.maximum(tile_max, x.amax(dim=3, keepdim=True))
            rescale = torch.exp2((tile_max - new_max) * to_log2)
            p = x.sub_(new_max).mul_(to_log2).exp2_()
            tile_max.copy_(new_max)
            tile_sum.mul_(rescale).add_(p.sum(dim=3, keepdim=True))
            if (kept := bucket.kept(rows, keys)) is not None:
                p *= kept
            weighted.mul_(rescale).add_(p @ bucket.v[:, :, keys])

    empty = row_sum == 0
    row_max.masked_fill_(empty, 0)
    scatter = bucket.queries.scatter
    scatter(outputs.out, out.div_(row_sum).masked_fill_(empty, 0))
    scatter(outputs.lse.T, row_max * call.scale + row_sum.log())
    scatter(outputs.stats[0].transpose(0, 1), row_max)
    scatter(outputs.stats[1].transpose(0, 1), row_sum.log2().masked_fill_(empty, torch.inf))


def _backward_bucket(bucket: Bucket, upstream: Upstream, grads: Gradients) -> None:
    call, queries = bucket.call, bucket.queries
    blind = bucket.row_high == 0  # a query that sees no key passes nothing on, not even a NaN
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

    queries.scatter(grads.dq, dq.mul_(call.scale))
    queries.scatter(grads.delta.transpose(0, 1), delta)
    if bucket.keys.length:
        bucket.keys.scatter(grads.dk, dk.mul_(call.scale))
        bucket.keys.scatter(grads.dv, dv)


def _no_autocast(call: Call) -> contextlib.AbstractContextManager[Any]:
    kind = call.q.device.type
    if torch.amp.is_autocast_available(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()
