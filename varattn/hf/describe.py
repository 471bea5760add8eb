"""The mask function that transformers calls, once a forward pass for each kind of mask."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from varattn.hf import batches, model_table
from varattn.hf.closures import Pattern, recognise
from varattn.hf.mask import Mask
from varattn.hf.mode import mode


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    attention_mask: Tensor | Mask | None = None,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> Tensor | Mask:
    """Never None, which would lose the padding and a static cache's unwritten slots."""
    if isinstance(attention_mask, Mask):  # an outer model has described it already
        return attention_mask
    if attention_mask is not None and (
        attention_mask.ndim != 2 or len(attention_mask) != batch_size
    ):
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}; it must be "
            f"({batch_size}, tokens), or 4-D"
        )
    shape, device = (batch_size, q_length, kv_length), torch.device(device)
    if batches.is_continuous():  # only its pattern is read
        mask = described(*shape, device, **kwargs)
    elif q_length == 1:
        # A step's mask is small, and a plain tensor can be an input of a CUDA graph.
        seen = _build(*shape, attention_mask=attention_mask, device=device, **kwargs)
        if seen is not None:
            return seen
        mask = Mask(*shape, device, 0, None, None)
    else:
        mask = described(*shape, device, attention_mask=attention_mask, **kwargs)
        _add_the_batch(mask)
        _refuse_unknown_chunks(mask, kwargs.get("config"), kwargs.get("local_size"))
    return mode().hand_over(mask)


def described(
    batch: int,
    queries: int,
    keys: int,
    device: torch.device,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    config: Any = None,
    use_vmap: bool = False,
    **_: Any,
) -> Mask:
    real = None
    if attention_mask is not None:
        whole = masking_utils.prepare_padding_mask(attention_mask, keys, kv_offset)
        real = whole[:, kv_offset : kv_offset + keys].bool()
    build = functools.partial(
        _build,
        *(batch, queries, keys),
        q_offset=q_offset + 0,  # a copy: a static cache advances this tensor in place
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )
    mask = Mask(
        batch, queries, keys, device, q_offset - kv_offset, recognise(mask_function), build, real
    )
    pattern = Pattern(right=0) if mask.pattern is None else mask.pattern
    if pattern.chunk_origin is not None:
        pattern.chunk_origin = pattern.chunk_origin - kv_offset
    if pattern.images is not None:
        pattern.images = pattern.images[:, kv_offset : kv_offset + keys]
        if pattern.images.shape[0] != batch or pattern.images.shape[1] != keys:
            mask.pattern = None
    if pattern.right != 0 and not pattern.counts_slots and not pattern.chunk:
        mask.packable = pattern.groups is not None or (
            queries == keys and model_table.may_be_packed(config)
        )
        mask.first_query = 0  # every query sees every key, so its offset does not matter
    return mask


def _add_the_batch(mask: Mask) -> None:
    mask.row = batches.packed_row()
    noted = None if mask.row is not None else batches.current(mask.batch, mask.queries)
    if noted is None:
        return
    if mask.packable:
        mask.documents = noted.for_attention()
        mask.real = mask.real if noted.filler is None else None
    mode().plan_ahead(mask)


def _refuse_unknown_chunks(mask: Mask, config: Any, local_size: int | None) -> None:
    """The dense mask would count chunks from the row's start, not from each document's."""
    chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    if chunked and mask.pattern is None and mask.documents.has_a_form:
        raise NotImplementedError(
            "varattn cannot read this chunked mask, so it cannot start each document's chunks "
            "afresh; pad instead of packing, or under torch.compile use torch 2.14 or newer"
        )


def _build(batch: int, queries: int, keys: int, **kwargs: Any) -> Any:
    return masking_utils.sdpa_mask(batch_size=batch, q_length=queries, kv_length=keys, **kwargs)
