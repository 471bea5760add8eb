"""What the Triton and CUDA launchers share."""

import torch
from torch import Tensor

from varattn.backends.call import Call

MOST_BLOCKS = 2**31 - 1  # in a CUDA grid
_MOST_SPLITS = 8  # of one key tile's rows
_ROWS_PER_SPLIT = 256  # fewer would not pay for the launch that adds the splits


def aligned(x: Tensor) -> Tensor:
    """The tensor itself, unless that would lose 16-byte loads that a copy would get."""
    token_stride, head_stride, stride = x.stride()
    misaligned = (x.data_ptr() | (token_stride | head_stride) * x.itemsize) % 16
    if stride != 1 or (misaligned and x.shape[2] * x.itemsize % 16 == 0):
        return x.clone(memory_format=torch.contiguous_format)
    return x


def check_grid(programs: int, most: int, arch: str) -> None:
    if programs > most:
        raise ValueError(
            f"the pack needs {programs} programs, (tiles + sequences) x key heads; on {arch} "
            f"it must need at most {most}. Split the pack"
        )


def splits(call: Call, keys_a_tile: int, wanted: int) -> int:
    """How many programs share each key tile's rows, to have about `wanted` with few keys."""
    (keys, kv_heads, _), sequences = call.k.shape, call.cu_q.numel() - 1
    if not keys or not sequences:
        return 1
    key_tiles = max(keys // keys_a_tile, sequences) * kv_heads
    rows = call.q.shape[0] * call.group // sequences
    return max(1, min(wanted // key_tiles, rows // _ROWS_PER_SPLIT, _MOST_SPLITS))


def split_workspace(grad: Tensor, count: int) -> Tensor:
    """Split i of head h is head i * Hkv + h."""
    tokens, heads, size = grad.shape
    return grad if count == 1 else grad.new_empty(tokens, count * heads, size, dtype=torch.float32)
