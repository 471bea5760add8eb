"""Describes a (tokens, heads, size) tensor to TMA, so that a copy can stop at a sequence's end.

A map has the axes (column, head, x, y, z). One step in x or y is a token forward. z is always
REACH, and its stride is such that REACH steps wrap around the 64-bit address space to REACH tokens
back. So a token is x + y - REACH, and csrc/cuda/hopper/transfers.cuh picks x and y so that x leaves
its bounds where the sequence ends. No map depends on the boundaries or on the number of tokens.
"""

import functools

import torch
from torch import Tensor

from varattn.backends import gpu as shared
from varattn.backends.cuda.driver import Gpu

REACH = 2**30
_LONG_AXIS = 2**31 - 2**16  # any bound that y and z stay under
_WRAP = 2**35  # bytes; REACH times this is a multiple of 2^64
_UNUSED = bytes(128)


def fits(x: Tensor) -> bool:
    """Whether TMA can read it in place."""
    strides = (s for s, n in zip(x.stride()[:2], x.shape, strict=False) if n > 1)
    return not shared.row_strides(x)[1] and all(0 < s * x.itemsize < _WRAP for s in strides)


def readable(x: Tensor) -> Tensor:
    return x if fits(x) else x.clone(memory_format=torch.contiguous_format)


def map_of(gpu: Gpu, x: Tensor, box_tokens: int, box_heads: int) -> bytes:
    """The map with which one copy moves so many tokens and heads, for one panel of columns."""
    tokens, heads, size = x.shape
    if not tokens:  # it has no address, and the kernels never reach it
        return _UNUSED
    token_stride, head_stride, _ = x.stride()
    # The stride of an axis with one element may be anything, so a valid one stands in for it.
    strides = (token_stride if tokens > 1 else size, head_stride if heads > 1 else size)
    return _encoded(gpu, x.data_ptr(), heads, size, *strides, box_tokens, box_heads)


# torch's allocator gives a training loop the same addresses again and again.
@functools.lru_cache(maxsize=8192)
def _encoded(
    gpu: Gpu,
    address: int,
    heads: int,
    size: int,
    token_stride: int,
    head_stride: int,
    box_tokens: int,
    box_heads: int,
) -> bytes:
    token_bytes, panel_columns = 2 * token_stride, 32 if size % 64 else 64
    return gpu.encode_tensor_map(
        address,
        shape=(size, heads, REACH, _LONG_AXIS, _LONG_AXIS),
        byte_strides=(2 * head_stride, token_bytes, token_bytes, _WRAP - token_bytes),
        box=(panel_columns, box_heads, box_tokens, 1, 1),
    )
