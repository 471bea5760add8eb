"""The choice of backend. Each is a module with the three functions of `Backend`."""

import functools
import warnings
from typing import Protocol

import torch
from torch import Tensor

from varattn import internals
from varattn.backends import cpu, cuda, hopper, portable, triton
from varattn.backends.call import BackwardPass, Call, ForwardPass, Upstream
from varattn.backends.hopper import proven


class Backend(Protocol):
    def why_not(self, call: Call) -> str | None:
        """The reason that this backend cannot run the call, with the cure; None if it can."""

    def prepare_forward(self, call: Call) -> ForwardPass:
        """The pass for every call with this one's scalars, shapes, strides and alignment."""

    def prepare_backward(self, call: Call, upstream: Upstream) -> BackwardPass:
        """The same for the backward."""


BACKENDS: dict[str, Backend] = {
    "triton": triton,
    "cuda": cuda,
    "cpu": cpu,
    "torch": portable,
    "hopper": hopper,
}
USE_A_MEMO = (hopper,)

default_name = internals.environment_variable("VARATTN_BACKEND")
_warned: set[str] = set()


def choose(call: Call, default: str) -> Backend:
    """The backend that the call names, or `default_name()` does, or else the fastest that fits."""
    if call.backend is not None:
        return _named("backend", call.backend, call)
    if default:
        return _named("VARATTN_BACKEND", default, call)
    if proven.covers(call) and hopper.why_not(call) is None:
        return hopper

    passed_over = ""
    for name in kernels_for(call.q):
        reason = BACKENDS[name].why_not(call)
        if reason is None:
            break
        passed_over += f" {name!r} cannot run: {reason}."
    else:
        name = "torch"
    if passed_over and passed_over not in _warned:
        _warned.add(passed_over)
        warnings.warn(
            f"varattn is using its {name!r} backend, not its fastest.{passed_over} "
            f"Choose {name!r} by name to silence this.",
            RuntimeWarning,
            stacklevel=2,
        )
    return BACKENDS[name]


def chosen_name(call: Call) -> str:
    """The name of the backend that this call would get now."""
    backend = choose(call, default_name())
    return next(name for name, known in BACKENDS.items() if known is backend)


def kernels_for(x: Tensor) -> tuple[str, ...]:
    """The hand-written backends that are meant for this tensor's device, fastest first."""
    return _kernels_for_gpu(x.get_device()) if x.is_cuda else ("cpu",) if x.is_cpu else ()


@functools.cache
def _kernels_for_gpu(index: int) -> tuple[str, ...]:
    if torch.version.hip:
        return ("triton",)
    # Triton uses no tensor cores before Ampere.
    return ("cuda",) if torch.cuda.get_device_capability(index) < (8, 0) else ("triton", "cuda")


def _named(source: str, name: str, call: Call) -> Backend:
    if name not in BACKENDS:
        raise ValueError(
            f"{source} is {name!r}; it must be 'triton', 'cuda', 'hopper', 'cpu' or 'torch'"
        )
    reason = BACKENDS[name].why_not(call)
    if reason is not None:
        raise ValueError(f"{source} is {name!r}, which cannot run this call: {reason}")
    return BACKENDS[name]
