"""The attention function that transformers calls once a layer. Importing this registers it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import masking_utils, modeling_utils

from varattn.attention import varlen_attention
from varattn.boundaries import may_read
from varattn.hf.mask import Carrier, Mask, describe_mask, mask_from_keywords, require_known_model
from varattn.hf.plan import Dense, Documents, Packed, plan, starts_at, within_documents
from varattn.packing import pad_input

# Keywords that may carry a tensor: those that we read, and those meant for others.
_KNOWN_TENSORS = frozenset(
    {"position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
    | {"cache_position", "seq_idx", "num_items_in_batch", "shift_labels"}
)


@torch.compiler.disable
def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From (B, H, Q, D) queries and (B, Hkv, K, D) keys and values, the (B, Q, H, Dv) output."""
    _refuse_unhandled(getattr(module, "config", None), kwargs)
    documents = Documents(
        kwargs.get("cu_seq_lens_q"), kwargs.get("position_ids"), kwargs.get("max_length_q")
    )
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        mask = mask_from_keywords(query, key, causal, kwargs.get("sliding_window"))
    elif isinstance(attention_mask, Carrier):
        mask = attention_mask.mask.to(query.device)
    else:
        seen = _custom_mask(attention_mask, query, key, documents)
        return _dense(query, key, value, seen, dropout, scaling), None

    if (mask.batch, mask.queries, mask.keys) != (len(query), query.shape[2], key.shape[2]):
        raise ValueError(
            f"the attention mask is for {mask.batch} rows of {mask.queries} queries and "
            f"{mask.keys} keys; this layer has {len(query)} of {query.shape[2]} and {key.shape[2]}"
        )
    how = plan(mask, documents)
    if isinstance(how, Dense):
        return _dense(query, key, value, how.seen, dropout, scaling), None
    return _packed(query, key, value, mask, how, dropout, scaling), None


def _refuse_unhandled(config: Any, kwargs: dict[str, Any]) -> None:
    require_known_model(config)
    if kwargs.get("output_attentions", getattr(config, "output_attentions", False)):
        raise NotImplementedError(
            "output_attentions is True, but varattn never forms the attention weights; "
            'use attn_implementation="eager"'
        )
    for name, value in kwargs.items():
        unknown = isinstance(value, Tensor) and name not in _KNOWN_TENSORS
        if unknown or (name == "softcap" and value):
            raise NotImplementedError(
                f"varattn's transformers attention does not handle the argument {name!r}; "
                'leave it out, or use attn_implementation="eager"'
            )
    cu_q, cu_k = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    for name, value in (("cu_seq_lens_q", cu_q), ("cu_seq_lens_k", cu_k)):
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}; it must be a torch.Tensor")
    if cu_k is None or cu_k is cu_q:
        return
    if (
        cu_q is None
        or cu_k.shape != cu_q.shape
        or (may_read(cu_k) and not cu_k.equal(cu_q.to(cu_k)))
    ):
        raise NotImplementedError(
            "cu_seq_lens_k differs from cu_seq_lens_q; through transformers varattn handles only "
            "self-attention, where they are equal"
        )


def _custom_mask(seen: Tensor, query: Tensor, key: Tensor, documents: Documents) -> Tensor:
    """A 4-D mask of the caller's own. Its position ids may restart on purpose, as in a tree."""
    if not isinstance(seen, Tensor) or seen.ndim != 4:
        raise ValueError(f"attention_mask has shape {tuple(seen.shape)}; here it must be 4-D")
    if seen.dtype != torch.bool and not seen.is_floating_point():
        raise TypeError(f"the 4-D attention_mask is {seen.dtype}; it must be bool or additive")
    if documents.cu_seq_lens is None:
        return seen
    batch, _, queries, _ = query.shape
    if key.shape[2] != queries:
        raise NotImplementedError("varattn does not combine cu_seq_lens_q, a 4-D mask and a cache")
    starts = starts_at(documents.cu_seq_lens, batch, queries, query.device)
    return within_documents(seen, starts, queries)


def _packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    how: Packed,
    dropout: float,
    scaling: float | None,
) -> Tensor:
    out = varlen_attention(
        _tokens(query, mask.queries, how.query_rows),
        _tokens(key, how.keys, how.key_rows),
        _tokens(value, how.keys, how.key_rows),
        how.cu_q,
        how.longest_q,
        cu_seqlens_k=how.cu_k,
        max_seqlen_k=how.longest_k,
        seqused_q=how.used_q,
        seqused_k=how.used_k,
        window_size=(mask.pattern.left, mask.pattern.right),
        softmax_scale=scaling,
        dropout_p=dropout,
    )
    if how.query_rows is None:
        return out.unflatten(0, (mask.batch, mask.queries))
    return pad_input(out, how.query_rows, mask.batch, mask.queries)


def _tokens(x: Tensor, slots: int, rows: Tensor | None) -> Tensor:
    """(B, H, T, D) as (tokens, H, D). This is a view unless several rows came from a cache."""
    if slots < x.shape[2]:
        x = x[:, :, :slots]
    x = x.transpose(1, 2).flatten(0, 1)
    return x if rows is None else x.index_select(0, rows)


def _dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seen: Tensor | None,
    dropout: float,
    scaling: float | None,
) -> Tensor:
    batch, heads, queries, size = query.shape
    if queries == 1 and (seen is None or seen.shape[1] == 1):
        # A group's heads pass as the queries of one head, so that SDPA does not repeat the cache.
        query = query.reshape(batch, key.shape[1], -1, size)
    out = scaled_dot_product_attention(
        query, key, value, seen, dropout, scale=scaling, enable_gqa=query.shape[1] != key.shape[1]
    )
    return out.reshape(batch, heads, queries, -1).transpose(1, 2).contiguous()


modeling_utils.AttentionInterface.register("varattn", attention)
masking_utils.AttentionMaskInterface.register("varattn", describe_mask)
