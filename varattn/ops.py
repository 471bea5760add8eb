"""The two torch.library ops, `varattn::forward` and `varattn::backward`, over every backend.

Whatever depends on values, the environment or the hardware happens in here, where torch.compile
does not look.
"""

from typing import Any

import torch
from torch import Tensor

from varattn import backends
from varattn.backends.boundaries import may_read, read_sequences
from varattn.backends.call import (
    LOG2_E,
    TENSOR_FIELDS,
    Call,
    Gradients,
    Outputs,
    Upstream,
    check_sizes,
)

_CALL_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor cu_q, Tensor cu_k, Tensor? used_q, Tensor? used_k, "
    "Tensor? slopes, Tensor? sinks, Tensor? seed, Tensor? extent, Tensor? real_k, "
    "SymInt longest_q, SymInt longest_k, SymInt left, SymInt right, float scale, float softcap, "
    "float dropout_p, str? backend"
)
_UPSTREAM_SCHEMA = "Tensor dout, Tensor? dlse, Tensor out, Tensor stats"
_UPSTREAM_FIELDS = len(Upstream._fields)
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None), int, float, str})


def _run_forward(call: Call) -> tuple[Tensor, ...]:
    call = call if call.extent is None else _cut_to_extent(call, call.extent)
    check_sizes(call)
    backend = backends.choose(call)
    if may_read(call.cu_q):
        read_sequences(call)
    call = _for_backend(call)
    outputs = Outputs.empty(call)
    backend.forward(call, outputs)
    return outputs


def _run_backward(*fields: Any) -> tuple[Tensor, ...]:
    dout, dlse, out, stats = fields[:_UPSTREAM_FIELDS]
    given = Call(*fields[_UPSTREAM_FIELDS:])
    call = _for_backend(given if given.extent is None else _cut_to_extent(given, given.extent))
    dlse = None if dlse is None else dlse.contiguous()
    grads = Gradients.empty(call)
    upstream = Upstream(dout, dlse, out.contiguous(), stats.contiguous())
    backends.choose(call).backward(call, upstream, grads)
    if given.scale <= 0:
        grads.dq.mul_(-1 if given.scale else 0)
    return grads.dq, grads.dk, grads.dv, _sink_gradient(call, stats, grads.delta)


def _cut_to_extent(call: Call, extent: Tensor) -> Call:
    count, longest_q, longest_k, has_holes = extent.tolist()
    used_q, used_k = (None if x is None else x[:count] for x in (call.used_q, call.used_k))
    return call._replace(
        cu_q=call.cu_q[: count + 1],
        cu_k=call.cu_k[: count + 1],
        used_q=used_q,
        used_k=used_k,
        longest_q=longest_q,
        longest_k=longest_k,
        real_k=call.real_k if has_holes else None,
        backend="torch" if has_holes else call.backend,
    )


def _for_backend(call: Call) -> Call:
    """Make the scale positive, and put slopes (B, H) and sinks (H,) in the units of q.k."""
    if call.scale <= 0:
        # The kernels take a row's maximum before they scale. Moving the sign to q is exact.
        call = call._replace(q=call.q * (-1 if call.scale else 0), scale=-call.scale or 1.0)
    if call.slopes is not None:
        slopes = call.slopes.to(call.sum_dtype).contiguous() / call.scale
        call = call._replace(slopes=slopes.expand(call.cu_q.shape[0] - 1, -1))
    if call.sinks is not None:
        call = call._replace(sinks=call.sinks.to(call.sum_dtype) / call.scale)
    return call


def _sink_gradient(call: Call, stats: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key whose value is 0, so its logit's gradient is -probability * delta."""
    if call.sinks is None:
        return stats.new_empty(0)
    row_max, log_sum = stats
    excess = (call.sinks.view(-1, 1, call.group) - row_max).clamp(max=0)
    probability = torch.exp2(excess * (call.scale * LOG2_E) - log_sum)
    return -(probability * delta).sum(dim=1).flatten()


forward = torch.library.custom_op(
    "varattn::forward",
    lambda *fields: tuple(_run_forward(Call(*fields))),
    mutates_args=(),
    schema=f"({_CALL_SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
backward = torch.library.custom_op(
    "varattn::backward",
    _run_backward,
    mutates_args=(),
    schema=f"({_UPSTREAM_SCHEMA}, {_CALL_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
)


@forward.register_fake
def _fake_forward(*fields: Any) -> tuple[Tensor, ...]:
    return tuple(Outputs.empty(Call(*fields)))


@backward.register_fake
def _fake_backward(*fields: Any) -> tuple[Tensor, ...]:
    call = Call(*fields[_UPSTREAM_FIELDS:])
    dq, dk, dv, delta = Gradients.empty(call)
    return dq, dk, dv, delta.new_empty(0 if call.sinks is None else call.q.shape[1])


def attend(call: Call) -> tuple[Tensor, ...]:
    """The forward op, for use where autograd is off."""
    return _run_forward(call) if _unobserved(call) else forward(*call)


def _unobserved(fields: tuple[Any, ...]) -> bool:
    """Whether nothing would notice the op, so that a call may skip the dispatcher's 15 us."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._is_tracing()
        or fields[0].is_meta
    ) and _PLAIN_TYPES.issuperset(map(type, fields))


def save(ctx: Any, call: Call, out: Tensor, stats: Tensor) -> None:
    """Keep on an autograd context what `gradients` needs."""
    ctx.save_for_backward(out, stats, *call[:TENSOR_FIELDS])
    ctx.scalars = call[TENSOR_FIELDS:]


def gradients(ctx: Any, dout: Tensor, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, v and the sinks."""
    out, stats, *tensors = ctx.saved_tensors
    call = Call(*tensors, *ctx.scalars)
    fields = (dout, dlse, out, stats, *call)
    dq, dk, dv, dsinks = (_run_backward if _unobserved(fields) else backward)(*fields)
    return dq, dk, dv, None if call.sinks is None else dsinks.to(call.sinks.dtype)


# An exported graph holds the ops without the Function around them, so they differentiate too.


def _save_from_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    out, _, stats = output
    ctx.mark_non_differentiable(stats)
    save(ctx, Call(*inputs), out, stats)


def _differentiate_op(ctx: Any, dout: Tensor, dlse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    by_name = dict(zip(("q", "k", "v", "sinks"), gradients(ctx, dout, dlse), strict=True))
    return tuple(by_name.get(name) for name in Call._fields)


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError(
        "varattn has no second derivative; use plain PyTorch attention where you differentiate "
        "a gradient"
    )


forward.register_autograd(_differentiate_op, setup_context=_save_from_op)
backward.register_autograd(_refuse_second_derivative)
