"""Describes a (tokens, heads, size) tensor to TMA, so that a copy can stop at a sequence's end.

A map has the axes (column, head, x, y, z). One step in x or y is a token forward. z is always
REACH, and its stride is such that REACH steps wrap around the 64-bit address space to REACH tokens
back. So a token is x + y - REACH, and csrc/cuda/hopper/transfers.cuh picks x and y so that x leaves
its bounds where the sequence ends. No map depends on the boundaries.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from varattn.backends import gpu as shared
from varattn.backends.cuda.driver import tiled_layout

REACH = 2**30
RANK = 5
_WRAP = 2**35  # bytes; REACH times this is a multiple of 2^64


def fits(x: Tensor) -> bool:
    """Whether TMA can read it in place."""
    (tokens, heads, _), (token_stride, head_stride, _) = x.shape, x.stride()
    return (
        (tokens < 2 or 0 < 2 * token_stride < _WRAP)
        and (heads < 2 or 0 < 2 * head_stride < _WRAP)
        and not shared.row_strides(x)[1]
    )


def readable(x: Tensor) -> Tensor:
    return x if fits(x) else x.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(maxsize=64)  # a layer's tensors have only a few layouts between them
def layout_of(
    shape: tuple[int, ...], strides: tuple[int, ...], box_tokens: int, box_heads: int
) -> tuple[Any, ...]:
    """All of a map but its address. One copy moves a box, for one panel of columns."""
    tokens, heads, size = shape
    # The stride of an axis with one element may be anything, so a valid one stands in for it.
    token_bytes = 2 * (strides[0] if tokens > 1 else size)
    head_bytes = 2 * (strides[1] if heads > 1 else size)
    return tiled_layout(
        shape=(size, heads, REACH, tokens + 1, REACH + 1),
        byte_strides=(head_bytes, token_bytes, token_bytes, _WRAP - token_bytes),
        box=(32 if size % 64 else 64, box_heads, box_tokens, 1, 1),
    )
