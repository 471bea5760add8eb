"""Attention over a table of sequences whose true size is known only when a compiled graph runs.

The number of sequences in a padded batch depends on its values, and a graph's shapes may not. So
the graph carries a table padded to the most that there could be, and these ops cut it. Its rows are
cu_q, cu_k, the parents and used_k. Saved programs fix how they are passed: the parents take the
place of used_q, and two more tensors follow a Call's fields:

    extent  (4,) on the host: the number of sequences, both hints, and whether they form a forest
    real_k  is not read, as the table holds all that it does

This module does not import transformers, as `varattn.legacy` needs it.
"""

from typing import Any

from torch import Tensor

from varattn import ops
from varattn.backends.call import Call
from varattn.backends.launch import Launch, launch_for
from varattn.plan.describe import describe_batch, describe_call


def attend(
    table: Tensor,
    extent: Tensor,
    window: tuple[int, int],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    **scoring: Any,
) -> Tensor:
    """With its first three arguments bound, this is called as a Plan is."""
    batch = describe_batch(table[0], 0, table[1], 0, table[2, :-1], table[3, :-1], False, window)
    return forward(*describe_call(batch, q, k, v, **scoring), extent, None)[0]


def _resolve(call: Call, extent: Tensor, real_k: Tensor | None) -> tuple[Call, Launch]:
    call = call.from_table(extent)
    return call, launch_for(call)


forward, backward = ops.define("table_attention", ", Tensor extent, Tensor? real_k", _resolve)
