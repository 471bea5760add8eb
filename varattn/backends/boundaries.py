"""Reads sequence boundaries, and flags about them, on the host. It refuses bad ones."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from varattn import internals, tracing
from varattn.backends import late_errors
from varattn.backends.call import Batch, Call
from varattn.backends.forest import Forest, Indices

_check_setting = internals.environment_variable("VARATTN_CHECK")


def may_read(boundaries: Tensor) -> bool:
    """On the CPU a look is free. Elsewhere it stalls the device, so the user must ask for it."""
    value = _check_setting()
    if value not in ("", "0", "1"):
        raise ValueError(f"VARATTN_CHECK is {value!r}; it must be 0 or 1")
    return value == "1" or boundaries.is_cpu


def check_without_waiting(check: Callable[..., object], *tensors: Tensor) -> None:
    """`check(*tensors)`, which reads them. On a GPU its ValueError comes at a later call."""
    if may_read(tensors[0]):
        check(*tensors)
    elif tensors[0].is_cuda:
        late_errors.mailbox_of(tensors[0].device).check_later(check, *tensors)


def peek(flag: Tensor, wait: bool = False) -> bool | None:
    """Whether the flag is true, under vmap for any example. None if that cannot be read.

    A GPU's flag is read only with `wait`, as that stalls the device.
    """
    if not tracing.values_are_known():
        return None
    flag = torch.func.debug_unwrap(flag)
    waits = wait and flag.is_cuda and not torch.cuda.is_current_stream_capturing()
    readable = internals.has_values(flag) and (waits or may_read(flag) or not flag.is_cuda)
    return bool(flag.any()) if readable else None


def raise_if(flag: Tensor, kind: type[Exception], message: str, wait: bool = False) -> None:
    """If the flag cannot be read, this is an assertion that fails when the device gets to it."""
    known = peek(flag, wait)
    if known:
        raise kind(message)
    if known is None:
        flag = torch.func.debug_unwrap(flag).any() if tracing.under_torch_func() else flag
        internals.assert_on_device(~flag, message)


def checks_are_on() -> bool:
    return _check_setting() == "1"


def read_boundaries(name: str, cu_seqlens: Tensor) -> Indices:
    """The boundaries as an array. They start at 0 or later, and never decrease."""
    cu = cu_seqlens.cpu().numpy().astype(np.int64, copy=False)
    falls = cu[1:] < cu[:-1]
    at = falls.tobytes().find(1)  # on a short array, several times as fast as any()
    if at >= 0:
        raise ValueError(
            f"{name} falls from {cu[at]} to {cu[at + 1]} at entry {at + 1}; it must not decrease"
        )
    if cu[0] < 0:
        raise ValueError(f"{name} starts at {cu[0]}; it must not be negative")
    return cu


def require_within(name: str, cu: Indices, rows: int) -> None:
    if cu[-1] > rows:
        raise ValueError(f"{name} ends at {cu[-1]}; it must not pass the {rows} rows given")


class Sequences:
    """A batch's boundaries on the host, checked in all that does not depend on q and k."""

    def __init__(self, batch: Batch | Call) -> None:
        self.cu_q = self.cu_k = read_boundaries("cu_seqlens", batch.cu_q)
        if batch.cu_k is not batch.cu_q:
            self.cu_k = read_boundaries("cu_seqlens_k", batch.cu_k)
        self.used_q = _read_used("seqused_q", batch.used_q, self.cu_q)
        # In a cache, seqused_k needs no cu_seqlens_k to make room for it.
        unbounded = batch.block_table is not None and np.array_equal(self.cu_k, self.cu_q)
        self.used_k = _read_used("seqused_k", batch.used_k, None if unbounded else self.cu_k)
        self._fitting_cache: tuple[int, ...] | None = None
        self.forest = None
        if batch.parents is not None or batch.bidirectional is not None:
            self.forest = Forest(batch.parents, len(self.cu_q) - 1)

    def require_within(self, call: Call) -> None:
        require_within("cu_seqlens", self.cu_q, call.q.shape[0])
        if call.block_table is not None:
            if self._fitting_cache != call.k.shape[:2]:
                _require_within_cache(call, call.block_table, self.spans()[3])
                self._fitting_cache = call.k.shape[:2]
            return
        name = "cu_seqlens (also the keys')" if self.cu_k is self.cu_q else "cu_seqlens_k"
        require_within(name, self.cu_k, call.k.shape[0])

    def spans(self) -> tuple[Indices, Indices, Indices, Indices]:
        """Each sequence's first query, query count, first key and key count."""
        queries = np.diff(self.cu_q) if self.used_q is None else self.used_q
        keys = np.diff(self.cu_k) if self.used_k is None else self.used_k
        return self.cu_q[:-1], queries, self.cu_k[:-1], keys


def read_sequences(call: Call) -> Sequences:
    sequences = Sequences(call)
    sequences.require_within(call)
    return sequences


def _read_used(name: str, seqused: Tensor | None, cu: Indices | None) -> Indices | None:
    if seqused is None:
        return None
    used = seqused.cpu().numpy().astype(np.int64, copy=False)
    slots = used if cu is None else cu[1:] - cu[:-1]
    bad = (used < 0) | (used > slots)
    if bad.any():
        at = int(bad.argmax())
        limit = "0 or more" if cu is None else f"from 0 to that sequence's {slots[at]} rows"
        raise ValueError(f"{name}[{at}] is {used[at]}; it must be {limit}")
    return used


def _require_within_cache(call: Call, block_table: Tensor, keys: Indices) -> None:
    """Only the entries that list a page in use are looked at."""
    (pages, page_size), most = call.k.shape[:2], int(keys.max(initial=0))
    if most > call.key_slots:
        raise ValueError(
            f"sequence {keys.argmax()} has {most} keys; block_table must have room for them, and "
            f"has {block_table.shape[1]} columns for k's {pages} pages of {page_size} slots"
        )
    table = block_table.cpu().numpy()
    bad = (table < 0) | (table >= pages)
    if not most or not bad.any():
        return
    first, last = np.zeros_like(keys), keys - 1
    if call.slots is not None:
        first, last = call.slots.cpu().numpy()[np.arange(len(keys)), [first, last]]
    column = np.arange(table.shape[1])
    in_use = (first[:, None] // page_size <= column) & (column <= last[:, None] // page_size)
    bad &= in_use & (keys[:, None] > 0)
    if bad.any():
        row, at = np.argwhere(bad)[0]
        raise ValueError(
            f"block_table[{row}, {at}] is {table[row, at]}; it must be the number of one of k's "
            f"{pages} pages"
        )
