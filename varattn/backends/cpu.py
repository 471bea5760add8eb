"""The "cpu" backend: hands tensors' addresses to the C++ kernel in csrc/cpu."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from varattn.backends.call import Call, Gradients, Outputs, Upstream, past_kernel_limits
from varattn.backends.params import params_of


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


def forward(call: Call, outputs: Outputs) -> None:
    _run(call, outputs.stats, {"out": outputs.out}, {"lse": outputs.lse}, backward=False)


def backward(call: Call, upstream: Upstream, grads: Gradients) -> None:
    dq, dk, dv, delta = grads
    rows = {"out": upstream.out, "dout": upstream.dout, "dq": dq, "dk": dk, "dv": dv}
    for name, grad in (("dk_sum", dk), ("dv_sum", dv)):
        in_place = grad.dtype == torch.float32
        rows[name] = grad if in_place else torch.empty_like(grad, dtype=torch.float32)
    _run(call, upstream.stats, rows, {"dlse": upstream.dlse, "delta": delta}, backward=True)


@functools.cache
def instruction_set() -> str:
    """The widest instruction set that this machine runs."""
    return _extension().instruction_sets()[0]


@functools.cache
def _extension() -> ModuleType:
    return importlib.import_module("varattn._cpu")


def _run(
    call: Call,
    stats: Tensor,
    rows: dict[str, Tensor],
    arrays: dict[str, Tensor | None],
    backward: bool,
) -> None:
    rows = {"q": call.q, "k": call.k, "v": call.v, **rows}
    rows = {
        name: x if x.stride(2) == 1 else x.clone(memory_format=torch.contiguous_format)
        for name, x in rows.items()
    }
    params = params_of(call, stats, rows, arrays)
    # A new Python thread does not inherit OpenMP's thread count, so it is passed in.
    _extension().run(params, backward, instruction_set(), torch.get_num_threads(), _allocate)


def _allocate(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
