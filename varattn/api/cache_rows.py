"""Where each sequence lies in the cache of `flash_attn_with_kvcache`, and appending to it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from varattn import tracing
from varattn.backends.boundaries import may_read
from varattn.plan import checks


class CacheRows:
    """Checks the arguments of the same names. A cache with no table has one page a sequence."""

    def __init__(
        self,
        k_cache: Tensor,
        batch: int,
        appended: int,
        cache_seqlens: Any,
        cache_batch_idx: Tensor | None,
        cache_leftpad: Tensor | None,
        block_table: Tensor | None,
    ) -> None:
        (self._pages, self._page_size), device = k_cache.shape[:2], k_cache.device
        self.table = self._table(batch, device, cache_batch_idx, block_table)
        self.room = self.table.shape[1] * self._page_size
        if not isinstance(cache_seqlens, Tensor):
            length = self.room if cache_seqlens is None else cache_seqlens
            length = checks.require_integer("cache_seqlens", length)
            if not 0 <= length <= self.room - appended:
                limit = _limit(self.room, appended)
                raise ValueError(f"cache_seqlens is {length}; it must be {limit}")
            cache_seqlens = torch.full((batch,), length, dtype=torch.int32, device=device)
        _require_vector("cache_seqlens", cache_seqlens, batch, device)
        if cache_leftpad is not None:
            _require_vector("cache_leftpad", cache_leftpad, batch, device)

        indices = (cache_seqlens, cache_batch_idx, cache_leftpad, self.table)
        sizes = (self._pages, self._page_size, appended)
        known = tracing.values_are_known(*indices)
        self.readable = known and not k_cache.is_meta and may_read(cache_seqlens)
        # A bound on the slots in use, with the pads and the new keys.
        self.longest = _check_values(*indices, *sizes) if self.readable else self.room
        self.lengths = cache_seqlens if known else _checked_lengths(*indices, *sizes)
        self.appended, self.slots = appended, None
        self.keys = self.lengths + appended if appended else self.lengths
        if cache_leftpad is not None:
            self.keys = self.keys - cache_leftpad
            self.slots = cache_leftpad[:, None] + _count(self.longest, device)
        if appended and not self.readable:  # new keys must not hide a bad length from the kernel
            self.keys = torch.threshold(self.keys, appended - 1, -1)

    def positions(self, tokens: int) -> Tensor:
        """(B, tokens): the slots that follow each sequence's cached keys."""
        return self.lengths[:, None].long() + _count(tokens, self.table.device)

    def append(self, k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor) -> None:
        """k and v are (B, appended, Hkv, D). The table's entries must have been checked."""
        if not (k.numel() and k_cache.numel() and self.room):
            return
        wanted = self.positions(self.appended)
        slot = wanted.clamp(0, self.room - 1)
        page = self.table.gather(1, slot // self._page_size).flatten()
        fits, slot = (slot == wanted).flatten(), slot.flatten() % self._page_size
        pairs = [(k_cache, k.flatten(0, 1)), (v_cache, v.flatten(0, 1))]
        if not self.readable:
            # Leaving out a token that does not fit would wait for the device. So it repeats the
            # write of one that does, or if there is none, writes back what the cache holds.
            wanted, page = page, page.clamp(0, self._pages - 1)
            fits = fits & (page == wanted)
            source = torch.where(fits, _count(len(fits), fits.device), fits.int().argmax())
            page, slot, fits = page[source], slot[source], fits[source, None, None]
            pairs = [(x, torch.where(fits, new[source], x[page, slot])) for x, new in pairs]
        for cache, new in pairs:
            cache[page, slot] = new

    def _table(
        self, batch: int, device: torch.device, rows: Tensor | None, block_table: Tensor | None
    ) -> Tensor:
        if block_table is not None:
            if rows is not None:
                raise ValueError(
                    "cache_batch_idx does not combine with block_table; pass the table's rows in "
                    "the batch's order, as block_table[cache_batch_idx]"
                )
            checks.require_tensor("block_table", block_table, "sequences", "pages")
            checks.require_for_each_sequence("block_table", block_table, batch)
            checks.require_device("block_table", block_table, "q", device)
            return block_table
        if rows is not None:
            _require_vector("cache_batch_idx", rows, batch, device)
            return rows[:, None]
        if self._pages < batch:
            raise ValueError(
                f"k_cache has {self._pages} rows; it must have one for each of q's {batch} "
                "sequences, unless cache_batch_idx or block_table is given"
            )
        return _count(batch, device)[:, None]


def _check_values(
    cache_seqlens: Tensor,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    table: Tensor,
    pages: int,
    page_size: int,
    appended: int,
) -> int:
    """Reads them, and gives the most slots that any sequence will have in use."""
    lengths, room = cache_seqlens.cpu().numpy().astype(np.int64), table.shape[1] * page_size
    bad = (lengths < 0) | (lengths > room - appended)
    _refuse("cache_seqlens", lengths, bad, _limit(room, appended))
    if cache_batch_idx is not None:
        rows, limit = cache_batch_idx.cpu().numpy(), f"the number of one of k_cache's {pages} rows"
        _refuse("cache_batch_idx", rows, (rows < 0) | (rows >= pages), limit)
    if cache_leftpad is not None:
        pads, limit = cache_leftpad.cpu().numpy(), "from 0 to cache_seqlens, which counts pads"
        _refuse("cache_leftpad", pads, (pads < 0) | (pads > lengths), limit)
    if appended:
        column, slot = np.divmod(lengths[:, None] + np.arange(appended), page_size)
        page = np.take_along_axis(table.cpu().numpy(), column, 1).astype(np.int64)
        # The call's own check of the table names a bad page.
        places = np.sort((page * page_size + slot)[(page >= 0) & (page < pages)])
        if len(twice := places[1:][places[1:] == places[:-1]]):
            row, at = divmod(int(twice[0]), page_size)
            raise ValueError(
                f"two new keys would both go to k_cache[{row}, {at}]; cache_batch_idx or "
                "block_table must give each sequence its own place to append"
            )
    return int(lengths.max(initial=0)) + appended


@torch.library.custom_op("varattn::checked_lengths", mutates_args=())
def _checked_lengths(
    cache_seqlens: Tensor,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    table: Tensor,
    pages: int,
    page_size: int,
    appended: int,
) -> Tensor:
    """`_check_values` in a graph. Every write depends on its result, so none comes before it."""
    if may_read(cache_seqlens):
        _check_values(
            cache_seqlens, cache_batch_idx, cache_leftpad, table, pages, page_size, appended
        )
    return cache_seqlens.clone()


_checked_lengths.register_fake(lambda cache_seqlens, *_: cache_seqlens.clone())


def _limit(room: int, appended: int) -> str:
    limit = f"from 0 to the cache's {room} slots a sequence"
    return f"{limit}, less the {appended} to append" if appended else limit


def _count(n: int, device: torch.device) -> Tensor:
    return torch.arange(n, dtype=torch.int32, device=device)


def _require_vector(name: str, value: Any, batch: int, device: torch.device) -> None:
    checks.require_tensor(name, value, "sequences")
    checks.require_for_each_sequence(name, value, batch)
    checks.require_device(name, value, "q", device)


def _refuse(name: str, values: Any, bad: Any, limit: str) -> None:
    if bad.any():
        raise ValueError(f"{name}[{bad.argmax()}] is {values[bad.argmax()]}; it must be {limit}")
