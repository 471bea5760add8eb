"""What stands around the call of a mixer, and of a layer that is packed by itself."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from varattn import internals, tracing
from varattn.hf import MIXES
from varattn.hf.activations import without_own_hooks
from varattn.hf.forward.call import thread
from varattn.hf.forward.documents import CU, SEQ_IDX
from varattn.hf.mixers import table
from varattn.hf.mixers.arguments import FOR_THE_LAYER, SOURCES, Cutter
from varattn.hf.mixers.rows import Rows, keep_alive, rows_for, running
from varattn.hf.patches import around_method
from varattn.hf.rows import spread, take, to_device

Run = Callable[[dict[Any, Any]], Any]  # calls a module with arguments that are keyed by name
_IN_ONE_GRAPH = (
    "varattn must run this layer with each document in a row of its own, which breaks the graph; "
    "compile the model without fullgraph=True"
)
_tested: Any = weakref.WeakKeyDictionary()  # see `_takes_boundaries`


@contextlib.contextmanager
def in_rows(backbone: Any, rows: Rows) -> Iterator[None]:
    """Inside this, its mixers and layers run as it says. Their classes are patched for good."""
    for module in rows.mixers + rows.layers:
        _patch(table.upstream_class(module))
        module.__dict__[MIXES] = True
    backbone.__dict__[MIXES] = True
    with running(rows.mixers, rows.shape, rows):
        yield


@functools.cache
def _patch(kind: Any) -> None:
    """`__call__` is outside the hooks, and outside any forward that a library has replaced."""
    around_method(kind, "__call__", _call)
    # torch.compile limits the graphs of one code object, which all such methods would share.
    kind.__call__.__code__ = kind.__call__.__code__.replace()
    internals.only_inlined(kind.__call__)


def _call(theirs: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if MIXES not in module.__dict__:
        return theirs(module, *args, **kwargs)
    if not tracing.can_leave_the_graph():
        if thread.now.rows is not None and thread.now.rows[0] is not None:
            raise NotImplementedError(_IN_ONE_GRAPH)
        return theirs(module, *args, **kwargs)
    return tracing.outside_the_graph(
        _dispatch, functools.partial(theirs, module), module, args, kwargs
    )


def _dispatch(function: Any, module: Any, args: Any, kwargs: Any) -> Any:
    names = _parameters(table.upstream_class(module))
    keys = [*names, *range(len(names), len(args))][: len(args)]
    given = {**dict(zip(keys, args, strict=True)), **kwargs}

    def run(arguments: dict[Any, Any]) -> Any:
        keywords = {name: x for name, x in arguments.items() if name not in keys}
        return function(*(arguments[name] for name in keys), **keywords)

    rows = rows_for(module, given[names[0]])
    if rows is None:
        return tracing.inside_the_graph(function, *args, **kwargs)
    output = (_mix if module in rows.mixers else _run_layer)(module, rows, names, given, run)
    keep_alive(rows, output)
    return output


@functools.cache
def _parameters(kind: Any) -> tuple[str, ...]:
    every = list(inspect.signature(kind.forward).parameters.values())[1:]
    return tuple(x.name for x in every if x.kind is x.POSITIONAL_OR_KEYWORD)


def _run_layer(layer: Any, rows: Rows, names: Any, given: Any, run: Run) -> Any:
    """Its input and its output are padded. All else that it gets is only for its mixers."""
    assert rows.slots is not None
    assert rows.tokens is not None
    tokens = rows.tokens
    if given[names[0]].shape[:2] != tokens.shape:  # a hook replays it, already packed
        return run(given)
    by_token = (name for name in (names[0], *FOR_THE_LAYER) if isinstance(given.get(name), Tensor))
    packed = {name: take(given[name].flatten(0, 1), rows.slots)[None] for name in by_token}
    tracing.let_vary(packed.values(), len(rows.slots))
    output, axes = tracing.inside_the_graph(run, given | packed), packed[names[0]].ndim

    def padded(x: Any) -> Any:
        is_packed = isinstance(x, Tensor) and 2 < x.ndim <= axes and x.shape[:2] == rows.shape
        return spread(x[0], tokens) if is_packed else x

    return padded(output) if isinstance(output, Tensor) else type(output)(map(padded, output))


def _mix(mixer: Any, rows: Rows, names: Any, given: Any, run: Run) -> Any:
    x = given[names[0]]
    if x.shape[:2] != rows.shape:
        raise NotImplementedError(
            f"{type(mixer).__name__} got a batch of shape {tuple(x.shape[:2])}, where varattn "
            f"expected {rows.shape}; pad instead of packing, without autopack"
        )
    crosses = any(given.get(name) is not None for name in SOURCES)
    grouping, boundaries = rows.crossed if crosses else rows.own, {}
    if mixer not in rows.takes_boundaries:  # a recomputation must make the same choice
        rows.takes_boundaries[mixer] = _takes_boundaries(mixer, rows, x)
    if rows.takes_boundaries[mixer]:
        grouping, boundaries = rows.end_to_end, _boundaries(map(len, rows.paths.values()), x.device)
    batch = None if rows.tokens is None else rows.tokens.shape
    cutter = Cutter(grouping, rows.shape, rows.real, batch, names)
    columns = zip(*(cutter.each(name, y) for name, y in given.items()), strict=True)
    return cutter.joined([run(dict(zip(given, y, strict=True)) | boundaries) for y in columns])


def _boundaries(lengths: Any, device: torch.device) -> dict[str, Tensor]:
    """As flash-linear-attention takes them, and as causal-conv1d and mamba-ssm do."""
    lengths = list(lengths)
    numbers = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[None]
    cu = np.cumsum([0, *lengths], dtype=np.int32)
    return {CU: to_device(cu, device), SEQ_IDX: to_device(numbers, device)}


def _takes_boundaries(mixer: Any, rows: Rows, x: Tensor) -> bool:
    """Which kernels it calls depends on what is installed, so it is tested once on a tiny row."""
    is_recurrent = table.is_recurrent(mixer) and not rows.layers
    # A test would add calls that other ranks, or selective checkpointing, do not expect.
    if not is_recurrent or tracing.needs_dispatcher() or internals.gathers_weights([mixer]):
        return False
    results, key = _tested.setdefault(mixer, {}), (x.device, x.dtype, mixer.training)
    if key not in results:
        results[key] = _keeps_documents_apart(mixer, x)
    return results[key]


def _keeps_documents_apart(mixer: Any, like: Tensor) -> bool:
    """Whether a document's result depends on the one before it only if no boundary is given."""
    gpus, results = [like.device] if like.is_cuda else [], []
    noise = torch.randn(2, 32, *like.shape[2:], generator=torch.Generator(), device="cpu").to(like)
    noise[1, 16:] = noise[0, 16:]
    try:
        with torch.no_grad(), without_own_hooks(mixer), running([mixer], (), None):
            for keywords in (_boundaries([16, 16], like.device), {}):
                for row in noise:
                    with torch.random.fork_rng(gpus):  # dropout then draws alike
                        results.append(mixer(row[None], **keywords)[0, 16:])
    except Exception:  # as transformers raises, where it has no kernel that takes them
        return False
    finally:
        torch.clear_autocast_cache()  # or the real call would use casts that have no gradient
    return results[0].equal(results[1]) and not results[2].equal(results[3])


internals.only_inlined(_call, _dispatch)
