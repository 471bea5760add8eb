"""`varlen_attention` and the autograd Function behind it."""

from typing import Any

import torch
from torch import Tensor

from varattn import ops
from varattn.plan.checks import NO_WINDOW, Options, describe_call


class VarlenAttention(torch.autograd.Function):
    """`VarlenAttention.apply(q, k, v, cu_seqlens, max_seqlen, causal, softmax_scale)` gives `out`.

    The arguments are those of `varlen_attention`. Any further ones are private.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens: Tensor,
        max_seqlen: int | Tensor | None = None,
        causal: bool = False,
        softmax_scale: float | None = None,
        _sinks: Tensor | None = None,
        _options: Options | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        options = Options() if _options is None else _options
        call = describe_call(
            q, k, v, cu_seqlens, max_seqlen, causal, softmax_scale, _sinks, options
        )
        out, lse, stats = ops.attend(call)
        ops.save(ctx, call, out, stats)
        return (out, lse) if options.return_lse else out

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        dq, dk, dv, dsinks = ops.gradients(ctx, dout, dlse)
        return dq, dk, dv, None, None, None, None, dsinks, None


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor | None = None,
    *,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softmax_scale: float | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention over sequences packed end to end, each of which sees only itself.

    In a sequence of Lq queries and Lk keys, query i sits at position p = i + Lk - Lq.

    Args:
        q: (Tq, H, D), with any strides.
        k: (Tk, Hkv, D). H is a multiple of Hkv.
        v: (Tk, Hkv, Dv).
        cu_seqlens: (B + 1,) int32 or int64 on q's device. Sequence b owns rows `cu_seqlens[b]` up
            to `cu_seqlens[b + 1]`. Rows that no sequence uses get an output and gradients of 0.
        max_seqlen: The longest length, as a hint for speed. The result is right whatever it is.
        cu_seqlens_k: The keys' boundaries, where they differ from the queries'.
        max_seqlen_k: The same hint for the keys.
        seqused_q: (B,). Use only the first n query rows of each sequence.
        seqused_k: (B,). Use only the first n key rows of each sequence.
        causal: Sets the window's right side to 0.
        window_size: (left, right). Key j is seen when p - left <= j <= p + right; -1 is unbounded.
        softmax_scale: Multiplies q.k. The default is D ** -0.5.
        softcap: If positive, a score s becomes softcap * tanh(s / softcap).
        alibi_slopes: (H,) or (B, H). Subtracts slope * abs(p - j). The slopes get no gradient.
        sinks: (H,). One more logit in each softmax's denominator. It gets a gradient.
        dropout_p: The chance of dropping a probability. It follows `torch.manual_seed`.
        return_lse: Also return each softmax's differentiable log-sum-exp, (H, Tq).
        backend: "triton", "cuda", "cpu" or "torch". The default is `VARATTN_BACKEND`, or else the
            fastest that fits.

    Returns:
        The output (Tq, H, Dv), or `(out, lse)` with `return_lse`.
    """
    options = Options(
        cu_seqlens_k, max_seqlen_k, seqused_q, seqused_k, window_size, softcap, alibi_slopes,
        dropout_p, return_lse, backend,
    )  # fmt: skip
    return apply(q, k, v, cu_seqlens, max_seqlen, causal, softmax_scale, sinks, options)


def apply(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    """`VarlenAttention.apply` with every argument, in a form that torch.compile accepts."""
    if torch.compiler.is_compiling():
        # Dynamo refuses one tensor passed to `apply` twice.
        if k is q and isinstance(k, Tensor):
            k = k.view_as(k)
        if (v is k or v is q) and isinstance(v, Tensor):
            v = v.view_as(v)
        # Dynamo fails on a dynamic float that two Functions share, unless it is used before them.
        *others, scale, sinks, options = rest
        softcap, dropout_p = _touched(options.softcap), _touched(options.dropout_p)
        rest = (
            *others,
            _touched(scale),
            sinks,
            options._replace(softcap=softcap, dropout_p=dropout_p),
        )
    return VarlenAttention.apply(q, k, v, *rest)


def _touched(value: Any) -> Any:
    return value + 0.0 if isinstance(value, float) else value
