"""`enable()` sends the packed batches of Unsloth's own attention layers to varattn."""

import functools
import importlib
import sys
from typing import Any

import torch
from torch import Tensor

from varattn.api.flash_attn import flash_attn_func, flash_attn_varlen_func


def enable() -> None:
    """Call it after `import unsloth`. A second call changes nothing.

    Unsloth discards `attn_implementation`, and looks for flash-attn only from Ampere on. But its
    layers share one function that runs their attention, and this wraps it.
    """
    dispatch: Any = importlib.import_module("unsloth.utils.attention_dispatch")
    theirs = getattr(dispatch, "_run_attention", None)
    if theirs is None or not hasattr(dispatch, "cover_padded_cu_seqlens"):
        raise NotImplementedError(
            "varattn does not know this Unsloth's attention code; install the version that "
            "docs/frameworks.md names"
        )
    if getattr(theirs, "func", None) is not _run_attention:
        dispatch._run_attention = functools.partial(_run_attention, dispatch, theirs)
    # Gemma 2 calls that function only if it is told that flash-attn has a softcap.
    for name in {"unsloth.models.gemma2", "unsloth.models.llama"} & sys.modules.keys():
        vars(sys.modules[name])["HAS_FLASH_ATTENTION_SOFTCAPPING"] = True


def _run_attention(
    dispatch: Any, theirs: Any, *, config: Any, context: Any, Q: Tensor, K: Tensor, V: Tensor
) -> Tensor:
    """From (B, heads, tokens, D) to (B, tokens, heads, D).

    It takes the packed batches that flash-attn would, and all with a softcap, which SDPA lacks.
    """
    packed = context.seq_info is not None and Q.shape[2] == K.shape[2]
    options = config.flash_varlen_kwargs if packed else config.flash_dense_kwargs
    softcap = options and options.get("softcap")
    in_a_ring = hasattr(dispatch, "_ring_attention_active") and dispatch._ring_attention_active()
    only_theirs = in_a_ring or context.prefix_seg_info is not None
    if only_theirs and softcap:
        raise NotImplementedError(
            "Unsloth's ring attention and shared prefixes would drop this model's softcap; "
            "turn them off"
        )
    if only_theirs or context.attention_mask is not None or not (softcap or (packed and options)):
        return theirs(config=config, context=context, Q=Q, K=K, V=V)
    options = options | ({} if context.is_causal else {"causal": False})
    dtype = min(Q.dtype, K.dtype, V.dtype, key=lambda x: x.itemsize)  # DoRA may widen some
    if dtype == torch.float32 and torch.is_autocast_enabled(Q.device.type):
        dtype = torch.get_autocast_dtype(Q.device.type)
    q, k, v = (x.to(dtype).transpose(1, 2) for x in (Q, K, V))
    if not packed:
        return flash_attn_func(q, k, v, **options)
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    cu_seqlens, longest = dispatch.cover_padded_cu_seqlens(context.seq_info, len(q))
    out = flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, longest, longest, **options)
    return out.unflatten(0, (len(Q), Q.shape[2]))
