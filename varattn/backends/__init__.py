"""The choice of backend. Each is a module with the three functions of `Backend`."""

import functools
from typing import Any, Protocol

import torch
from torch import Tensor

from varattn import diagnostics, internals
from varattn.backends import cpu, cuda, hopper, portable, triton, tuning
from varattn.backends.call import BackwardPass, Call, ForwardPass, Upstream, length_class
from varattn.backends.tuning import Choice


class Backend(Protocol):
    def why_not(self, call: Call) -> str | None:
        """The reason that this backend cannot run the call, with the cure; None if it can."""

    def prepare_forward(self, call: Call, tiles: Any = None) -> ForwardPass:
        """The pass for every call with this one's scalars, shapes, strides and alignment.

        `tiles` are a tuning record's, in place of the backend's own.
        """

    def prepare_backward(self, call: Call, upstream: Upstream, tiles: Any = None) -> BackwardPass:
        """The same for the backward."""


BACKENDS: dict[str, Backend] = {
    "triton": triton,
    "cuda": cuda,
    "cpu": cpu,
    "torch": portable,
    "hopper": hopper,
}

default_name = internals.environment_variable("VARATTN_BACKEND")


def choose(call: Call, default: str, length: str) -> Choice:
    """The backend that the call or `default_name()` names; else a record's; else the table's."""
    tuned = tuning.choice_for(call, length)
    if call.backend is not None or default:
        name = default if call.backend is None else call.backend
        _require("VARATTN_BACKEND" if call.backend is None else "backend", name, call)
        return tuned if tuned is not None and tuned.backend == name else Choice(name)
    if tuned is not None and BACKENDS[tuned.backend].why_not(call) is None:
        return tuned
    return _by_the_table(call)


def _by_the_table(call: Call) -> Choice:
    """The first of the device's backends that can run the call."""
    passed_over = ""
    for name in kernels_for(call.q):
        reason = BACKENDS[name].why_not(call)
        if reason is None:
            break
        passed_over += f" {name!r} cannot run: {reason}."
    else:
        name = "torch"
    if passed_over:
        diagnostics.warn_once(
            f"varattn is using its {name!r} backend, not its fastest.{passed_over} "
            f"Choose {name!r} by name to silence this."
        )
    return Choice(name)


def chosen_name(call: Call) -> str:
    """The name of the backend that this call would get now."""
    return choose(call, default_name(), length_class(call)).backend


def kernels_for(x: Tensor) -> tuple[str, ...]:
    """The hand-written backends that are meant for this tensor's device, fastest first."""
    return _kernels_for_gpu(x.get_device()) if x.is_cuda else ("cpu",) if x.is_cpu else ()


@functools.cache
def _kernels_for_gpu(index: int) -> tuple[str, ...]:
    if torch.version.hip:
        return ("triton",)
    # Triton uses no tensor cores before Ampere.
    return ("cuda",) if torch.cuda.get_device_capability(index) < (8, 0) else ("triton", "cuda")


def _require(source: str, name: str, call: Call) -> None:
    if name not in BACKENDS:
        raise ValueError(
            f"{source} is {name!r}; it must be 'triton', 'cuda', 'hopper', 'cpu' or 'torch'"
        )
    reason = BACKENDS[name].why_not(call)
    if reason is not None:
        raise ValueError(f"{source} is {name!r}, which cannot run this call: {reason}")
