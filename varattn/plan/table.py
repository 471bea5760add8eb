"""Attention over a table of sequences whose true size is known only when a compiled graph runs.

The number of sequences in a padded batch depends on its values, and a graph's shapes may not. So
the graph carries a table padded to the most that there could be, and these ops cut it. Its rows are
cu_q, cu_k, the parents and used_k. `extent` is on the host, and has the number of sequences, the
longest of the queries and of the keys, and whether they form a forest.
"""

from typing import Any

import torch
from torch import Tensor

from varattn import ops
from varattn.backends.call import Call
from varattn.backends.launch import Launch, launch_for
from varattn.plan.describe import describe_batch, describe_call


def empty(most: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """A table with room for `most` sequences, and its extent."""
    table = torch.empty(4, most + 1, dtype=torch.int32, device=device)
    return table, torch.empty(4, dtype=torch.int64, device="cpu")


def filled(table: Tensor, cu_q: Tensor, cu_k: Tensor, *forest: Any) -> tuple[Tensor, Tensor]:
    """From sequences on the host. `forest` is their parents and used_k, or None for both."""
    for row, values in zip(table.zero_(), (cu_q, cu_k, *forest), strict=True):
        if values is not None:
            row[: len(values)] = values
    hints = (int(cu.diff().max()) for cu in (cu_q, cu_k))
    return table, torch.tensor([len(cu_q) - 1, *hints, forest[0] is not None], device="cpu")


def attend(
    table: Tensor, extent: Tensor, window: tuple[int, int], *qkv: Any, **scoring: Any
) -> Tensor:
    """With its first three arguments bound, this is called as a Plan is."""
    cu_q, cu_k, parents, used_k = table[0], table[1], table[2, :-1], table[3, :-1]
    batch = describe_batch(cu_q, 0, cu_k, 0, None, used_k, False, window)._replace(parents=parents)
    return forward(*describe_call(batch, *qkv, **scoring), extent)[0]


def cut_to(call: Call, extent: Tensor) -> Call:
    """The call that an op's arguments stand for."""
    count, longest_q, longest_k, is_forest = extent.tolist()
    dropped = len(call.cu_q) - 1 - count
    call = call.with_indices(lambda x: x[: len(x) - dropped])
    call = call._replace(longest_q=longest_q, longest_k=longest_k)
    return call if is_forest else call._replace(used_k=None, parents=None)


def _resolve(call: Call, extent: Tensor) -> tuple[Call, Launch]:
    call = cut_to(call, extent)
    return call, launch_for(call)


forward, backward = ops.define("table", ", Tensor extent", _resolve)
