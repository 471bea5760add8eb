"""The one place that asks whether torch.compile or torch.export is tracing.

Traced code cannot read a tensor's values, and cannot keep anything for a later call. Other modules
ask here for the thing that they need, or give both of their ways to `choose`.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from varattn.internals import (
    assert_on_device,
    dispatch_modes,
    function_modes,
    functorch_is_active,
    jit_is_tracing,
)

Way = TypeVar("Way")
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})
TRACES_CLOSURES = torch.__version__ >= "2.14"


def choose(eager: Way, traced: Way) -> Way:
    return traced if is_compiling() else eager


def needs_dispatcher(*tensors: Any) -> bool:
    """Whether a tracer, a mode or a tensor subclass must see attention as a torch.library op.

    If none does, a call may launch its kernels itself, and save the dispatcher's 15 microseconds.
    """
    return (
        is_compiling()
        or dispatch_modes() > 0
        or function_modes() > 0
        or jit_is_tracing()
        or functorch_is_active()
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
    )


def values_are_known() -> bool:
    """Whether Python may read a tensor's values, or branch on them."""
    return not is_compiling()


def closures_are_readable() -> bool:
    """Before torch 2.14, traced code cannot look at what a closure holds."""
    return TRACES_CLOSURES or not is_compiling()


def require(condition: Tensor, kind: type[Exception], message: str) -> None:
    """Raise unless the one-element tensor is true. A traced graph checks it when it runs."""
    if is_compiling():
        assert_on_device(condition, message)
    elif not condition:
        raise kind(message)
