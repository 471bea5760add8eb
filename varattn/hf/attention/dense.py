"""Attention under a mask given in full. It is exact, and takes what the kernels cannot."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Scores(NamedTuple):
    """What a layer asks of its scores, besides the mask."""

    scale: float | None
    dropout: float
    softcap: float
    sinks: Tensor | None  # (H,)
    bias: Tensor | None  # broadcasts to (B, H, Q, K)
    weights: bool  # it wants them too

    def keywords(self) -> dict[str, Any]:
        """As a Plan takes them."""
        scale, dropout, softcap, sinks, _, _ = self
        return {"softmax_scale": scale, "softcap": softcap, "sinks": sinks, "dropout_p": dropout}


def dense_attention(
    query: Tensor, key: Tensor, value: Tensor, seen: Tensor | None, scores: Scores
) -> tuple[Tensor, Tensor | None]:
    """From (B, H, Q, D) and a boolean or additive mask, to (B, Q, H, Dv). K and V stay in place."""
    batch, heads, queries, size = query.shape
    kv_heads = key.shape[1]
    mask, weights = seen, None
    if scores.bias is not None:
        seen = scores.bias if seen is None else _masked(scores.bias, seen)
    if scores.softcap or scores.sinks is not None or scores.weights:
        weights = _weights(query, key, seen, scores).to(value.dtype)
        out = weights.reshape(batch, kv_heads, -1, key.shape[2]) @ value
        if mask is not None and mask.dtype == torch.bool:  # zeros for a query that sees no key
            out = out.view(batch, heads, queries, -1) * mask.any(3, keepdim=True)
    else:
        if seen is not None and seen.dtype != torch.bool:
            seen = seen.to(query.dtype)
        if queries == 1 and heads != kv_heads:
            # A group's heads pass as one head's queries, so that SDPA does not repeat the cache.
            query = query.reshape(batch, kv_heads, -1, size)
            if seen is not None and seen.shape[1] != 1:
                seen = seen.reshape(len(seen), kv_heads, -1, seen.shape[3])
        elif heads != kv_heads:  # its fused kernels take a mask or grouped heads, not both
            key, value = (x.repeat_interleave(heads // kv_heads, 1) for x in (key, value))
        out = functional.scaled_dot_product_attention(
            query, key, value, seen, scores.dropout, scale=scores.scale
        )
    out = out.reshape(batch, heads, queries, -1).transpose(1, 2).contiguous()
    return out, weights if scores.weights else None


def _weights(query: Tensor, key: Tensor, seen: Tensor | None, scores: Scores) -> Tensor:
    batch, heads, queries, size = query.shape
    grouped = (batch, key.shape[1], heads // key.shape[1] * queries, -1)
    logits = (query.reshape(grouped) @ key.mT).view(batch, heads, queries, -1)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = logits * (size**-0.5 if scores.scale is None else scores.scale)
    if scores.softcap:
        logits = (logits / scores.softcap).tanh() * scores.softcap
    if seen is not None:
        logits = _masked(logits, seen)
    if scores.sinks is not None:
        sinks = scores.sinks.to(logits.dtype).view(1, heads, 1, 1).expand(batch, -1, queries, -1)
        logits = torch.cat([logits, sinks], dim=3)
    return functional.dropout(logits.softmax(3)[..., : key.shape[2]], scores.dropout)


def _masked(logits: Tensor, seen: Tensor) -> Tensor:
    """Never -inf, which would make a row with no keys NaN."""
    lowest = torch.finfo(logits.dtype).min
    if seen.dtype == torch.bool:
        return torch.where(seen, logits, lowest)
    return (logits + seen).clamp(min=lowest)
