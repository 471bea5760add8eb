"""Device helpers: the checks of csrc/cuda/bad_indices.cuh, which report to the host's `word`."""

import triton
import triton.language as tl

from varattn.backends.triton.kernels.arguments import Cache, Pack
from varattn.backends.triton.kernels.forest import Sizes, parent_of
from varattn.backends.triton.kernels.sequence import clamp

MOST_CHECKERS = tl.constexpr(256)  # programs of one launch
_START, _FALL, _END, _USED = (tl.constexpr(n) for n in range(1, 5))
_OF_KEYS = tl.constexpr(4)
_PARENT, _PREORDER, _CACHED_KEYS, _SLOT, _PAGE = (tl.constexpr(n) for n in range(9, 14))


@triton.jit
def check_indices(
    word: tl.tensor, pack: Pack, cache: Cache, sizes: Sizes, b: tl.tensor, V: tl.constexpr
) -> None:
    """Sequence b's entries. For b = `sequences`, that is only the last boundary."""
    sequences = sizes.sequences
    if b < sequences:
        if V.cached:
            _check_pages(word, pack, cache, b, sizes.keys)
        if pack.parents is not None:
            _check_parent(word, pack, sizes, b)
    if V.cached:  # the keys are not in the rows that their boundaries count
        _check_side(word, pack.cu_k, pack.used_k, 0, b, sequences, 2**31 - 1, _OF_KEYS)
    else:
        _check_side(
            word, pack.cu_k, pack.used_k, pack.has_used_k, b, sequences, sizes.keys, _OF_KEYS
        )
    # Last, as it may be the keys' tensor too.
    _check_side(word, pack.cu_q, pack.used_q, pack.has_used_q, b, sequences, sizes.queries, 0)


@triton.jit
def _report(
    word: tl.tensor, bad: tl.tensor, FAULT: tl.constexpr, at: tl.tensor, value: tl.tensor
) -> None:
    low = tl.minimum(at, 2**28 - 1).to(tl.int64) * 16 + FAULT
    tl.store(word, (clamp(value, 1 - 2**31, 2**31 - 1).to(tl.int64) << 32) + low, mask=bad)


@triton.jit
def _check_side(
    word: tl.tensor,
    cu: tl.tensor,
    used: tl.tensor,
    has_used: tl.tensor,
    b: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    OF: tl.constexpr,
) -> None:
    real = b < sequences
    start, end = tl.load(cu + b), tl.load(cu + b + 1, mask=real, other=0)
    counted = real & (has_used != 0)
    count = tl.load(used + b, mask=counted, other=0)
    _report(word, counted & ((count < 0) | (count > end - start)), OF + _USED, b, count)
    _report(word, real & (end < start), OF + _FALL, b + 1, end)
    _report(word, (b == sequences) & (start > tokens), OF + _END, b, start)
    _report(word, (b == 0) & (start < 0), OF + _START, b, start)


@triton.jit
def _check_parent(word: tl.tensor, pack: Pack, sizes: Sizes, b: tl.tensor) -> None:
    """In preorder, a parent lies on the path from the sequence before to its root."""
    parent, on_path = tl.load(pack.parents + b), b - 1
    while (on_path > parent) & (parent >= 0):
        on_path = parent_of(pack, sizes, on_path)
    _report(word, (parent >= 0) & (on_path != parent), _PREORDER, b, parent)
    _report(word, (parent < -1) | (parent >= b), _PARENT, b, parent)


@triton.jit
def _check_pages(word: tl.tensor, pack: Pack, cache: Cache, b: tl.tensor, most: tl.tensor) -> None:
    """Only the entries that list a page in use are looked at."""
    used = tl.load(pack.used_k + b, mask=pack.has_used_k != 0, other=0)
    between = tl.load(pack.cu_k + b + 1) - tl.load(pack.cu_k + b)
    keys = tl.where(pack.has_used_k != 0, used, between)
    _report(word, (keys < 0) | (keys > most), _CACHED_KEYS, b, keys)
    if (keys > 0) & (keys <= most):
        first, last, room = keys * 0, keys - 1, cache.columns * cache.page_size
        if cache.slots is not None:
            slots = cache.slots + b.to(tl.int64) * most
            first, last = tl.load(slots), tl.load(slots + last)
        end = clamp(last, 0, room - 1) // cache.page_size + 1
        row, ahead = cache.table + b.to(tl.int64) * cache.columns, tl.arange(0, 32)
        for at in tl.range(clamp(first, 0, room) // cache.page_size, end, 32, num_stages=1):
            page = tl.load(row + at + ahead, mask=at + ahead < end, other=0)
            _report(word + 0 * ahead, (page < 0) | (page >= cache.pages), _PAGE, b, page)
        _report(word, last >= room, _SLOT, b, last)
        _report(word, first < 0, _SLOT, b, first)
