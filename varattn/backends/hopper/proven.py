"""The calls for which the automatic choice takes the Hopper kernels.

A row belongs here only if that card has shown them right, and faster than the 'triton' backend on
every workload. `make gpu-check STEPS=hopper` prints such rows.
"""

from typing import NamedTuple

from varattn.backends.call import UNBOUNDED, Call
from varattn.backends.cuda import placement


class Row(NamedTuple):
    """It stands for what is raced: causal self-attention with no window, softcap or forest."""

    card: str
    dtype: str
    heads: int
    kv_heads: int
    head_size: int


PROVEN: frozenset[Row] = frozenset()


def row_of(call: Call) -> Row | None:
    """The row that would cover this call, if any could."""
    q, k = call.q, call.k
    causal = call.left == UNBOUNDED and call.right == 0 and not call.is_forest
    if not (causal and k.shape[:-2] == q.shape[:1] and not call.softcap and placement.on_nvidia(q)):
        return None
    dtype = str(q.dtype).removeprefix("torch.")
    return Row(placement.card_name(q), dtype, q.shape[1], k.shape[1], q.shape[2])


def covers(call: Call) -> bool:
    return bool(PROVEN) and row_of(call) in PROVEN
