"""Reads sequence boundaries on the host, and refuses bad ones."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from varattn.backends.call import Call
from varattn.environment import setting

Indices = NDArray[np.int64]


def may_read(boundaries: Tensor) -> bool:
    """On the CPU a look is free. Elsewhere it stalls the device, so the user must ask for it."""
    value = setting("VARATTN_CHECK")
    if value not in ("", "0", "1"):
        raise ValueError(f"VARATTN_CHECK is {value!r}; it must be 0 or 1")
    return value == "1" or boundaries.is_cpu


def read_boundaries(name: str, cu_seqlens: Tensor, rows: int) -> Indices:
    """The boundaries as an array, checked against a tensor of `rows` rows."""
    cu = cu_seqlens.cpu().numpy().astype(np.int64, copy=False)
    falls = cu[1:] < cu[:-1]
    if falls.any():
        at = int(falls.argmax())
        raise ValueError(
            f"{name} falls from {cu[at]} to {cu[at + 1]} at entry {at + 1}; it must not decrease"
        )
    if cu[0] < 0:
        raise ValueError(f"{name} starts at {cu[0]}; it must not be negative")
    if cu[-1] > rows:
        raise ValueError(f"{name} ends at {cu[-1]}; it must not pass the {rows} rows given")
    return cu


def read_sequences(call: Call) -> tuple[Indices, Indices, Indices, Indices]:
    """Each sequence's first query, query count, first key and key count."""
    cu_q = read_boundaries("cu_seqlens", call.cu_q, call.q.shape[0])
    keys, shared = call.k.shape[0], call.cu_k is call.cu_q
    name = "cu_seqlens (also the keys')" if shared else "cu_seqlens_k"
    cu_k = cu_q if shared and cu_q[-1] <= keys else read_boundaries(name, call.cu_k, keys)
    return (
        cu_q[:-1],
        _lengths("seqused_q", cu_q, call.used_q),
        cu_k[:-1],
        _lengths("seqused_k", cu_k, call.used_k),
    )


def _lengths(name: str, cu: Indices, seqused: Tensor | None) -> Indices:
    slots = cu[1:] - cu[:-1]
    if seqused is None:
        return slots
    used = seqused.cpu().numpy().astype(np.int64, copy=False)
    bad = (used < 0) | (used > slots)
    if bad.any():
        at = int(bad.argmax())
        raise ValueError(
            f"{name}[{at}] is {used[at]}; it must be from 0 to that sequence's {slots[at]} rows"
        )
    return used
