"""`flash_attn_gpu`: the four functions of flash-attn's compiled module that xformers calls.

Each only reorders its arguments for one of the passes. Callers give them by position.
"""

from typing import Any

import torch
from torch import Tensor

from varattn.integrations.flash_attn import _passes
from varattn.integrations.flash_attn._passes import Results


def fwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, alibi_slopes: Tensor | None,
    dropout_p: float, scale: float, causal: bool, left: int, right: int, softcap: float,
    return_softmax: bool, generator: Any,
) -> Results:  # fmt: skip
    _refuse_generator(generator)
    results = _passes._flash_attn_forward(
        q, k, v, dropout_p, scale, causal, left, right, softcap, alibi_slopes, return_softmax
    )
    return _into(out, results)


def varlen_fwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, cu_q: Tensor, cu_k: Tensor,
    seqused_k: Tensor | None, leftpad_k: Tensor | None, block_table: Tensor | None,
    alibi_slopes: Tensor | None, max_q: int, max_k: int, dropout_p: float, scale: float,
    zero_tensors: bool, causal: bool, left: int, right: int, softcap: float, return_softmax: bool,
    generator: Any, num_splits: int = 0,
) -> Results:  # fmt: skip
    _refuse_generator(generator)
    results = _passes._flash_attn_varlen_forward(
        q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, scale, causal, left, right, softcap,
        alibi_slopes, return_softmax, block_table, leftpad_k, seqused_k, zero_tensors, num_splits,
    )  # fmt: skip
    return _into(out, results)


def bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, alibi_slopes: Tensor | None,
    dropout_p: float, scale: float, causal: bool, left: int, right: int, softcap: float,
    deterministic: bool, generator: Any, rng_state: Tensor | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Gives dq, dk, dv and each row's dout.out."""
    _refuse_generator(generator)
    dq, dk, dv = _given_or_like(dq, q), _given_or_like(dk, k), _given_or_like(dv, v)
    delta = _passes._flash_attn_backward(
        dout, q, k, v, out, lse, dq, dk, dv, dropout_p, scale, causal, left, right, softcap,
        alibi_slopes, deterministic, rng_state,
    )  # fmt: skip
    return dq, dk, dv, delta


def varlen_bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, cu_q: Tensor, cu_k: Tensor,
    alibi_slopes: Tensor | None, max_q: int, max_k: int, dropout_p: float, scale: float,
    zero_tensors: bool, causal: bool, left: int, right: int, softcap: float, deterministic: bool,
    generator: Any, rng_state: Tensor | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    _refuse_generator(generator)
    dq, dk, dv = _given_or_like(dq, q), _given_or_like(dk, k), _given_or_like(dv, v)
    delta = _passes._flash_attn_varlen_backward(
        dout, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, max_q, max_k, dropout_p, scale, causal,
        left, right, softcap, alibi_slopes, deterministic, rng_state, zero_tensors,
    )  # fmt: skip
    return dq, dk, dv, delta


def _refuse_generator(generator: Any) -> None:
    if generator is not None:
        raise NotImplementedError(
            "varattn's stand-in for flash-attn takes no generator; pass None, and seed dropout "
            "with torch.manual_seed"
        )


def _into(out: Tensor | None, results: Results) -> Results:
    if out is None:
        return results
    if out.shape != results[0].shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; it must be {tuple(results[0].shape)}")
    return out.copy_(results[0]), *results[1:]


def _given_or_like(given: Tensor | None, x: Tensor) -> Tensor:
    return torch.empty_like(x) if given is None else given


def __getattr__(name: str) -> Any:
    raise AttributeError(f"varattn's stand-in for flash-attn has no flash_attn_gpu.{name}")
