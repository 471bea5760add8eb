"""flash-attn 2.8's two passes as plain functions, which ring attention calls on each block of keys.

Callers inspect these signatures, so the names, their order and the defaults are flash-attn's.
`deterministic` and `zero_tensors` change nothing: both always hold.
"""

import torch
from torch import Tensor

from varattn import ops
from varattn.api.flash_attn import as_a_pack, flag, in_their_own_dtype, lse_by_row, most_splits
from varattn.backends.call import Call
from varattn.plan.describe import describe_batch, describe_call

Results = tuple[Tensor, Tensor, None, Tensor]  # out, LSE, no probabilities, and the random state


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> Results:
    if leftpad_k is not None:
        raise NotImplementedError(
            "varattn's stand-in for flash-attn has no leftpad_k; use flash_attn_with_kvcache"
        )
    counted = block_table is not None and seqused_k is not None  # flash-attn then ignores the rest
    batch = describe_batch(
        cu_seqlens_q, max_seqlen_q, None if counted else cu_seqlens_k, max_seqlen_k, None,
        seqused_k, flag("causal", causal), (window_size_left, window_size_right),
        block_table=block_table,
    )._replace(splits=most_splits(num_splits))  # fmt: skip
    with in_their_own_dtype(q, k, v):
        call = describe_call(batch, q, k, v, alibi_slopes, None, softmax_scale, softcap, dropout_p)
    out, lse, _ = ops.forward(*call)
    state = q.new_zeros(2, dtype=torch.int64) if call.seed is None else call.seed.repeat(2)
    return out, lse, None, state


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """Fills dq, dk and dv with these keys' share of the gradients, and gives each row's dout.out.

    `out` and `softmax_lse` may be those of more keys than these.
    """
    batch = describe_batch(
        cu_seqlens_q, max_seqlen_q, cu_seqlens_k, max_seqlen_k, None, None, flag("causal", causal),
        (window_size_left, window_size_right),
    )  # fmt: skip
    with in_their_own_dtype(q, k, v):
        call = describe_call(batch, q, k, v, alibi_slopes, None, softmax_scale, softcap)
    if dropout_p:
        if rng_state is None:
            raise ValueError("rng_state is None; with dropout it must be the forward's")
        call = call._replace(dropout_p=float(dropout_p), seed=rng_state[:1])
    out_shape = (*q.shape[:2], v.shape[2])
    for name, x, shape in (
        *(("dout", dout, out_shape), ("out", out, out_shape)),
        ("softmax_lse", softmax_lse, (q.shape[1], len(q))),
        *(("dq", dq, q.shape), ("dk", dk, k.shape), ("dv", dv, v.shape)),
    ):
        if x is not None and (x.shape != shape or x.device != q.device):
            raise ValueError(
                f"{name} is {tuple(x.shape)} on {x.device}; it must be {tuple(shape)} on {q.device}"
            )
    dout, out = dout.to(call.q.dtype), out.to(call.q.dtype)
    with torch.no_grad():  # as a decorator, it would hide the signature from `getfullargspec`
        *grads, _ = ops.backward(dout, None, out, _statistics(call, softmax_lse), *call)
        _fill((dq, dk, dv), grads)
        return (dout.float() * out).sum(2).T


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Results:
    out, lse, _, state = _flash_attn_varlen_forward(
        *as_a_pack(q, k, v),
        dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
        alibi_slopes,
    )  # fmt: skip
    return out.unflatten(0, q.shape[:2]), lse_by_row(lse, q), None, state


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    pack = as_a_pack(q, k, v)
    cu_q, cu_k, longest_q, longest_k = pack[3:]
    # Flattening dq, dk or dv could copy it, so they are filled afterwards.
    flat_dq, flat_dk, flat_dv = map(torch.empty_like, pack[:3])
    delta = _flash_attn_varlen_backward(
        dout.flatten(0, 1), *pack[:3], out.flatten(0, 1), softmax_lse.transpose(0, 1).flatten(1),
        flat_dq, flat_dk, flat_dv, cu_q, cu_k, longest_q, longest_k,
        dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
        alibi_slopes, deterministic, rng_state,
    )  # fmt: skip
    _fill((dq, dk, dv), [flat_dq.view(q.shape), flat_dk.view(k.shape), flat_dv.view(v.shape)])
    return lse_by_row(delta, q)


def _statistics(call: Call, lse: Tensor) -> Tensor:
    """The `stats` of backends/call.py. The LSE serves as the row's maximum, with a log-sum of 0."""
    lse = lse.to(call.sum_dtype).unflatten(0, (call.kv_heads, call.group)).transpose(1, 2)
    empty, scale = lse.isinf(), abs(call.scale) or 1.0
    log_sum = torch.zeros_like(lse).masked_fill(empty, torch.inf)
    return torch.stack([(lse / scale).masked_fill(empty, 0), log_sum])


@torch.no_grad()
def _fill(targets: tuple[Tensor | None, ...], grads: list[Tensor]) -> None:
    for target, grad in zip(targets, grads, strict=True):
        if target is not None:
            target.copy_(grad)
