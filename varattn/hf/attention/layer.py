"""The attention function that transformers calls once a layer."""

from typing import Any

import torch
from torch import Tensor

from varattn.hf import models
from varattn.hf.attention import continuous, decoding
from varattn.hf.attention.dense import Scores, dense_attention
from varattn.hf.attention.sharding import refuse_sharded_sequences
from varattn.hf.forward.batch import cache_in
from varattn.hf.forward.call import once_a_pass, thread
from varattn.hf.forward.documents import IDS, forms_in, read_documents, within_documents
from varattn.hf.masks.interface import described, plan_for
from varattn.hf.masks.mask import UNFIT, Mask
from varattn.hf.masks.patterns import mask_function_of
from varattn.hf.masks.plan import Planned
from varattn.hf.masks.tensor import mask_in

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
    indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """From (B, H, Q, D) queries and (B, Hkv, K, D) keys and values, the (B, Q, H, Dv) output.

    With `output_attentions`, it also gives the (B, H, Q, K) weights.
    """
    config, call, mask = getattr(module, "config", None), thread.now.call, mask_in(attention_mask)
    _refuse_unhandled(kwargs)
    is_continuous = continuous.KEYWORD in kwargs or (call is not None and call.continuous)
    if is_continuous:
        key, value = continuous.with_cached_keys(module, key, value, kwargs)
    if query.dtype != value.dtype or key.dtype != value.dtype:  # after a float32 norm or rotation
        query, key = query.to(value.dtype), key.to(value.dtype)
    query, key, value = _broadcast(query, key, value)
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    weights = kwargs.get("output_attentions")
    if weights is None and mask is not None and queries > 1:  # many models do not pass it on
        weights = mask.weights
    elif weights is None and call is not None:
        weights = call.setting("output_attentions")
    scores = Scores(scaling, dropout, softcap or 0.0, s_aux, position_bias, bool(weights))

    if indices is not None:
        return dense_attention(query, key, value, _only(indices, attention_mask, keys), scores)
    if mask is None and queries > 1 and call is not None and call.row is not None:
        raise NotImplementedError(UNFIT)
    if attention_mask is None:
        causal = _is_causal(module, queries, keys, kwargs) if is_causal is None else is_causal
        # Two-way attention over other tokens than the queries' own has no distances.
        has_distances = causal or queries in (1, keys)
        window = kwargs.get("sliding_window") if has_distances else None
        offset = keys - queries if has_distances else 0
        shape = (batch, queries, keys, query.device)
        how: Any = {"q_offset": offset, "mask_function": mask_function_of(causal, window)}
        name = (id(config), *shape, causal, window)  # like layers share the mask, and so its plan
        mask = once_a_pass(name, lambda: described(*shape, **how, config=config))
    if is_continuous:
        return continuous.attention(query, key, value, mask, scores, kwargs), None
    if mask is None:
        packable = queries > 1 and (
            models.may_be_packed(config)
            or (_is_causal(module, queries, keys, kwargs) and models.is_text(config))
        )
        seen = _own_mask(attention_mask, query, kwargs if packable else {})
        return _under_a_full_mask(query, key, value, seen, scores)
    if mask.build is None:  # it sees every key, however many this layer's cache has kept
        return _under_a_full_mask(query, key, value, None, scores)
    if (mask.batch != batch and mask.batch != 1) or mask.queries != queries or mask.keys != keys:
        raise ValueError(
            f"the attention mask is for {mask.batch} rows of {mask.queries} queries and "
            f"{mask.keys} keys; this layer has {batch} of {queries} and {keys}"
        )

    dense = position_bias is not None or scores.weights or queries == 1 or mask.batch != batch
    plan = plan_for(mask, kwargs, query.device, dense)
    if not isinstance(plan, Planned):
        return _under_a_full_mask(query, key, value, plan, scores)
    tokens = _tokens(query, queries), _tokens(key, plan.keys), _tokens(value, plan.keys)
    return plan.attend(*tokens, **scores.keywords()).unflatten(0, (batch, queries)), None


def _only(indices: Tensor, seen: Any, keys: int) -> Tensor:
    """Narrow a mask to the (B, Q, k) keys that an indexer has chosen. An index of -1 is none."""
    if mask_in(seen) or not isinstance(seen, Tensor) or indices.ndim != 3:
        raise NotImplementedError(
            'varattn does not know this model\'s sparse attention; use attn_implementation="eager"'
        )
    chosen = seen.new_zeros(*indices.shape[:2], keys + 1, dtype=torch.bool)
    chosen = chosen.scatter(2, indices.long() + 1, True)[:, None, :, 1:]
    return seen & chosen if seen.dtype == torch.bool else torch.where(chosen, seen, -torch.inf)


def _under_a_full_mask(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    if decoding.can_decode(*arguments):
        return decoding.decode(*arguments), None
    return dense_attention(*arguments)


def _broadcast(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As SDPA does, let one row stand for every row, and one query head for every key head."""
    if query.ndim != 4 or key.ndim != 4 or value.ndim != 4:
        raise NotImplementedError(
            f"this model passes its attention queries of shape {tuple(query.shape)} and keys of "
            f"shape {tuple(key.shape)}, but varattn needs four dimensions; use "
            'attn_implementation="sdpa"'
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
    if models.has_upstream_code(type(module)):  # its causal layers always bring a mask
        return False
    # SDPA's default is causal, which fits only if the keys are the queries' tokens and a cache.
    placed = kwargs.get("position_ids") is not None or kwargs.get("cache_position") is not None
    cached = thread.now.call is not None and cache_in(thread.now.call.given) is not None
    return queries == keys or (queries < keys and (placed or cached))


def _refuse_unhandled(kwargs: dict[str, Any]) -> None:
    refuse_sharded_sequences()
    for name, value in kwargs.items():
        if name not in _KNOWN_TENSORS and isinstance(value, Tensor):
            raise NotImplementedError(
                f"varattn's transformers attention does not handle the argument {name!r}; "
                'leave it out, or use attn_implementation="eager"'
            )


def _own_mask(seen: Any, query: Tensor, keywords: dict[str, Any]) -> Tensor:
    """A 4-D mask that came ready. Its position ids may restart on purpose, as in a tree."""
    if not isinstance(seen, Tensor) or seen.ndim != 4:
        raise NotImplementedError(
            f"this model passes its attention a mask of shape {tuple(seen.shape)}, but varattn "
            'needs four dimensions; use attn_implementation="eager"'
        )
    if seen.dtype != torch.bool and not seen.is_floating_point():
        raise TypeError(f"the 4-D attention_mask is {seen.dtype}; it must be bool or additive")
    batch, _, queries, _ = query.shape
    real = query.new_ones(batch, queries, dtype=torch.bool)
    if (documents := read_documents(forms_in({**keywords, IDS: None}), real)) is None:
        return seen
    if seen.shape[3] != queries:
        raise NotImplementedError(
            "varattn cannot combine packed documents, a 4-D mask and a cache; pad the batch instead"
        )
    return within_documents(seen, documents.starts)


def _tokens(x: Tensor, slots: int) -> Tensor:
    """(B, H, T, D) as (tokens, H, D). This is a view unless several rows came from a cache."""
    if slots < x.shape[2]:
        x = x[:, :, :slots]
    return x.transpose(1, 2).flatten(0, 1)
