"""Runs a model without disturbing it, and records what enters and leaves each module."""

import collections
import contextlib
import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from varattn import internals, tracing
from varattn.hf import user_code

# By a module's name, "in" or "out", the number of its call, and the tensor's place. With a tensor
# is the module whose code ran last: the caller for an input, and the module itself for an output.
Record = dict[tuple[str, str, int, str], tuple[str, Tensor]]


@contextlib.contextmanager
def recorded(model: torch.nn.Module, tokens: int) -> Iterator[Record]:
    """In the order of their making, the tensors that have a batch's axis and one of `tokens`."""
    record: Record = {}
    running, calls = [""], collections.Counter[str]()

    def note(name: str, side: str, given: Any) -> None:
        for place, x in tensors_in(given):
            if x.ndim >= 3 and tokens in x.shape:
                record[name, side, calls[name], place] = running[-1], x.to("cpu", copy=True)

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
            register = functools.partial(module.register_forward_pre_hook, with_kwargs=True)
            hooks.enter_context(register(functools.partial(enter, name), prepend=True))
            hooks.enter_context(module.register_forward_hook(functools.partial(leave, name)))
        yield record


def tensors_in(given: Any, place: str = "") -> Iterator[tuple[str, Tensor]]:
    """The floating-point tensors inside tuples, lists and dicts, each with its keys."""
    if isinstance(given, Tensor) and given.is_floating_point():
        yield place or "output", given
    elif isinstance(given, (tuple, list, dict)):
        for key, x in given.items() if isinstance(given, dict) else enumerate(given):
            yield from tensors_in(x, f"{place}.{key}" if place else str(key))


@contextlib.contextmanager
def undisturbed(model: torch.nn.Module) -> Iterator[None]:
    """Evaluate with no gradients and compile nothing. Then put back all that a pass may change.

    Weights that are still zero get random values meanwhile, as they would hide what they gate.
    """
    modules = list(model.modules())
    local = (x for x in model.parameters() if type(x.data) is Tensor and not x.is_meta)
    zeros = [(x, x.data) for x in local if x.requires_grad and not x.any()]
    lists = [(x, x[:]) for part in modules for x in vars(part).values() if type(x) is list]
    # A forward may set attributes, as dynamic RoPE does, and replace or edit its buffers.
    attributes = [
        (x, list(x.items())) for part in modules for x in internals.attribute_tables(part)
    ]
    buffers = [(x, internals.edit_count(x), x.clone()) for x in model.buffers()]
    modes = [module.training for module in modules]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = {x.device.index for x in model.parameters() if x.is_cuda}
    try:
        with (
            torch.random.fork_rng(gpus),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            tracing.no_way_back(),
        ):
            for weight, zero in zeros:
                weight.data = torch.randn_like(zero) / 20
            model.eval()
            yield
    finally:
        for weight, zero in zeros:
            weight.data = zero
        for items, before in lists:
            items[:] = before
        for module, training in zip(modules, modes, strict=True):
            if module.training != training:  # `train` may do more than set a flag
                module.train(training)
        for table, before in attributes:
            for name, value in before:
                table[name] = value
        for buffer, edits, values in buffers:
            if internals.edit_count(buffer) != edits:
                buffer.detach().copy_(values)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.clear_autocast_cache()  # or a later pass would use casts that have no gradient


@contextlib.contextmanager
def without_own_hooks(model: torch.nn.Module) -> Iterator[None]:
    """A user's hooks may count or collect what they see. Those of known libraries must run."""
    tables = [(hooks, dict(hooks)) for hooks in internals.hook_tables(model.modules())]
    try:
        for hooks, before in tables:
            for key in (key for key, hook in before.items() if user_code.unknown(hook)):
                del hooks[key]
        yield
    finally:
        for hooks, before in tables:
            in_order = before | hooks
            hooks.clear()
            hooks.update(in_order)
