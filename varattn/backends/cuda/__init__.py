"""The "cuda" backend. NVIDIA's bindings are imported at the first call, as they may be missing.

It has the Triton kernels' grid and two-launch backward. The sources are in csrc/cuda/mma_sync.

- A warp owns 16 or 32 rows of the scores. Its side of each product, the softmax and the sums stay
  in registers, so up to a head size of 128 warps share only the tiles that they read.
- There are two stages, and one barrier a step. From sm_80 on the next step arrives by `cp.async`.
  On Turing its loads wait in registers.
- Tiles are padded where that fits and swizzled otherwise, so `ldmatrix` meets no bank twice.
- At a head size of 128, dK and dV have no register to spare. Their loop spills with one query head
  a key head, with a softcap, or with dropout.
"""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from varattn.backends.call import BackwardPass, Call, ForwardPass, Upstream
from varattn.backends.cuda import placement
from varattn.backends.cuda.variants import MAX_HEAD_SIZE
from varattn.backends.cuda.variants import Tile as Tile

_MAX_HEADS = 2**23  # so that a dense tensor's strides fit the kernels' 32 bits


def why_not(call: Call) -> str | None:
    q = call.q
    if reason := why_no_gpu(q):
        return reason
    size, arch = max(q.shape[2], call.v.shape[-1]), arch_of(q)
    if q.dtype != torch.float16 and (q.dtype != torch.bfloat16 or arch < 80):
        return (
            f"it has no {q.dtype} kernel for sm_{arch}; use torch.float16"
            f"{' or torch.bfloat16' * (arch >= 80)}, for the tensors or as autocast's dtype"
        )
    if size > MAX_HEAD_SIZE:
        return f"the head size is {size}; use heads of at most {MAX_HEAD_SIZE}"
    return why_too_many_heads(q)


def why_no_gpu(q: Tensor) -> str | None:
    """Why NVRTC's code cannot run on this tensor's device, with the cure; None if it can."""
    if not placement.on_nvidia(q):
        return f"the tensors are on {'an AMD GPU' if q.is_cuda else q.device}; use an NVIDIA GPU"
    return _why_not_installed() or _launcher().why_unusable(q)


def arch_of(q: Tensor) -> int:
    return _launcher().gpu_of(q).arch


def why_too_many_heads(q: Tensor) -> str | None:
    if q.shape[1] > _MAX_HEADS:
        return f"there are {q.shape[1]} heads; use at most {_MAX_HEADS}"
    return None


def table_tiles(call: Call) -> Sequence[Tile]:
    return _launcher().table_tiles(call)


def prepare_forward(call: Call, tiles: Sequence[Tile] | None = None) -> ForwardPass:
    return _launcher().prepare_forward(call, tiles)


def prepare_backward(
    call: Call, upstream: Upstream, tiles: Sequence[Tile] | None = None
) -> BackwardPass:
    return _launcher().prepare_backward(call, upstream, tiles)


@functools.cache
def _why_not_installed() -> str | None:
    try:
        importlib.import_module("cuda.bindings.driver")
    except (ImportError, OSError) as error:
        return f"NVIDIA's cuda-bindings does not import ({error}); install varattn's 'cuda' extra"
    return None


@functools.cache
def _launcher() -> ModuleType:
    return importlib.import_module("varattn.backends.cuda.launch")
