"""Counts the Python calls that a layer makes on the host."""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import torch

_COUNTED = ("varattn", "triton")


def python_calls(job: Callable[[], object]) -> collections.Counter[str]:
    """Calls of Python functions inside varattn and Triton, by `sys.setprofile`."""
    calls: collections.Counter[str] = collections.Counter()

    def count(frame: FrameType, event: str, _: Any) -> None:
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.partition(".")[0] in _COUNTED:
            calls[f"{module}.{frame.f_code.co_name}"] += 1

    sys.setprofile(count)
    try:
        job()
    finally:
        sys.setprofile(None)
    return calls


@contextlib.contextmanager
def as_on_a_gpu(backend: str) -> Iterator[None]:
    """For CPU tensors, make this backend the automatic choice, and leave the boundaries unread."""
    from varattn import backends  # late: bench.overhead first chooses the release to import

    # A plain function, as a Mock would cost more than the code that is being timed.
    def kernels_for(x: torch.Tensor) -> tuple[str, ...]:
        return (backend,)

    with mock.patch.object(backends, "kernels_for", kernels_for), unread_boundaries():
        yield


@contextlib.contextmanager
def unread_boundaries() -> Iterator[None]:
    """The host does not read a CPU tensor's boundaries, unless it would read a GPU's."""

    def may_read(boundaries: torch.Tensor) -> bool:
        return real_may_read(not_on_the_cpu)

    modules = [x for name, x in sys.modules.items() if name.startswith("varattn.")]
    users = [x for x in modules if "may_read" in vars(x)]
    real_may_read, not_on_the_cpu = users[0].may_read, torch.empty(0, device="meta")
    with contextlib.ExitStack() as stack:
        for module in users:
            stack.enter_context(mock.patch.object(module, "may_read", may_read))
        yield
