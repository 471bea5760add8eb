"""Bad indices on a GPU become an error at a later call, so that no call waits for the device.

The forward kernels check the boundaries, lengths, parents and block table that they are given.
They report a bad one in a word of pinned host memory, which the host can read at no cost. From its
lowest bit on, the word has 4 bits for the kind of fault, 28 for the entry's index and 32 for its
value. csrc/cuda/bad_indices.cuh and triton/kernels/bad_indices.py number the kinds as here.
"""

import atexit
import collections
import ctypes
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MESSAGES = (
    "cu_seqlens starts at {value}; it must not be negative",
    "cu_seqlens falls to {value} at entry {at}; it must not decrease",
    "cu_seqlens ends at {value}; it must not pass the rows given",
    "seqused_q[{at}] is {value}; it must be from 0 to that sequence's rows",
    "cu_seqlens_k starts at {value}; it must not be negative",
    "cu_seqlens_k falls to {value} at entry {at}; it must not decrease",
    "the keys' cu_seqlens ends at {value}; it must not pass the rows of k",
    "seqused_k[{at}] is {value}; it must be from 0 to that sequence's rows",
    "parents[{at}] is {value}; it must be -1 or the number of an earlier sequence",
    (
        "parents[{at}] is {value}, whose descendants have ended; list the sequences in preorder, "
        "with each one's descendants right after it"
    ),
    "sequence {at} has {value} keys; seqused_k, or cache_seqlens less cache_leftpad, must be 0 or "
    "more, and the cache must have room for them",
    "sequence {at} has a key in slot {value}; cache_leftpad must be 0 or more, and the cache must "
    "have room for cache_seqlens",
    "row {at} of block_table, or of cache_batch_idx, has {value}; it must be the number of one of "
    "the cache's pages",
)
_EXPLANATION = (
    "This comes from an earlier call on the GPU, whose results are not valid. Set "
    "VARATTN_CHECK=1 to raise at that call"
)
_KINDS = (ValueError, NotImplementedError)
_SECONDS_AT_EXIT = 5  # no longer, as the device may be stuck in a collective


class Mailbox:
    """One device's word. Its launches `look` whenever `word` or `pending` holds anything."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"  # else it is a stand-in
        self.tensor = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=self._on_gpu)
        self.word = ctypes.c_int64.from_address(self.tensor.data_ptr())
        self.pending: collections.deque[tuple[Any, Callable[..., object], list[Tensor]]]
        self.pending = collections.deque()
        atexit.register(self._print_last_error, os.getpid())

    def check_later(self, check: Callable[..., object], *tensors: Tensor) -> None:
        """For indices that no kernel will see: `check` gets copies of them when those arrive."""
        if not torch.cuda.is_current_stream_capturing():
            self.look()
            here = (x.to(self._device) if x.is_cuda else x for x in tensors)  # for one event
            copies = [x.to("cpu", non_blocking=x.is_cuda, copy=True) for x in here]
            arrived = torch.cuda.current_stream(self._device).record_event()
            self.pending.append((arrived, check, copies))

    def look(self) -> None:
        """Raise if an earlier call had bad indices."""
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            return
        try:
            self._raise_what_has_arrived()
        except _KINDS:
            if self._on_gpu:  # or the bad batch's other layers would report it again
                torch.cuda.synchronize(self._device)
            self.word.value = 0
            self.pending.clear()
            raise

    def _print_last_error(self, owner: int) -> None:
        if os.getpid() != owner:  # a forked child has neither the device nor the pinned memory
            return
        deadline = time.monotonic() + _SECONDS_AT_EXIT * self._on_gpu
        try:
            stream = torch.cuda.current_stream
            while time.monotonic() < deadline and not stream(self._device).query():
                time.sleep(0.001)
            self._raise_what_has_arrived()
        except _KINDS as error:
            print(f"varattn: {type(error).__name__}: {error}", file=sys.stderr)
        except RuntimeError:  # the device has failed, and torch has said so
            pass

    def _raise_what_has_arrived(self) -> None:
        try:
            while self.pending:
                arrived, check, copies = first = self.pending.popleft()
                if not arrived.query():
                    self.pending.appendleft(first)
                    break
                check(*copies)
            if word := self.word.value:
                message = _MESSAGES[(word & 15) - 1]
                raise ValueError(message.format(at=word >> 4 & 2**28 - 1, value=word >> 32))
        except _KINDS as error:
            raise type(error)(f"{error}. {_EXPLANATION}") from None


# They last as long as the process, as a captured graph may write to one at any time.
_mailboxes: dict[torch.device, Mailbox] = {}


@functools.cache
def mailbox_of(device: torch.device) -> Mailbox:
    return _mailboxes.setdefault(device, Mailbox(device))  # two threads may both get here
