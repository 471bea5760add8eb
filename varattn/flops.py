"""Importing this teaches `FlopCounterMode` our ops. `_varattn_hook` does so once that is loaded.

They are counted as torch counts SDPA on each sequence alone, so that the two can be compared: every
query with every key of its sequence and of its ancestors, whatever the mask.
"""

from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from varattn import internals
from varattn.backends.boundaries import Sequences
from varattn.backends.call import Call, Upstream
from varattn.plan.table import cut_to

_ops = torch.ops.varattn


@register_flop_formula([_ops.attention_forward, _ops.table_forward], get_raw=True)
def _forward(*fields: Any, **_: Any) -> int:
    """Q K' and P V."""
    return _flops(fields, over_keys=1, over_values=1)


@register_flop_formula([_ops.attention_backward, _ops.table_backward], get_raw=True)
def _backward(*fields: Any, **_: Any) -> int:
    """Q K' again, dQ and dK; then dP and dV."""
    return _flops(fields[len(Upstream._fields) :], over_keys=3, over_values=2)


def _flops(fields: tuple[Any, ...], over_keys: int, over_values: int) -> int:
    """`over_keys` products have q's head size, and `over_values` have v's."""
    call, extras = Call(*fields[: len(Call._fields)]), fields[len(Call._fields) :]
    (queries, heads, size), value_size = call.q.shape, call.v.shape[-1]
    if not internals.has_values(call.cu_q):  # as under torch.compile, or on the meta device
        scores = queries * (call.longest_k or call.key_slots)
    else:
        sequences = Sequences(cut_to(call, *extras) if extras else call)
        _, used_q, _, used_k = sequences.spans()
        if sequences.forest is not None:
            used_k = used_k + sequences.forest.over_ancestors(used_k)
        scores = int(used_q @ used_k)
    return 2 * scores * heads * (over_keys * size + over_values * value_size)
