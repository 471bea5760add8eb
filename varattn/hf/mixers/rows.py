"""The rows of one forward pass, and how a layer that is recomputed later finds them again."""

import collections
import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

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
    "varattn cannot tell which batch this recomputed layer belongs to; run the forward passes "
    "on one thread, and keep their outputs until the backward pass"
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


class _Pass(NamedTuple):
    """What is remembered of a pass with gradients. Only its graph keeps its rows alive."""

    modules: frozenset[int]  # by their ids
    shapes: tuple[Any, ...]  # the first two axes of their inputs
    rows: Any  # a weak reference, or None if it had none
    nodes: range  # the numbers that autograd gave the nodes of its graph


_passes = collections.deque[_Pass](maxlen=1024)
# For each module that a running backward pass has recomputed: that pass's id, and the rows.
_recomputed: Any = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def running(mixers: list[Any], shape: tuple[int, ...], rows: Rows | None) -> Iterator[None]:
    """Around a backbone's forward. A pass with no rows is noted too, to tell it from the others."""
    modules = mixers + (rows.layers if rows else [])
    for module in modules if _recomputed else ():
        _recomputed.pop(module, None)  # in case an exception ended that backward pass
    now, before, first = thread.now, thread.now.rows, internals.next_node_number()
    ids = frozenset(map(id, modules))
    try:
        now.rows = rows, ids
        yield
    finally:
        now.rows = before
        if torch.is_grad_enabled():
            shapes = (shape,) if rows is None or rows.tokens is None else (shape, rows.tokens.shape)
            nodes = range(first, internals.next_node_number())
            _passes.appendleft(_Pass(ids, shapes, rows and weakref.ref(rows), nodes))


def rows_for(module: Any, x: Tensor) -> Rows | None:
    """Those of the running pass, or of the pass whose backward is now recomputing this module."""
    if thread.now.rows is not None and id(module) in thread.now.rows[1]:
        return thread.now.rows[0]
    if (node := internals.running_node_number()) is None:
        return None
    backward = internals.running_backward_id()
    outer, rows = _recomputed.get(module, (backward, None))
    if outer == backward:  # otherwise this checkpoint lies inside a reentrant one
        rows = _of_the_pass_that_made(node, module, tuple(x.shape[:2]))
        _recomputed[module] = backward, rows
        internals.after_this_backward(lambda: _recomputed.pop(module, None))
    return rows


def _of_the_pass_that_made(node: int, module: Any, shape: tuple[int, ...]) -> Rows | None:
    """Many libraries checkpoint, and none hands a mixer anything but its arguments.

    But all recompute from inside a node of the pass's graph, and each thread numbers its nodes.
    """
    alike = [x for x in _passes.copy() if id(module) in x.modules and shape in x.shapes]
    own = [x for x in alike if node in x.nodes]
    found = {x.rows and x.rows() for x in own if x.rows is None or x.rows()}
    if len(found) == 1:
        return found.pop()
    if own or any(x.rows and x.rows() and module in x.rows().mixers for x in alike):
        raise RuntimeError(_LOST)
    return None  # the pass was not ours


def keep_alive(rows: Rows, output: Any) -> None:
    """For as long as a backward pass can start from this output, or pass through it."""
    first: Any = output if isinstance(output, Tensor) else output[0]
    if first.grad_fn is not None:
        first.grad_fn.metadata.setdefault(__name__, []).append(rows)
