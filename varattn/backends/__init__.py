"""The choice of backend. Each is a module with `why_not`, `forward` and `backward`."""

import warnings
from typing import Protocol

from varattn.backends import cpu, portable, triton
from varattn.call import Call, Gradients, Outputs, Upstream
from varattn.environment import setting


class Backend(Protocol):
    def why_not(self, call: Call) -> str | None:
        """The reason that this backend cannot run the call, with the cure; None if it can."""

    def forward(self, call: Call, outputs: Outputs) -> None:
        """Write every element of `outputs`."""

    def backward(self, call: Call, upstream: Upstream, grads: Gradients) -> None:
        """Write every element of `grads`."""


BACKENDS: dict[str, Backend] = {"triton": triton, "cpu": cpu, "torch": portable}
FASTEST = {"cuda": "triton", "cpu": "cpu"}  # by device type; the others have only "torch"

_warned: set[str] = set()


def choose(call: Call) -> Backend:
    """The backend that the call or the environment names, or else the fastest that fits."""
    if call.backend is not None:
        return _named("backend", call.backend, call)
    if name := setting("VARATTN_BACKEND"):
        return _named("VARATTN_BACKEND", name, call)

    name = FASTEST.get("cuda" if call.q.is_cuda else "cpu" if call.q.is_cpu else "", "torch")
    reason = BACKENDS[name].why_not(call)
    if reason is None:
        return BACKENDS[name]
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(
            f"varattn is using its slower 'torch' backend, as {name!r} cannot run: {reason}. "
            "Choose 'torch' by name to silence this.",
            RuntimeWarning,
            stacklevel=2,
        )
    return portable


def _named(source: str, name: str, call: Call) -> Backend:
    if name not in BACKENDS:
        detail = ", which this release does not have" if name == "cuda" else ""
        raise ValueError(f"{source} is {name!r}{detail}; it must be 'triton', 'cpu' or 'torch'")
    reason = BACKENDS[name].why_not(call)
    if reason is not None:
        raise ValueError(f"{source} is {name!r}, which cannot run this call: {reason}")
    return BACKENDS[name]
