"""`varlen_attention` and `VarlenAttention`: a plan, made and called at once."""

from typing import Any

import torch
from torch import Tensor

from varattn import ops, tracing
from varattn.plan import Plan
from varattn.plan.checks import NO_WINDOW


class VarlenAttention(torch.autograd.Function):
    """`VarlenAttention.apply(q, k, v, cu_seqlens, max_seqlen, causal, softmax_scale)` gives `out`.

    The arguments are those of `varlen_attention`.

    `torch.compile` may refuse one tensor that is passed to any `apply` twice. `varlen_attention`
    has no such limit.
    """

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        # torch.func refuses a Function whose forward takes `ctx`.
        if tracing.under_torch_func() and cls.forward is VarlenAttention.forward:
            return _without_the_function(*args, **kwargs)
        return super().apply(*args, **kwargs)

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
    ) -> Tensor:
        return Plan(cu_seqlens, max_seqlen, causal=causal)._forward(ctx, q, k, v, softmax_scale)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        dq, dk, dv, _ = ops.gradients(ctx, dout, None)
        return dq, dk, dv, None, None, None, None


def _without_the_function(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
) -> Tensor:
    return Plan(cu_seqlens, max_seqlen, causal=causal)(q, k, v, softmax_scale=softmax_scale)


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
    parents: Tensor | None = None,
    bidirectional: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over sequences packed end to end, each of which sees only itself.

    In a sequence of Lq queries and Lk keys, query i sits at position p = i + Lk - Lq.

    - Within one sequence, a NaN or an infinity may reach any result. Reordering the sequences
      changes no bit, but for dropout and the "torch" backend.
    - Dropout has the same pattern on every backend for one seed, and may change between releases.
      With `parents`, an ancestor's tokens have one pattern, on which all its descendants build.
    - A tensor is copied only if its last dimension is strided, or if a GPU would lose 16-byte
      loads. "cuda" also copies its inputs, a cache too, unless the head size is a multiple of 8,
      or of 16 above 128.
    - A sink divided by the scale must be finite in float32, or -inf. On x86, "cpu" flushes denormal
      results to zero. On AMD cores with avx512_bf16 it rounds probabilities to bfloat16, as GPUs
      do.
    - Over a cache, autocast gives q the cache's dtype, so that the cache is not copied.
    - Under `torch.compile`, pass Python numbers and not NumPy's. A gradient under `vmap` breaks the
      graph. `torch.jit.trace` runs, but cannot be saved. A selective checkpoint policy finds the op
      by the word "attention" in its name.
    - Kernels run on the current stream, in torch's CUDA context or a green context made from it.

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
        backend: "triton", "cuda", "hopper", "cpu" or "torch". The default is `VARATTN_BACKEND`, or
            else the fastest that fits.
        parents: (B,). Sequence b continues sequence `parents[b]`, or starts afresh at -1, and gets
            what it would get after its ancestors in one long sequence. Each sequence's descendants
            come right after it. Positions then count slots, so `seqused_k` only hides keys.
        bidirectional: (B,) bool. Under `causal`, this sequence also sees its own later tokens.
        block_table: (B, n). k and v are then (pages, page size, Hkv, D), and row b lists sequence
            b's pages. It has `seqused_k[b]` keys, or as many as its boundaries give. Forward only.

    Returns:
        The output (Tq, H, Dv), or `(out, lse)` with `return_lse`.
    """
    plan = Plan(
        cu_seqlens,
        max_seqlen,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_k=max_seqlen_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        causal=causal,
        window_size=window_size,
        backend=backend,
        parents=parents,
        bidirectional=bidirectional,
        block_table=block_table,
    )
    return plan(
        q,
        k,
        v,
        softmax_scale=softmax_scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout_p=dropout_p,
        return_lse=return_lse,
    )
