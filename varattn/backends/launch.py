"""A call made ready: its backend is chosen and each pass prepared, so a repeat only launches."""

import logging
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends.cuda import matmul

from varattn import backends
from varattn.backends import late_errors, tuning
from varattn.backends.call import (
    LENGTH_CLASSES,
    LOG2_E,
    NO_GRADIENT_OVER_A_CACHE,
    TENSOR_FIELDS,
    UNBOUNDED,
    Allocator,
    BackwardPass,
    Call,
    ForwardPass,
    Memo,
    Outputs,
    Upstream,
    check_sizes,
    length_class,
)
from varattn.backends.tuning import Choice
from varattn.diagnostics import logger

# Launches by all that they depend on. They hold no tensor, so plans of equal shapes share them.
ready: dict[Hashable, "Launch"] = {}
_MOST_READY = 256  # most batches bring new lengths, and so new keys
_chosen: dict[Hashable, "_Choices"] = {}  # by all that the choice looks at


def layout(x: Any) -> Hashable:
    """All that a launch may assume of a tensor: everything but its address and its values."""
    return x if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16)


def make_ready(key: Hashable, call: Call, default_backend: str) -> "Launch":
    """A new launch for this call, kept in `ready` for later calls with the same key."""
    check_sizes(call)
    q, v = call.q, call.v
    kind = (
        q.device, q.dtype, q.shape[1:], v.shape[-2:], v.ndim, call.backend, default_backend,
        q.shape[0] == v.shape[0], call.left == UNBOUNDED, call.right == 0, call.softcap == 0,
        call.slopes is None, call.dropout_p == 0, call.parents is None, call.bidirectional is None,
        call.sinks is None,
    )  # fmt: skip
    if kind not in _chosen:
        _chosen[kind] = _Choices(call, default_backend)
    if len(ready) >= _MOST_READY:
        ready.clear()
    choices = _chosen[kind]
    choice = choices.only or choices.by_length[length_class(call)]
    launch = ready[key] = Launch(call, choice, choices)
    if logger.isEnabledFor(logging.DEBUG):
        _log(call, choice)
    return launch


def _log(call: Call, choice: Choice) -> None:
    backend: Any = backends.BACKENDS[choice.backend]
    tiles = "tiles that are fixed"
    if choice.tiles is not None:
        tiles = f"a tuning record's tiles {tuple(choice.tiles)}"
    elif choice.backend in tuning.TILE_TYPES:
        tiles = f"the table's tiles {tuple(backend.table_tiles(call))}"
    shapes = f"q {tuple(call.q.shape)} and k {tuple(call.k.shape)} in {call.q.dtype}"
    logger.debug("%s run on backend %r, with %s", shapes, choice.backend, tiles)


def launch_for(call: Call) -> "Launch":
    """The launch for a call that comes with no plan, as a compiled graph's does."""
    default_backend, precision = backends.default_name(), matmul.fp32_precision
    key = (*map(layout, call[:TENSOR_FIELDS]), call[TENSOR_FIELDS:], default_backend, precision)
    return ready.get(key) or make_ready(key, call, default_backend)


def forget() -> None:
    """Drop every launch and choice, for a test that changes what the backends can do."""
    ready.clear()
    _chosen.clear()
    tuning.in_force.cache_clear()


class _Choices:
    """What one kind of layer runs on.

    Where short and long packs get different kernels, the first pass compiles both, so that no
    later step of training stalls.
    """

    def __init__(self, call: Call, default_backend: str) -> None:
        self.by_length = {x: backends.choose(call, default_backend, x) for x in LENGTH_CLASSES}
        short, long = self.by_length.values()
        self.only = short if short == long else None
        self.forwards_to_compile = [] if self.only else [short, long]
        self.backwards_to_compile = self.forwards_to_compile.copy()


