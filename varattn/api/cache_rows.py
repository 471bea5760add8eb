"""Where each sequence lies in the cache of `flash_attn_with_kvcache`, and appending to it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from varattn import tracing
from varattn.api.overlap import require_own_memory
from varattn.backends.boundaries import may_read
from varattn.plan import checks


class Write(NamedTuple):
    cache: Tensor
    page: Tensor
    slot: Tensor
    values: Tensor


def write(writes: list[Write]) -> None:
    with torch.no_grad():
        for cache, page, slot, values in writes:
            cache[page, slot] = values


class CacheRows:
    """Checks the arguments of the same names. A cache with no table has one page a sequence."""

    def __init__(
        self,
        k_cache: Tensor,
        v_cache: Tensor,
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
        known, self._caches = tracing.values_are_known(*indices), (k_cache, v_cache)
        if appended and tracing.is_plain_python():
            _require_writable(k_cache, v_cache)
        self.readable = known and not k_cache.is_meta and may_read(cache_seqlens)
        # A bound on the slots in use, with the pads and the new keys.
        self.longest = _check_values(*indices, *sizes) if self.readable else self.room
        written = (k_cache.detach(), v_cache.detach()) if appended and not known else ()
        self.lengths = cache_seqlens if known else _checked_lengths(*indices, *sizes, *written)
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

    def append(self, k: Tensor, v: Tensor) -> list[Write]:
        """Write k and v, which are (B, appended, Hkv, D), and give the writes that undo that."""
        if not (k.numel() and self._caches[0].numel() and self.room):
            return []
        wanted = self.positions(self.appended)
        slot = wanted.clamp(0, self.room - 1)
        page = self.table.gather(1, slot // self._page_size).flatten()
        fits, slot = (slot == wanted).flatten(), slot.flatten() % self._page_size
        new = [k.flatten(0, 1), v.flatten(0, 1)]
        if not self.readable:
            # Leaving out a token that does not fit would wait for the device. So it repeats the
            # write of one that does, or if there is none, writes back what the cache holds.
            wanted, page = page, page.clamp(0, self._pages - 1)
            fits = fits & (page == wanted)
            source = torch.where(fits, _count(len(fits), fits.device), fits.int().argmax())
            page, slot, fits = page[source], slot[source], fits[source, None, None]
        old = [Write(cache, page, slot, cache[page, slot]) for cache in self._caches]
        if not self.readable:
            new = [
                torch.where(fits, x[source], was.values) for x, was in zip(new, old, strict=True)
            ]
        write([was._replace(values=x) for x, was in zip(new, old, strict=True)])
        return old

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


def _require_writable(k_cache: Tensor, v_cache: Tensor) -> None:
    require_own_memory(k_cache, v_cache)
    if not torch.is_inference_mode_enabled() and (k_cache.is_inference() or v_cache.is_inference()):
        raise ValueError(  # torch would write to it first, and then raise
            "the cache was made under torch.inference_mode; append to it in that mode too"
        )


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
        _require_own_slots(lengths, table.cpu().numpy(), pages, page_size, appended)
    return int(lengths.max(initial=0)) + appended


def _require_own_slots(lengths: Any, table: Any, pages: int, page_size: int, appended: int) -> None:
    """No two sequences may append to one slot, unless both are spare.

    A CUDA graph has a fixed batch size, so a server fills its batch with spare rows that all point
    at a reserved page. Such a row decodes with at most one cached key, or lists only that page.
    """
    spare = (lengths <= 1) & (appended == 1)
    if table.shape[1] > 1:
        one_page = (table == table[:, :1]).all(1)
        spare |= one_page & (appended == 1 or not one_page.all())  # or the table was never filled
    column, slot = np.divmod(lengths[:, None] + np.arange(appended), page_size)
    page = np.take_along_axis(table, column, 1).astype(np.int64)
    exists = (page >= 0) & (page < pages)  # the call's own check of the table names a bad page
    place = page * page_size + slot
    of_spares, of_others = place[exists & spare[:, None]], place[exists & ~spare[:, None]]
    places = np.sort(np.concatenate([np.unique(of_spares), of_others]))
    if len(twice := places[1:][places[1:] == places[:-1]]):
        row, at = divmod(int(twice[0]), page_size)
        raise ValueError(
            f"two new keys would both go to k_cache[{row}, {at}]; give each sequence its own row "
            "or pages, or set cache_seqlens to 0 in rows that only fill the batch"
        )


@torch.library.custom_op("varattn::checked_lengths", mutates_args=())
def _checked_lengths(
    cache_seqlens: Tensor,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    table: Tensor,
    pages: int,
    page_size: int,
    appended: int,
    k_cache: Tensor | None = None,
    v_cache: Tensor | None = None,
) -> Tensor:
    """The checks in a graph. Every write depends on its result, so none comes before it."""
    if k_cache is not None and v_cache is not None:
        require_own_memory(k_cache, v_cache)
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
