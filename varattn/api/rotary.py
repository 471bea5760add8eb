"""Rotary position embeddings, in both of flash-attn's layouts."""

import torch
from torch import Tensor


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns n pairs in each head of x (..., H, D), by angles whose cos and sin are (..., n).

    Pair i is elements 2i and 2i + 1 if `interleaved`, and otherwise i and n + i.
    """
    pairs, wide = cos.shape[-1], torch.promote_types(x.dtype, torch.float32)
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    first, second = x[..., : 2 * pairs].to(wide).unflatten(-1, shape).unbind(axis)
    cos, sin = cos.to(wide).unsqueeze(-2), sin.to(wide).unsqueeze(-2)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis)
    return torch.cat([turned.flatten(-2), x[..., 2 * pairs :].to(wide)], -1).to(x.dtype)
