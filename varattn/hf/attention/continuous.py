"""Continuous batching: `generate_batch` and `transformers serve`.

transformers packs the requests' new tokens into one row, gathers each one's cached keys, and gives
the boundaries of both. So attention is one causal call with more keys than queries.
"""

import functools
import inspect
from typing import Any

from torch import Tensor

from varattn import tracing
from varattn.hf.attention.dense import Scores
from varattn.plan import Plan

KEYWORD = "write_index"  # only continuous batching passes it


def with_cached_keys(module: Any, key: Tensor, value: Tensor, keywords: Any) -> tuple[Tensor, ...]:
    """Stores the new keys and values, and gives them with the cached ones, as (1, Hkv, K, D).

    In transformers 5.27 the layer has done so already. Earlier versions leave it to attention.
    """
    if KEYWORD not in keywords:
        raise NotImplementedError(
            f"{type(module).__name__} does not pass continuous batching's arguments on to its "
            "attention; use generate"
        )
    cache = keywords.get("cache")
    if cache is None:
        return key, value
    if _takes_keywords(type(cache).update):
        return cache.update(key, value, module.layer_idx, keywords)
    indices = keywords["read_index"], keywords[KEYWORD]
    key, value = cache.update(key, value, module.layer_idx, *indices)
    return key.transpose(0, 1)[None], value.transpose(0, 1)[None]


@functools.cache
def _takes_keywords(update: Any) -> bool:
    return KEYWORD not in inspect.signature(update).parameters


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, scores: Scores, keywords: Any
) -> Tensor:
    """From (1, H, Q, D) queries and (1, Hkv, K, D) keys and values, the (1, Q, H, Dv) output."""
    pattern = None if mask is None or scores.bias is not None else mask.pattern
    if mask is None or pattern is None or pattern.right != 0 or pattern.chunk or scores.weights:
        raise NotImplementedError(
            "in continuous batching varattn takes only causal masks, with or without a window, and "
            "no position bias or output_attentions; use generate"
        )
    cu_q, cu_k = keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"]
    if isinstance(cu_k, dict):
        cu_k = cu_k["sliding_attention" if pattern.counts_slots else "full_attention"]
    # The entry keeps the boundaries alive, so that their id is not used again.
    plans, name = ({}, 0) if tracing.needs_dispatcher() else (mask.plans, id(cu_k))
    if name not in plans:
        plans[name] = cu_k, Plan(cu_q, cu_seqlens_k=cu_k, window_size=pattern.window)
    qkv = (x[0].transpose(0, 1) for x in (query, key, value))
    return plans[name][1](*qkv, **scores.keywords())[None]
