"""`enable()` sends the packed batches of Unsloth's own attention layers to varattn."""

import functools
import importlib
from typing import Any

from torch import Tensor

from varattn.api.flash_attn import flash_attn_varlen_func


def enable() -> None:
    """Call it after `import unsloth`. A second call changes nothing.

    Unsloth discards `attn_implementation`, and looks for flash-attn only from Ampere on. But its
    layers share one function that runs their attention, and this wraps it.
    """
    dispatch: Any = importlib.import_module("unsloth.utils.attention_dispatch")
    theirs = getattr(dispatch, "_run_attention", None)
    if theirs is None or not hasattr(dispatch, "cover_padded_cu_seqlens"):
        raise NotImplementedError(
            "varattn does not know this Unsloth's attention; install the version that "
            "docs/frameworks.md names"
        )
    if getattr(theirs, "func", None) is not _run_attention:
        dispatch._run_attention = functools.partial(_run_attention, dispatch, theirs)


def _run_attention(
    dispatch: Any, theirs: Any, *, config: Any, context: Any, Q: Tensor, K: Tensor, V: Tensor
) -> Tensor:
    """From (B, heads, tokens, D) to (B, tokens, heads, D). It takes what flash-attn would."""
    if (
        context.seq_info is None
        or config.flash_varlen_kwargs is None
        or context.attention_mask is not None
        or context.prefix_seg_info is not None
        or Q.shape[2] != K.shape[2]
    ):
        return theirs(config=config, context=context, Q=Q, K=K, V=V)
    options = config.flash_varlen_kwargs | ({} if context.is_causal else {"causal": False})
    dtype = min(Q.dtype, K.dtype, V.dtype, key=lambda x: x.itemsize)  # DoRA may widen some
    q, k, v = (x.to(dtype).transpose(1, 2).flatten(0, 1) for x in (Q, K, V))
    cu_seqlens, longest = dispatch.cover_padded_cu_seqlens(context.seq_info, len(q))
    out = flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, longest, longest, **options)
    return out.unflatten(0, (len(Q), Q.shape[2]))
