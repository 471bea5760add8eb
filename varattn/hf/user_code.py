"""Tells a user's hooks and layers, which may act on a whole row, from those of known libraries."""

import functools
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from varattn.internals import hook_tables

# What these put around a forward passes the call on unchanged.
_PASSING_ON = ("transformers.", "kernels.", "accelerate.", "torch.", "varattn.")
# Their layers and hooks treat each token by itself. PEFT's methods are judged in `models`.
_KNOWN = (*_PASSING_ON, "peft.", "trl.", "deepspeed.", "bitsandbytes.", "torchao.", "liger_kernel.")
_BY_THE_BATCH = ("torch.ao.",)  # its observers choose their scales from all the slots
_MIXERS = (nn.Conv1d, nn.RNNBase, nn.MultiheadAttention, nn.BatchNorm1d, nn.AdaptiveAvgPool1d)


def origins(function: Any) -> list[str]:
    """The full names of a function and of all that it wraps, whatever `functools.wraps` says."""
    code, wrapped = function, getattr(function, "__wrapped__", None)
    while isinstance(code, functools.partial) or hasattr(code, "__func__"):
        code = code.func if isinstance(code, functools.partial) else code.__func__
    name = f"{type(code).__module__}.{type(code).__name__}"
    if hasattr(code, "__globals__"):
        own = getattr(code.__code__, "co_qualname", code.__code__.co_name)  # from Python 3.11
        name = f"{code.__globals__.get('__name__')}.{own} (line {code.__code__.co_firstlineno})"
    return [name] if wrapped is None else [name, *origins(wrapped)]


def passes_on(forward: Any) -> bool:
    """Whether it is transformers' own, or only passes the call on to that."""
    return all(name.startswith(_PASSING_ON) for name in origins(forward))


def unknown(function: Any) -> str | None:
    """The name of the first code in it that is not a known library's."""
    names = origins(function)
    return next((x for x in names if x.startswith(_BY_THE_BATCH) or not x.startswith(_KNOWN)), None)


def hooks_on(modules: Iterable[Any]) -> list[Any]:
    return [hook for table in hook_tables(modules) for hook in list(table.values())]


def own_hook(modules: Iterable[Any]) -> str | None:
    return next(filter(None, map(unknown, hooks_on(modules))), None)


def own_layers(modules: Iterable[Any], trusted: Collection[str] = ()) -> list[str]:
    """The forwards that a user has written or put in place, and torch's layers that mix tokens."""
    # Modules of one class have the same forward, unless it was replaced.
    distinct = {id(x) if "forward" in x.__dict__ else type(x): x for x in modules}.values()
    names = (type(x).__name__ if isinstance(x, _MIXERS) else unknown(x.forward) for x in distinct)
    return [name for name in names if name is not None and name not in trusted]
