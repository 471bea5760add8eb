"""The "hopper" backend, for sm_90. Like "cuda", it imports NVIDIA's bindings at the first call.

- A block stays on its multiprocessor and draws items from a work list. An item is two tiles of 64
  rows, one for each consumer warpgroup. Its results overwrite its own tiles in shared memory.
- The softmax lies between a product's issue and its wait, and the consumers take turns on the
  tensor cores. ptxas would move that wait above the arithmetic, so a branch is kept between them.
- TMA stops at a sequence's end, so a neighbour's NaN reaches nothing. See `tensor_maps.py`.
- The loader finds a tile's rows from the current boundaries, so a stale work list costs time and
  never a result.
- At a head size of 256, both consumers take the same 64 keys, and each sums half of dK and dV.
"""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType

import torch

from varattn.backends import cuda
from varattn.backends.call import BackwardPass, Call, ForwardPass, Upstream
from varattn.backends.hopper import variants
from varattn.backends.hopper.variants import HEAD_SIZES, MAX_GROUP
from varattn.backends.hopper.variants import Tile as Tile

USES_A_MEMO = True  # for the work lists, which all of a plan's layers share
_OTHERWISE = "; use the 'triton' backend"


def why_not(call: Call) -> str | None:
    q = call.q
    if reason := cuda.why_no_gpu(q):
        return reason
    if (arch := cuda.arch_of(q)) != 90:
        return f"this GPU is sm_{arch}; use sm_90 (an H100 or H200), or another backend"
    if q.dtype not in (torch.float16, torch.bfloat16):
        return f"it has no {q.dtype} kernel; use torch.bfloat16 or torch.float16"
    if call.block_table is not None:
        return f"it reads no cache{_OTHERWISE}"
    size, value_size = q.shape[2], call.v.shape[2]
    if size not in HEAD_SIZES:
        return f"the head size is {size}, not one of {HEAD_SIZES}{_OTHERWISE}"
    if value_size != size:
        return f"v's head size is {value_size} and q's is {size}{_OTHERWISE}"
    if call.group > MAX_GROUP:
        return f"{call.group} query heads share a key head, over {MAX_GROUP}{_OTHERWISE}"
    if call.slopes is not None or call.dropout_p:
        return f"it has no {'dropout' if call.dropout_p else 'ALiBi'}{_OTHERWISE}"
    return cuda.why_too_many_heads(q)


def table_tiles(call: Call) -> Sequence[Tile]:
    return variants.table_tiles(call.q.shape[2], call.softcap > 0)


def prepare_forward(call: Call, tiles: Sequence[Tile] | None = None) -> ForwardPass:
    return _launcher().prepare_forward(call, tiles)


def prepare_backward(
    call: Call, upstream: Upstream, tiles: Sequence[Tile] | None = None
) -> BackwardPass:
    return _launcher().prepare_backward(call, upstream, tiles)


@functools.cache
def _launcher() -> ModuleType:
    return importlib.import_module("varattn.backends.hopper.launch")
