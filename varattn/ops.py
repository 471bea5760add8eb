"""Autograd and torch.library, once for all backends.

An eager call runs a ready launch inside an autograd Function. A traced call runs the op
`varattn::attention_forward`, whose gradient is `varattn::attention_backward`. Whatever depends on
values, the environment or the hardware happens inside those ops, where a tracer does not look.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from varattn import tracing, vmap
from varattn.backends.boundaries import may_read, read_sequences
from varattn.backends.call import TENSOR_FIELDS, Call, Outputs, Upstream
from varattn.backends.launch import AnyLaunch, Launch, launch_for
from varattn.internals import forward_mode_is_active

CALL_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor cu_q, Tensor cu_k, Tensor? used_q, Tensor? used_k, "
    "Tensor? parents, Tensor? bidirectional, Tensor? block_table, Tensor? slots, "
    "Tensor? slopes, Tensor? sinks, Tensor? seed, "
    "SymInt longest_q, SymInt longest_k, SymInt left, SymInt right, float scale, float softcap, "
    "float dropout_p, str? backend, SymInt splits"
)
UPSTREAM_SCHEMA = "Tensor dout, Tensor? dlse, Tensor out, Tensor stats"
_CALL_FIELDS, _UPSTREAM_FIELDS = len(Call._fields), len(Upstream._fields)
_DIFFERENTIABLE = ("q", "k", "v", "sinks")
_SAVED = 2 + TENSOR_FIELDS  # the output, the statistics and the call's tensors


class PlannedVarlenAttention(torch.autograd.Function):
    """`call` holds q, k, v and the sinks too, but autograd sees only direct arguments."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        call: Call,
        launch: AnyLaunch,
        return_lse: bool,
    ) -> Tensor | tuple[Tensor, Tensor]:
        out, lse = run_and_save(ctx, call, launch)
        return (out, lse) if return_lse else out

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        dq, dk, dv, dsinks = gradients(ctx, dout, dlse)
        return dq, dk, dv, dsinks, None, None, None


def attend(call: Call, launch: AnyLaunch, return_lse: bool) -> Any:
    """Differentiable attention that launches its kernels itself."""
    if call.block_table is not None and not (torch.is_grad_enabled() or forward_mode_is_active()):
        out, lse, _ = launch.forward(call)  # a step of decoding is short, and a Function is not
        return (out, lse) if return_lse else out
    return PlannedVarlenAttention.apply(
        call.q, call.k, call.v, call.sinks, call, launch, return_lse
    )


def run_and_save(ctx: Any, call: Call, launch: AnyLaunch | None) -> tuple[Tensor, Tensor]:
    """A Function's forward, giving the output and the LSE. With no launch, it calls the op."""
    if launch is None:
        out, lse, stats = forward(*call)
        call = _safe_from_edits(call)
    else:
        out, lse, stats = launch.forward(call)
    ctx.save_for_backward(out, stats, *call[:TENSOR_FIELDS])
    ctx.scalars, ctx.launch = call[TENSOR_FIELDS:], launch
    return out, lse


