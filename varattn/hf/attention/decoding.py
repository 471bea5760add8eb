"""A single-token step of generation, on the kernels that decode. The cache is read in place."""

import functools
from typing import Any

import torch
from torch import Tensor

from varattn import backends, internals, tracing
from varattn.hf.attention.dense import Scores
from varattn.hf.forward.call import once_a_pass
from varattn.plan import BatchPlan
from varattn.plan.describe import describe_batch, describe_call


def can_decode(query: Tensor, key: Tensor, value: Tensor, seen: Any, scores: Scores) -> bool:
    """Whether `decode` takes these arguments of `dense_attention`."""
    (batch, heads, queries, size), (_, kv_heads, keys, value_size) = query.shape, value.shape
    if queries != 1 or scores.bias is not None or scores.dropout or scores.weights:
        return False
    is_a_list = seen is None or (seen.dtype == torch.bool and seen.shape[1:] == (1, 1, keys))
    if not is_a_list or (seen is not None and len(seen) not in (1, batch)):
        return False
    inputs = (x for x in (query, key, value, scores.sinks) if x is not None)
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        return False
    sizes = int(heads), int(kv_heads), int(size), int(value_size)
    return tracing.runs_forward_only() and _has_a_kernel(query.device, query.dtype, *sizes)


def decode(query: Tensor, key: Tensor, value: Tensor, seen: Any, scores: Scores) -> Tensor:
    """From (B, H, 1, D) and a boolean mask, to (B, 1, H, Dv)."""
    batch, _, keys, _ = key.shape
    # The entry keeps `seen` alive, so that its id is not used again.
    name = (id(seen) if tracing.values_are_known() else None, batch, keys, query.device)
    _, plan = once_a_pass(name, lambda: (seen, _plan(batch, keys, seen, query.device)))
    qkv = query.squeeze(2), key.transpose(1, 2), value.transpose(1, 2)
    return plan(*qkv, **scores.keywords()).unsqueeze(1)


def _plan(batch: int, keys: int, seen: Tensor | None, device: torch.device) -> BatchPlan:
    """Each row of the cache is one page. Listing the slots seen fits any mask, with no read."""
    row = torch.arange(batch + 1, dtype=torch.int32, device=device)
    used, slots = row.new_full((batch,), keys), None
    if seen is not None:
        seen = seen[:, 0, 0].to(device).expand(batch, keys)
        slot = torch.arange(keys, dtype=torch.int32, device=device).expand(batch, keys)
        # The nth slot seen goes to column n. All the others go to a column 0, which is dropped.
        slots = slot.new_zeros(batch, keys + 1).scatter(1, seen.cumsum(1) * seen, slot)
        used, slots = seen.sum(1, dtype=torch.int32), slots[:, 1:].contiguous()
    described = describe_batch(row, 1, seqused_k=used, block_table=row[:-1, None])
    return BatchPlan(described._replace(slots=slots), trusted=True)


@internals.constant_when_traced
def _has_a_kernel(*kind: Any) -> bool:
    """Where the automatic choice would be the "torch" backend, SDPA is faster."""
    return _has_a_kernel_under(backends.default_name(), *kind)


@functools.cache
def _has_a_kernel_under(named: str, device: torch.device, dtype: torch.dtype, *sizes: int) -> bool:
    heads, kv_heads, size, value_size = sizes
    q, k, v = (
        torch.empty(shape, dtype=dtype, device=device)
        for shape in ((0, heads, size), (0, 1, kv_heads, size), (0, 1, kv_heads, value_size))
    )
    cu = torch.empty(1, dtype=torch.int32, device=device)
    call = describe_call(describe_batch(cu, block_table=cu.new_empty(0, 1)), q, k, v)
    names = (named,) if named in backends.BACKENDS else backends.kernels_for(q)
    return any(backends.BACKENDS[name].why_not(call) is None for name in names)