class Launch:
    """Runs calls that have the scalars and the tensor layouts of the one that it was made for."""

    def __init__(self, call: Call, choice: Choice, others: _Choices | None = None) -> None:
        self.backend = backend = backends.BACKENDS[choice.backend]
        self.uses_a_memo = getattr(backend, "USES_A_MEMO", False)
        self._tiles, self._others = choice.tiles, others
        on_gpu = choice.backend in tuning.TILE_TYPES
        self._mailbox = late_errors.mailbox_of(call.q.device) if on_gpu else None
        self.scalars: tuple[Any, ...] = call[TENSOR_FIELDS:]
        self._rescales = call.scale <= 0 or call.slopes is not None or call.sinks is not None
        self._allocate = Allocator(call)
        self._forward: ForwardPass | None = None
        self._backwards: dict[Hashable, BackwardPass] = {}

    def forward(self, call: Call, *memo: Memo) -> Outputs:
        if (mailbox := self._mailbox) and (mailbox.word or mailbox.pending):
            mailbox.look()
        if self._rescales:
            call = _in_units_of_qk(call)
        if self._forward is None:
            self._forward = self.backend.prepare_forward(call, self._tiles)
            if self._others:
                for name, tiles in self._others.forwards_to_compile:
                    backends.BACKENDS[name].prepare_forward(call, tiles)
                self._others.forwards_to_compile = []
        outputs = self._allocate.outputs(call.q)
        self._forward(call, outputs, *memo)
        return outputs

    def backward(
        self,
        given: Call,
        dout: Tensor,
        dlse: Tensor | None,
        out: Tensor,
        stats: Tensor,
        *memo: Memo,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The gradients of q, k, v and the sinks."""
        if given.block_table is not None:
            raise RuntimeError(NO_GRADIENT_OVER_A_CACHE)
        if (mailbox := self._mailbox) and (mailbox.word or mailbox.pending):
            mailbox.look()
        call = _in_units_of_qk(given) if self._rescales else given
        dlse = None if dlse is None else dlse.contiguous()
        q, k, v, out, stats = call.q, call.k, call.v, out.contiguous(), stats.contiguous()
        upstream = Upstream(dout, dlse, out, stats)
        # Autograd keeps the forward's shapes and dtypes, but a saved-tensor hook may move a tensor.
        key = (
            q.stride(), k.stride(), v.stride(), dout.stride(), dlse is None,
            q.data_ptr() % 16, k.data_ptr() % 16, v.data_ptr() % 16, dout.data_ptr() % 16,
            out.data_ptr() % 16, stats.data_ptr() % 16,
            q.dtype is torch.float32 and matmul.fp32_precision,
        )  # fmt: skip
        run = self._backwards.get(key)
        if run is None:
            run = self._backwards[key] = self.backend.prepare_backward(call, upstream, self._tiles)
            if self._others:
                for name, tiles in self._others.backwards_to_compile:
                    backends.BACKENDS[name].prepare_backward(call, upstream, tiles)
                self._others.backwards_to_compile = []
        grads = self._allocate.gradients(q)
        run(call, upstream, grads, *memo)
        dq, dk, dv, delta = grads
        if given.scale <= 0:
            dq.mul_(-1 if given.scale else 0)
        if call.sinks is None:
            return dq, dk, dv, None
        return dq, dk, dv, _sink_gradient(call, call.sinks, stats, delta)


class LaunchWithMemo(NamedTuple):
    """A launch as one plan runs it. Autograd keeps this, so the backward finds the memo too."""

    launch: Launch
    memo: Memo

    def forward(self, call: Call) -> Outputs:
        return self.launch.forward(call, self.memo)

    def backward(
        self, given: Call, dout: Tensor, dlse: Tensor | None, out: Tensor, stats: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        return self.launch.backward(given, dout, dlse, out, stats, self.memo)


AnyLaunch = Launch | LaunchWithMemo


def _in_units_of_qk(call: Call) -> Call:
    """Make the scale positive, and divide the slopes and the sinks by it."""
    if call.scale <= 0:
        # The kernels take a row's maximum before they scale. Moving the sign to q is exact.
        call = call._replace(q=call.q * (-1 if call.scale else 0), scale=-call.scale or 1.0)
    if call.slopes is not None:
        call = call._replace(slopes=call.slopes.to(call.sum_dtype).contiguous() / call.scale)
    if call.sinks is not None:
        call = call._replace(sinks=call.sinks.to(call.sum_dtype) / call.scale)
    return call


def _sink_gradient(call: Call, sinks: Tensor, stats: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key whose value is 0, so its logit's gradient is -probability * delta."""
    row_max, log_sum = stats
    excess = (sinks.view(-1, 1, call.group) - row_max).clamp(max=0)
    probability = torch.exp2(excess * (call.scale * LOG2_E) - log_sum)
    return -(probability * delta).sum(dim=1).flatten()
