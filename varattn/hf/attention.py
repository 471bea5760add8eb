"""The attention function that transformers calls once a layer."""

from typing import Any

import torch
from torch import Tensor

from varattn import internals, tracing
from varattn.hf import batches, continuous, model_table, screening, steps
from varattn.hf.closures import mask_function_of
from varattn.hf.dense import Scores, dense_attention
from varattn.hf.describe import described
from varattn.hf.documents import Documents, documents_in, starts_of, within_documents
from varattn.hf.mask import Mask
from varattn.hf.mode import mode
from varattn.hf.plan import Dense, Planned

# Keywords that may carry a tensor: those that we read, and those meant for others.
_KNOWN_TENSORS = frozenset(
    {"position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
    | {"cache_position", "seq_idx", "num_items_in_batch", "labels", "shift_labels"}
    | {"logits_to_keep", "input_ids", "token_type_ids", "mm_token_type_ids"}
    | {"logits_indices", "logits_processor_args"}
)


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | Mask | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From (B, H, Q, D) queries and (B, Hkv, K, D) keys and values, the (B, Q, H, Dv) output."""
    config = getattr(module, "config", None)
    _refuse_unhandled(config, kwargs)
    is_continuous = continuous.KEYWORD in kwargs or batches.is_continuous()
    if is_continuous:
        key, value = continuous.with_cached_keys(module, key, value, kwargs)
    if query.dtype != value.dtype or key.dtype != value.dtype:  # after a float32 norm or rotation
        query, key = query.to(value.dtype), key.to(value.dtype)
    query, key, value = _broadcast(query, key, value)
    scores = Scores(scaling, dropout, softcap or 0.0, s_aux, position_bias)
    (batch, _, queries, _), keys = query.shape, key.shape[2]

    way = mode()
    mask = way.mask_in(attention_mask)
    if mask is None and queries > 1 and (row := batches.packed_row()) is not None:
        raise NotImplementedError(row.unfit)
    if attention_mask is None:
        causal = _is_causal(module, queries, keys, kwargs) if is_causal is None else is_causal
        window = kwargs.get("sliding_window")
        mask = _implied_mask(config, batch, queries, keys, query.device, causal, window)
    if is_continuous:
        return continuous.attention(query, key, value, mask, scores, kwargs), None
    if mask is None:
        packable = queries > 1 and (
            model_table.may_be_packed(config)
            or (_is_causal(module, queries, keys, kwargs) and model_table.is_text(config))
        )
        seen = _own_mask(attention_mask, query, documents_in(kwargs) if packable else Documents())
        return _under_a_full_mask(query, key, value, seen, scores), None
    if (mask.batch != batch and mask.batch != 1) or mask.queries != queries or mask.keys != keys:
        raise ValueError(
            f"the attention mask is for {mask.batch} rows of {mask.queries} queries and "
            f"{mask.keys} keys; this layer has {batch} of {queries} and {keys}"
        )
    if mask.build is None:
        return _under_a_full_mask(query, key, value, None, scores), None

    dense = position_bias is not None or queries == 1 or mask.batch != batch
    how = way.plan(mask, kwargs, query.device, dense)
    if isinstance(how, Dense):
        return _under_a_full_mask(query, key, value, how.seen, scores), None
    return _packed(query, key, value, mask, how, scores), None


def _under_a_full_mask(*arguments: Any) -> Tensor:
    return (steps.decode if steps.can_decode(*arguments) else dense_attention)(*arguments)


def _implied_mask(
    config: Any,
    batch: int,
    queries: int,
    keys: int,
    device: torch.device,
    causal: bool,
    window: int | None,
) -> Mask:
    """The mask of a layer that was given none. Like layers share it, and so its plan."""
    shape = (batch, queries, keys, device)
    # A recomputed layer cannot find the shared mask, and selective checkpointing, which is a
    # dispatch mode, needs it to run the same ops as before. Traced code can share nothing.
    masks = {} if tracing.needs_dispatcher() else batches.shared_by_layers()
    key = (id(config), *shape, causal, window)
    if key not in masks:
        function = mask_function_of(causal, window)
        masks[key] = described(*shape, keys - queries, 0, function, None, config)
    return masks[key]


def _broadcast(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As SDPA does, let one row stand for every row, and one query head for every key head."""
    if query.ndim != 4 or key.ndim != 4 or value.ndim != 4:
        raise NotImplementedError(
            f"this model hands attention queries of shape {tuple(query.shape)} and keys of shape "
            f"{tuple(key.shape)}, where varattn takes four dimensions; "
            'use attn_implementation="sdpa"'
        )
    (rows, heads, _, _), (key_rows, kv_heads, _, _) = query.shape, key.shape
    if rows == key_rows == value.shape[0] and heads >= kv_heads:
        return query, key, value
    most = max(rows, key_rows, value.shape[0])
    if any(len(x) != 1 and len(x) != most for x in (query, key, value)):
        raise ValueError(
            f"the queries, keys and values have {rows}, {key_rows} and {len(value)} rows; each "
            "must have 1, or as many as the others"
        )
    query = query.expand(most, kv_heads if heads == 1 else heads, -1, -1)
    return query, key.expand(most, -1, -1, -1), value.expand(most, -1, -1, -1)


def _is_causal(module: Any, queries: int, keys: int, kwargs: dict[str, Any]) -> bool:
    """For a layer that was given no mask of ours."""
    if hasattr(module, "is_causal"):
        return module.is_causal
    if model_table.has_upstream_code(type(module)):  # its causal layers always bring a mask
        return False
    # SDPA's default is causal, which fits only if the keys are the queries' tokens and a cache.
    placed = kwargs.get("position_ids") is not None or kwargs.get("cache_position") is not None
    return queries == keys or (queries < keys and (placed or batches.has_a_cache()))


def _refuse_unhandled(config: Any, kwargs: dict[str, Any]) -> None:
    screening.refuse_attention_weights(config, kwargs.get("output_attentions"))
    if internals.context_parallel_is_active():
        raise NotImplementedError(
            "torch's context_parallel exchanges keys only for SDPA, so varattn would attend within "
            'each shard alone; use varattn.context_parallel, or attn_implementation="sdpa"'
        )
    for name, value in kwargs.items():
        if name not in _KNOWN_TENSORS and isinstance(value, Tensor):
            raise NotImplementedError(
                f"varattn's transformers attention does not handle the argument {name!r}; "
                'leave it out, or use attn_implementation="eager"'
            )


def _own_mask(seen: Any, query: Tensor, documents: Documents) -> Tensor:
    """A 4-D mask that came ready. Its position ids may restart on purpose, as in a tree."""
    if not isinstance(seen, Tensor) or seen.ndim != 4:
        raise NotImplementedError(
            f"this model hands attention a mask of shape {tuple(seen.shape)}, where varattn takes "
            'one of four dimensions; use attn_implementation="eager"'
        )
    if seen.dtype != torch.bool and not seen.is_floating_point():
        raise TypeError(f"the 4-D attention_mask is {seen.dtype}; it must be bool or additive")
    batch, _, queries, _ = query.shape
    documents = documents.changed(position_ids=None)
    if not documents.has_a_form:
        return seen
    if seen.shape[3] != queries:
        raise NotImplementedError(
            "varattn does not combine packed documents, a 4-D mask and a cache"
        )
    real = query.new_ones(batch, queries, dtype=torch.bool)
    return within_documents(seen, starts_of(documents, real))


def _packed(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, how: Planned, scores: Scores
) -> Tensor:
    out = how.attend(
        _tokens(query, mask.queries),
        _tokens(key, how.keys),
        _tokens(value, how.keys),
        softmax_scale=scores.scale,
        softcap=scores.softcap,
        sinks=scores.sinks,
        dropout_p=scores.dropout,
    )
    return out.unflatten(0, (mask.batch, mask.queries))


def _tokens(x: Tensor, slots: int) -> Tensor:
    """(B, H, T, D) as (tokens, H, D). This is a view unless several rows came from a cache."""
    if slots < x.shape[2]:
        x = x[:, :, :slots]
    return x.transpose(1, 2).flatten(0, 1)
