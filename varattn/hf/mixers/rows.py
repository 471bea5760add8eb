"""The rows of one forward pass, and how a layer that is recomputed later finds them again."""

import collections
import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from varattn import internals
from varattn.backends.forest import Indices
from varattn.hf.forward.call import thread
from varattn.hf.mixers import groups
from varattn.hf.mixers.groups import Group, Grouping
from varattn.hf.rows import Marks

_LOST = (
    "varattn cannot tell which batch this recomputed layer belongs to; checkpoint with "
    "use_reentrant=False"
)


@dataclasses.dataclass(eq=False)
class Rows:
    mixers: list[Any]
    shape: tuple[int, ...]  # the first two axes of their input
    paths: dict[int, Indices]  # for each document, the packed token in each slot, or -1
    real: Marks  # for each packed token: false if it is masked
    device: torch.device
    # The rest is for a backbone that runs padded, and whose layers are packed one at a time.
    layers: list[Any] = dataclasses.field(default_factory=list)
    slots: Indices | None = None  # as in autopack's Layout
    tokens: Indices | None = None
    source: Marks | None = None  # (B, S): the real keys of cross-attention
    whole: bool = False  # the mixers fill a cache, so they get their rows at full width
    # For each mixer that has run: whether its kernels took the documents' boundaries.
    takes_boundaries: dict[Any, bool] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def own(self) -> Grouping:
        return self._grouped(None)

    @functools.cached_property
    def crossed(self) -> Grouping:
        return self._grouped(self.source)

    @functools.cached_property
    def end_to_end(self) -> Grouping:
        """One row, for kernels that take boundaries."""
        every, row = slice(None), np.concatenate(list(self.paths.values()))[None]
        return groups.of_groups([Group(row, np.zeros(1, int), every, every)])

    def _grouped(self, source: Marks | None) -> Grouping:
        if self.whole:
            every, tokens = slice(None), np.stack(list(self.paths.values()))
            return groups.of_groups([Group(tokens, np.array(list(self.paths)), every, every)])
        # Where each call gathers weights from other ranks, all must make the same number of calls.
        once = internals.gathers_weights(self.mixers)
        cost = math.inf if once else groups.cost_of_a_call(self.device)
        return groups.grouped(self.paths, cost, source)


@dataclasses.dataclass
class _Pass:
    """What is remembered of a pass with gradients. Only its graph keeps its rows alive."""

    modules: frozenset[int]  # by their ids
    rows: Any  # a weak reference, or None if it had none
    nodes: range = range(0)  # the numbers that autograd gave the nodes of its graph


_passes = collections.deque[_Pass](maxlen=1024)


@contextlib.contextmanager
def running(mixers: list[Any], rows: Rows | None) -> Iterator[None]:
    """Around a backbone's forward. A pass with no rows is noted too, to tell it from the others."""
    modules = frozenset(map(id, mixers + (rows.layers if rows else [])))
    now, before, first = thread.now, thread.now.rows, internals.next_node_number()
    try:
        now.rows = rows, modules
        yield
    finally:
        now.rows = before
        if torch.is_grad_enabled():
            nodes = range(first, internals.next_node_number())
            _passes.appendleft(_Pass(modules, rows and weakref.ref(rows), nodes))


def rows_for(module: Any, x: Any) -> Rows | None:
    """Those of the running pass, or of the pass whose backward is now recomputing this module.

    Checkpointing comes from many libraries, and none hands a mixer anything but its arguments. But
    all recompute from inside a node of the pass's graph, and autograd numbers its nodes in order.
    """
    if thread.now.rows is not None and id(module) in thread.now.rows[1]:
        return thread.now.rows[0]
    if (node := internals.running_node_number()) is None:
        return None
    passes = [y for y in _passes.copy() if id(module) in y.modules]
    own = next((y for y in passes if node in y.nodes), None)
    if own is None:  # the model is no longer ours, or a checkpoint lies inside a reentrant one
        others = (y.rows() for y in passes if y.rows is not None)
        if any(y is not None and module in y.mixers and y.shape == x.shape[:2] for y in others):
            raise RuntimeError(_LOST)
    if own is None or own.rows is None:
        return None
    if (rows := own.rows()) is None:
        raise RuntimeError(_LOST)
    return rows


def keep_alive(rows: Rows, output: Any) -> None:
    """For as long as a backward pass can start from this output, or pass through it."""
    first: Any = output if isinstance(output, Tensor) else output[0]
    if first.grad_fn is not None:
        first.grad_fn.metadata.setdefault(__name__, []).append(rows)
