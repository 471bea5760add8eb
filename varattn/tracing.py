"""The one place that asks whether torch.compile or torch.export is tracing.

Traced code cannot read a tensor's values, and cannot keep anything for a later call. Other modules
ask here for the thing that they need, or give both of their ways to `choose`.
"""

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from varattn.internals import (
    active_transforms,
    break_graph,
    constant_when_traced,
    dispatch_modes,
    forward_mode_is_active,
    function_modes,
    functorch_is_active,
    is_batched_gradient,
    is_lazy_zero,
    is_mapped,
    jit_is_tracing,
    mark_dynamic,
    may_break_graph,
    only_inlined,
    set_compiler,
)

Way = TypeVar("Way")
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
TRACES_CLOSURES = torch.__version__ >= "2.14"


def choose(eager: Way, traced: Way) -> Way:
    return traced if is_compiling() else eager


def needs_dispatcher(*tensors: Any) -> bool:
    """Whether attention must run as a torch.library op.

    A tracer, a mode and a tensor subclass must each see it as one. And the dispatcher writes out
    a tensor whose memory does not hold its values, such as a view that is negated lazily.
    Otherwise a call may launch its kernels itself, and save the dispatcher's 15 microseconds.
    """
    if (
        is_compiling()
        or dispatch_modes() > 0
        or function_modes() > 0
        or jit_is_tracing()
        or functorch_is_active()
    ):
        return True
    for x in tensors:
        if x is not None and (
            type(x) not in _PLAIN_TYPES or x.is_neg() or is_lazy_zero(x) or is_batched_gradient(x)
        ):
            return True
    return False


def is_plain_python() -> bool:
    """Whether no tracer and no transform is at work, so that values may decide what runs."""
    return not (is_compiling() or functorch_is_active() or jit_is_tracing())


def under_torch_func() -> bool:
    """Whether an eager transform such as `torch.func.grad` or `vmap` is running."""
    return not is_compiling() and functorch_is_active()


def is_mapped_over(*tensors: Tensor | None) -> bool:
    """Whether `torch.vmap` maps over any of these, so that each example has values of its own."""
    return under_torch_func() and any(x is not None and is_mapped(x) for x in tensors)


def values_are_known(*tensors: Tensor | None) -> bool:
    """Whether Python may read values or branch on them: these tensors', if any are given."""
    return not is_compiling() and not (functorch_is_active() and is_mapped_over(*tensors))


@constant_when_traced  # Dynamo itself (torch 2.11) takes it for true under torch.compile too
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


@constant_when_traced  # Dynamo itself takes `is_in_onnx_export()` for false
def _exporting_to_onnx() -> bool:
    onnx = sys.modules.get("torch.onnx")  # importing it takes long
    return onnx is not None and onnx.is_in_onnx_export()


def runs_forward_only() -> bool:
    """False where a derivative may be taken although no tensor says so, or a graph is saved."""
    if is_compiling():
        return not (active_transforms() or _exporting_to_onnx())
    return not (functorch_is_active() or jit_is_tracing() or forward_mode_is_active())


def refuse_onnx_export() -> None:
    if _exporting_to_onnx():
        raise NotImplementedError(
            "varattn's kernels cannot be exported to ONNX; export with PyTorch's own attention, "
            'which in transformers is attn_implementation="sdpa"'
        )


def closures_are_readable() -> bool:
    """Before torch 2.14, traced code cannot look at what a closure holds."""
    return TRACES_CLOSURES or not is_compiling()


def can_leave_the_graph() -> bool:
    return not is_compiling() or (not is_exporting() and may_break_graph())


class _Paused(threading.local):
    compiler: Any = None  # that of the torch.compile around us, if we have left its graph


_paused = _Paused()


def outside_the_graph(function: Any, /, *args: Any) -> Any:
    """Run it as plain Python under torch.compile too. It may go back by `inside_the_graph`."""
    if is_compiling():
        break_graph("varattn reads the batch's values here")
    compiler, before = set_compiler(None), _paused.compiler
    try:
        _paused.compiler = before if compiler is None else compiler
        return function(*args)
    finally:
        _paused.compiler = before
        set_compiler(compiler)


@contextlib.contextmanager
def no_way_back() -> Iterator[None]:
    """Inside this, `inside_the_graph` compiles nothing."""
    before = _paused.compiler
    try:
        _paused.compiler = None
        yield
    finally:
        _paused.compiler = before


def has_left_a_graph() -> bool:
    return _paused.compiler is not None


def let_vary(values: Iterable[Any], size: int | None = None) -> None:
    """Have the next graph take any length on all of their axes, or on those of this `size`."""
    for x in values if has_left_a_graph() else ():
        if isinstance(x, Tensor):
            mark_dynamic(x, [n for n, length in enumerate(x.shape) if size in (None, length)])


def inside_the_graph(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or (compiler := _paused.compiler) is None:
        return function(*args, **kwargs)
    try:
        _paused.compiler = None
        set_compiler(compiler)
        return function(*args, **kwargs)
    finally:
        set_compiler(None)
        _paused.compiler = compiler


only_inlined(outside_the_graph, inside_the_graph)
