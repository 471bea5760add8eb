"""Warns or raises on what a tensor holds, without waiting for its device."""

import collections
import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from varattn import internals, tracing
from varattn.backends.boundaries import may_read

warned: set[str] = set()
# Flags on their way from a GPU, each with its warning. The host is never many steps ahead.
_on_the_way: collections.deque[tuple[Tensor, str]] = collections.deque(maxlen=64)


def peek(flag: Tensor) -> bool | None:
    """Whether the flag is true, under vmap for any example; None if finding out would wait."""
    if not tracing.values_are_known():
        return None
    flag = torch.func.debug_unwrap(flag)
    free = internals.has_values(flag) and (may_read(flag) or not flag.is_cuda)
    return bool(flag.any()) if free else None


def raise_if(flag: Tensor, kind: type[Exception], message: str) -> None:
    """On a GPU or in a compiled graph, an assertion that fails when the device gets to it."""
    known = peek(flag)
    if known:
        raise kind(message)
    if known is None:
        internals.assert_on_device(~_for_any_example(flag), message)


def warn_if(flag: Tensor, message: str) -> None:
    """Once a process. A GPU's flag is copied in the background, and `catch_up` looks at it."""
    if not tracing.values_are_known():
        # A graph drops an op whose result is not used, but keeps an assertion.
        internals.assert_on_device(_warn_when_run(flag, message), message)
        return
    if message in warned:
        return
    known = peek(flag)
    if known:
        _warn(message)
    elif known is None and flag.is_cuda and not torch.cuda.is_current_stream_capturing():
        arrived = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)
        _on_the_way.append((arrived.copy_(_for_any_example(flag), non_blocking=True), message))


def catch_up() -> None:
    """Give the warning of each flag that has come from a GPU and is true."""
    if tracing.values_are_known():
        for arrived, message in list(_on_the_way):
            if message not in warned and arrived:
                _warn(message)


@contextlib.contextmanager
def collected() -> Iterator[list[str]]:
    """Gather these warnings and give none. It does not count as their one time."""
    before, messages = set(warned), list[str]()
    warned.clear()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "varattn cannot vouch")
            yield messages
            catch_up()
        messages += sorted(warned)
    finally:
        _on_the_way.clear()
        warned.clear()
        warned.update(before)


def _warn(message: str) -> None:
    warned.add(message)
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def _for_any_example(flag: Tensor) -> Tensor:
    return torch.func.debug_unwrap(flag).any() if tracing.under_torch_func() else flag


@torch.library.custom_op("varattn::warn_if", mutates_args=())
def _warn_when_run(flag: Tensor, message: str) -> Tensor:
    catch_up()
    warn_if(flag, message)
    return torch.ones_like(flag)


_warn_when_run.register_fake(lambda flag, message: torch.ones_like(flag))
