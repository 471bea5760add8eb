"""Exchanges tokens for heads, and back, with one all-to-all for each tensor.

By tokens, a rank has (T / ranks, ..., H, D). By heads, it has (T, ..., its heads, D).
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed

Spans = list[range]  # the heads of one tensor that each rank gets


def to_heads(group: Any, spans: Sequence[Spans], *tensors: Tensor) -> tuple[Tensor, ...]:
    return _Exchange.apply(group, spans, True, *tensors)


def to_tokens(group: Any, spans: Sequence[Spans], *tensors: Tensor) -> tuple[Tensor, ...]:
    return _Exchange.apply(group, spans, False, *tensors)


class _Exchange(torch.autograd.Function):
    """Each direction is the other's backward. One node for all tensors keeps the ranks in step."""

    @staticmethod
    def forward(
        ctx: Any, group: Any, spans: Sequence[Spans], by_heads: bool, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.group, ctx.spans, ctx.by_heads = group, spans, by_heads
        # Checkpointing repeats a forward, and its exchanges, when a saved tensor is first needed.
        # With this one, a rank that has no heads repeats them when the others do.
        ctx.save_for_backward(tensors[0].new_empty(0))
        move = _scatter_heads if by_heads else _gather_heads
        return tuple(move(x, one, group) for x, one in zip(tensors, spans, strict=True))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        move = _gather_heads if ctx.by_heads else _scatter_heads
        needs = zip(gradients, ctx.spans, ctx.needs_input_grad[3:], strict=True)
        moved = [move(x, one, ctx.group) if needed else None for x, one, needed in needs]
        return None, None, None, *moved


def _scatter_heads(x: Tensor, spans: Spans, group: Any) -> Tensor:
    sent, parts = _buffer(x, len(x), spans)
    for part, span in zip(parts, spans, strict=True):
        part.copy_(x[..., span.start : span.stop, :])
    own = parts[group.rank()]
    # The ranks' slices arrive in order, so they need no further copy.
    got = x.new_empty(len(spans) * len(x), *own.shape[1:])
    sizes = [part.numel() for part in parts]
    distributed.all_to_all_single(got.view(-1), sent, [own.numel()] * len(spans), sizes, group)
    return got


def _gather_heads(x: Tensor, spans: Spans, group: Any) -> Tensor:
    got, parts = _buffer(x, len(x) // len(spans), spans)
    sizes, sent = [part.numel() for part in parts], x.contiguous().view(-1)
    distributed.all_to_all_single(got, sent, sizes, [sizes[group.rank()]] * len(spans), group)
    heads = max(span.stop for span in spans)
    if sum(map(len, spans)) == heads:
        return torch.cat(parts, -2)
    # These are gradients of key heads that several ranks read. They are summed in rank order.
    wide = torch.promote_types(x.dtype, torch.float32)
    total = x.new_zeros(*parts[0].shape[:-2], heads, x.shape[-1], dtype=wide)
    for part, span in zip(parts, spans, strict=True):
        total[..., span.start : span.stop, :] += part
    return total.to(x.dtype)


def _buffer(like: Tensor, tokens: int, spans: Spans) -> tuple[Tensor, list[Tensor]]:
    """A flat tensor with room for these tokens of each rank's heads, and a view of each part."""
    shapes = [(tokens, *like.shape[1:-2], len(span), like.shape[-1]) for span in spans]
    sizes = [math.prod(shape) for shape in shapes]
    flat = like.new_empty(sum(sizes))
    return flat, [part.view(shape) for part, shape in zip(flat.split(sizes), shapes, strict=True)]
