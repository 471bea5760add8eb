"""Records what enters and leaves each module in one forward pass, for `check_packing`."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Seen(NamedTuple):
    made_by: str  # the module whose code ran last: the caller for an input, itself for an output
    values: Tensor


# By the module's name, "in" or "out", the number of its call, and the tensor's place.
Record = dict[tuple[str, str, int, str], Seen]


@contextlib.contextmanager
def recorded(model: torch.nn.Module, tokens: int) -> Iterator[Record]:
    """In the order of their making, the tensors that have a batch's axis and one of `tokens`."""
    record: Record = {}
    running, calls = [""], collections.Counter[str]()

    def note(name: str, side: str, given: Any) -> None:
        for place, x in tensors_in(given):
            if x.ndim >= 3 and tokens in x.shape:
                record[name, side, calls[name], place] = Seen(running[-1], x.to("cpu", copy=True))

    def enter(name: str, module: Any, args: Any, kwargs: Any) -> None:
        calls[name] += 1
        note(name, "in", (args, kwargs))
        running.append(name)

    def leave(name: str, module: Any, args: Any, output: Any) -> None:
        note(name, "out", output)
        running.pop()

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                continue
            # Ours come first and last, so that a module answers for its other hooks too.
            before = functools.partial(enter, name)
            hooks.enter_context(
                module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            )
            hooks.enter_context(module.register_forward_hook(functools.partial(leave, name)))
        yield record


def tensors_in(given: Any, place: str = "") -> Iterator[tuple[str, Tensor]]:
    """The floating-point tensors inside tuples, lists and dicts, each with its keys."""
    if isinstance(given, Tensor) and given.is_floating_point():
        yield place or "output", given
    elif isinstance(given, (tuple, list, dict)):
        for key, x in given.items() if isinstance(given, dict) else enumerate(given):
            yield from tensors_in(x, f"{place}.{key}" if place else str(key))
