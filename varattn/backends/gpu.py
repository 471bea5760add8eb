"""What the Triton and CUDA launchers share."""

import re

import torch
from torch import Tensor

from varattn.backends.call import Call

MOST_BLOCKS = 2**31 - 1  # in a CUDA grid
_MOST_SPLITS = 8  # of one key tile's loop over the queries
_ROWS_PER_SPLIT = 256  # fewer would not pay for the launch that reduces the splits


def row_strides(*tensors: Tensor) -> tuple[list[tuple[int, int]], bool]:
    """Each tensor's token and head stride after `aligned`, and whether that copies any of them."""
    strides, copies = [], False
    for x in tensors:
        (heads, size), every = x.shape[-2:], x.stride()  # a cache's first is its pages'
        token_stride, head_stride, stride = every[-3:]
        misaligned = (x.data_ptr() | (every[0] | token_stride | head_stride) * x.itemsize) % 16
        if stride != 1 or (misaligned and size * x.itemsize % 16 == 0):
            token_stride, head_stride, copies = heads * size, size, True
        strides.append((token_stride, head_stride))
    return strides, copies


def aligned(x: Tensor) -> Tensor:
    """The tensor itself, unless a copy would get dense rows or 16-byte loads that it lacks."""
    return x.clone(memory_format=torch.contiguous_format) if row_strides(x)[1] else x


def raise_if_out_of_memory(error: Exception) -> None:
    """Memory may be free again at the next call, so running out says nothing about the card."""
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        raise error
    # Triton, NVRTC and a C compiler that cannot start all raise general kinds.
    if re.search("out.of.memory|cannot allocate memory", str(error), re.IGNORECASE):
        raise torch.OutOfMemoryError(
            f"varattn could not run a test kernel on the GPU: {error}"
        ) from error


def programs(rows: int, rows_a_tile: int, call: Call, most: int = MOST_BLOCKS) -> int:
    """The size of a grid that has room for every tile, whatever the boundaries are; 0 for no rows.

    Each sequence may end in a partial tile, and so may the unused rows at either end of the pack.
    """
    count = (rows // rows_a_tile + call.cu_q.numel() + 1) * call.k.shape[-2] if rows else 0
    if count > most:
        raise ValueError(
            f"the batch needs {count} thread blocks, and this GPU can launch at most {most}. "
            "Split the batch"
        )
    return count


def splits(call: Call, keys_a_tile: int, wanted: int) -> int:
    """How many programs share each key tile, so that a pack with few keys has about `wanted`."""
    (keys, kv_heads, _), sequences = call.k.shape, call.cu_q.numel() - 1
    if not keys or not sequences:
        return 1
    key_tiles = max(keys // keys_a_tile, sequences) * kv_heads
    rows = call.q.shape[0] * (call.q.shape[1] // kv_heads) // sequences
    return max(1, min(wanted // key_tiles, rows // _ROWS_PER_SPLIT, _MOST_SPLITS))


def split_workspace(grad: Tensor, count: int) -> Tensor:
    """Float32 room for each split's sums. Split i of head h is head i * Hkv + h."""
    tokens, heads, size = grad.shape
    return grad.new_empty(tokens, count * heads, size, dtype=torch.float32)
