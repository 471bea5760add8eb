"""The "cpu" backend: hands tensors' addresses to the C++ kernel in csrc/cpu."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from varattn import dropout
from varattn.call import Call, Gradients, Outputs, Upstream, past_kernel_limits

_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # Dtype in csrc/params.h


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
    """Fill in csrc/params.h's Params. The locals keep each copy alive while the kernel runs."""
    rows = {"q": call.q, "k": call.k, "v": call.v, **rows}
    rows = {
        name: x if x.stride(2) == 1 else x.clone(memory_format=torch.contiguous_format)
        for name, x in rows.items()
    }
    arrays = {"slopes": call.slopes, "sinks": call.sinks, **arrays}
    arrays["row_max"], arrays["log_sum"] = stats.unbind()
    cu_q, used_q, cu_k, used_k = (
        None if x is None else x.to(torch.int32).contiguous()
        for x in (call.cu_q, call.used_q, call.cu_k, call.used_k)
    )
    fields: dict[str, Any] = {
        "dtype": _DTYPE_CODES[call.q.dtype],
        "sequences": call.cu_q.shape[0] - 1,
        "kv_heads": call.k.shape[1],
        "group": call.group,
        "head_size": call.q.shape[2],
        "value_size": call.v.shape[2],
        "queries": (_address(cu_q), _address(used_q), call.q.shape[0]),
        "keys": (_address(cu_k), _address(used_k), call.k.shape[0]),
        "left": call.left,
        "right": call.right,
        "scale": call.scale,
        "softcap": call.softcap,
        "slopes_stride": 0 if call.slopes is None else call.slopes.stride(0),
        "seed": 0 if call.seed is None else int(call.seed),
        "drop_below": dropout.threshold(call.dropout_p),
        "kept_scale": 1 / (1 - call.dropout_p),
        **{name: (x.data_ptr(), x.stride(0), x.stride(1)) for name, x in rows.items()},
        **{name: _address(x) for name, x in arrays.items()},
    }
    # A new Python thread does not inherit OpenMP's thread count, so it is passed in.
    _extension().run(fields, backward, instruction_set(), torch.get_num_threads(), _allocate)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _allocate(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