def gradients(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, op: Any = None
) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, v and the sinks. `op` is the backward op, if not the usual one."""
    saved = ctx.saved_tensors
    out, stats, call = saved[0], saved[1], Call(*(saved[2:_SAVED] + ctx.scalars))
    dout = torch.zeros_like(out) if dout is None else dout
    # Under create_graph=True, it is the op that refuses a second derivative.
    if tracing.needs_dispatcher(dout, dlse, out) or torch.is_grad_enabled() or ctx.launch is None:
        fields = (dout, dlse, out, stats, *call, *saved[_SAVED:])
        op = backward if op is None else op
        if tracing.under_torch_func():
            op = functools.partial(_TransformedGradient.apply, op)
        dq, dk, dv, dsinks = op(*fields)
    else:
        dq, dk, dv, dsinks = ctx.launch.backward(call, dout, dlse, out, stats)
    return dq, dk, dv, None if call.sinks is None else dsinks.to(call.sinks.dtype)


def define(name: str, extras: str, resolve: Callable[..., tuple[Call, Launch]]) -> tuple[Any, Any]:
    """Register the ops `varattn::{name}_forward` and `_backward`, with their fakes and autograd.

    They take a Call's fields, and then the tensors whose schema is `extras`. When an op runs,
    `resolve(call, *those_tensors)` gives the call to make and its launch.
    """

    def run_forward(*fields: Any) -> tuple[Tensor, ...]:
        call, launch = resolve(Call(*fields[:_CALL_FIELDS]), *fields[_CALL_FIELDS:])
        if may_read(call.cu_q):
            read_sequences(call)
        return tuple(launch.forward(call))

    def run_backward(*fields: Any) -> tuple[Tensor, ...]:
        upstream, fields = Upstream(*fields[:_UPSTREAM_FIELDS]), fields[_UPSTREAM_FIELDS:]
        call, launch = resolve(Call(*fields[:_CALL_FIELDS]), *fields[_CALL_FIELDS:])
        dq, dk, dv, dsinks = launch.backward(call, *upstream)
        return dq, dk, dv, upstream.stats.new_empty(0) if dsinks is None else dsinks

    def differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: Any) -> Any:
        return *_for_each_field(gradients(ctx, dout, dlse, backward_op)), *[None] * extras.count(
            "Tensor"
        )

    forward_op = torch.library.custom_op(
        f"varattn::{name}_forward",
        run_forward,
        mutates_args=(),
        schema=f"({CALL_SCHEMA}{extras}) -> (Tensor, Tensor, Tensor)",
    )
    backward_op = torch.library.custom_op(
        f"varattn::{name}_backward",
        run_backward,
        mutates_args=(),
        schema=f"({UPSTREAM_SCHEMA}, {CALL_SCHEMA}{extras}) -> (Tensor, Tensor, Tensor, Tensor)",
    )
    forward_op.register_fake(_fake_forward)
    backward_op.register_fake(_fake_backward)
    forward_op.register_autograd(differentiate, setup_context=_save_from_op)
    backward_op.register_autograd(_refuse_second_derivative)
    forward_op.register_vmap(vmap.rule(forward_op, Call._fields, ("out", "dlse", "stats")))
    names = Upstream._fields + Call._fields
    backward_op.register_vmap(vmap.rule(backward_op, names, _DIFFERENTIABLE))
    return forward_op, backward_op


def _for_each_field(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(map(dict(zip(_DIFFERENTIABLE, grads, strict=True)).get, Call._fields))


def _fake_forward(*fields: Any) -> tuple[Tensor, ...]:
    return tuple(Outputs.empty(Call(*fields[:_CALL_FIELDS])))


def _fake_backward(*fields: Any) -> tuple[Tensor, ...]:
    call = Call(*fields[_UPSTREAM_FIELDS:][:_CALL_FIELDS])
    dq, dk, dv = (x.new_empty(x.shape) for x in (call.q, call.k, call.v))
    heads = 0 if call.sinks is None else call.q.shape[1]
    return dq, dk, dv, dq.new_empty(heads, dtype=call.sum_dtype)


def _save_from_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    out, _, stats = output
    ctx.mark_non_differentiable(stats)
    ctx.set_materialize_grads(False)  # an unused LSE then costs no tensor of zeros
    # `gradients` reads these as it does those of `run_and_save`, with the op's extras at the end.
    call = _safe_from_edits(Call(*inputs[:_CALL_FIELDS]))
    ctx.save_for_backward(out, stats, *call[:TENSOR_FIELDS], *inputs[_CALL_FIELDS:])
    ctx.scalars, ctx.launch = call[TENSOR_FIELDS:], None


def _safe_from_edits(call: Call) -> Call:
    """NumPy may share a CPU tensor's memory, and autograd does not notice when it writes there."""
    copy: Any = tracing.choose(Tensor.clone, _copy)
    return call.with_indices(copy) if call.cu_q.is_cpu else call


@torch.library.custom_op("varattn::copy", mutates_args=())
def _copy(x: Tensor) -> Tensor:
    """`clone`, which the compiler can neither remove nor put off until the backward."""
    return x.clone()


_copy.register_fake(lambda x: x.clone())


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError(
        "varattn has no second derivative; use plain PyTorch attention where you differentiate "
        "a gradient"
    )


def refuse_forward_mode(*_: Any) -> None:
    raise NotImplementedError("varattn has no forward-mode derivative (jvp); use reverse mode")


class TransformedVarlenAttention(torch.autograd.Function):
    """The forward op for `torch.func`, which cannot use the autograd that an op registers."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save_from_op)
    jvp = staticmethod(refuse_forward_mode)  # type: ignore[assignment]

    @staticmethod
    def forward(*fields: Any) -> tuple[Tensor, ...]:
        return forward(*fields)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: Any) -> Any:
        return _for_each_field(gradients(ctx, dout, dlse))


class _TransformedGradient(torch.autograd.Function):
    """A backward op for `torch.func`, likewise."""

    generate_vmap_rule = True
    backward = staticmethod(_refuse_second_derivative)
    jvp = staticmethod(_refuse_second_derivative)

    @staticmethod
    def forward(op: Any, *fields: Any) -> tuple[Tensor, ...]:
        return op(*fields)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """There is nothing to save, as it has no derivative."""


forward, backward = define("attention", "", lambda call: (call, launch_for(call)))
