"""The "cpu" backend: hands tensors' addresses to the C++ kernel in csrc/cpu.

- A task is up to 1,024 rows of one sequence under one key head. It packs 96 keys at a time, and
  multiplies them with panels of 64 rows. Large heads sum q.k in runs of 128 columns, so that a
  panel's piece stays in the nearest cache.
- The backward is one pass of five products. A sequence's tasks add their dK and dV to each key
  block in a fixed order, so one long sequence uses many threads and stays deterministic.
- Short sequences are bound by memory. So a panel is read just before its first key block, and one
  thread takes all the key heads of such a sequence, which share pages.
- AMD cores with avx512_bf16 multiply bfloat16 as it is. Intel's run that instruction no faster than
  float32, so they do not use it, and nor does decoding.
- It uses OpenMP, which on Linux is torch's own pool, and releases the GIL. The calling thread looks
  for Ctrl-C about every 50 ms.
"""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from varattn.backends import decoding
from varattn.backends.call import (
    BackwardPass,
    Call,
    ForwardPass,
    Gradients,
    Outputs,
    Upstream,
    past_kernel_limits,
)
from varattn.backends.params import Params, ParamsBuilder


def why_not(call: Call) -> str | None:
    if not call.q.is_cpu:
        return f"the tensors are on {call.q.device}; move them to the CPU"
    try:
        _extension()
    except ImportError as error:
        return (
            f"its C++ kernel is missing ({error}); install GCC or Clang and Python's headers, "
            "then reinstall varattn with pip's --no-cache-dir and VARATTN_REQUIRE_NATIVE=1"
        )
    return past_kernel_limits(call)


def prepare_forward(call: Call, tiles: None = None) -> ForwardPass:
    return functools.partial(_forward, ParamsBuilder(decoding.most_rows(call)))


def prepare_backward(call: Call, upstream: Upstream, tiles: None = None) -> BackwardPass:
    return functools.partial(_backward, ParamsBuilder(decoding.most_rows(call)))


def _forward(build: ParamsBuilder, call: Call, outputs: Outputs) -> None:
    rows = _dense_rows(q=call.q, k=call.k, v=call.v, out=outputs.out)
    _run(build(call, outputs.stats, rows, {"lse": outputs.lse}), backward=False)


def _backward(build: ParamsBuilder, call: Call, upstream: Upstream, grads: Gradients) -> None:
    dq, dk, dv, delta = grads
    dout, dlse, out, stats = upstream
    rows = _dense_rows(q=call.q, k=call.k, v=call.v, out=out, dout=dout, dq=dq, dk=dk, dv=dv)
    in_place = dk.dtype == torch.float32
    for name, grad in (("dk_sum", dk), ("dv_sum", dv)):
        rows[name] = grad if in_place else torch.empty_like(grad, dtype=torch.float32)
        if call.is_forest:  # the kernel then only adds to the sums
            rows[name].zero_()
    _run(build(call, stats, rows, {"dlse": dlse, "delta": delta}), backward=True)
    if call.is_forest and not in_place:
        dk.copy_(rows["dk_sum"])
        dv.copy_(rows["dv_sum"])


@functools.cache
def instruction_set() -> str:
    """The fastest instruction set that this machine runs."""
    return _extension().instruction_sets()[0]


@functools.cache
def _extension() -> ModuleType:
    return importlib.import_module("varattn._cpu")


def _dense_rows(**tensors: Tensor) -> dict[str, Tensor]:
    return {
        name: x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)
        for name, x in tensors.items()
    }


def _run(params: Params, backward: bool) -> None:
    # A new Python thread does not inherit OpenMP's thread count, so it is passed in.
    _extension().run(params, backward, instruction_set(), torch.get_num_threads(), _allocate)


def _allocate(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
