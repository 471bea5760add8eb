"""Copies that report to an mbarrier, and TMA stores. Each takes effect as late as it can."""

import numpy as np

from tools.gpusim.ptx.arrays import Integers, Mask
from tools.gpusim.ptx.barriers import mbarrier_at
from tools.gpusim.ptx.batch import WARP, Batch, handles
from tools.gpusim.ptx.errors import POISON, EmulationError
from tools.gpusim.ptx.parse import Address, Instruction
from tools.gpusim.ptx.shared import require_aligned, rows_at
from tools.gpusim.ptx.signals import Store
from tools.gpusim.ptx.transfers import load_global, store_global, take_copies
from tools.gpusim.tensor_map import CHUNK, TensorMap


def _box(
    batch: Batch, tensor: Address, tile: Address, thread: int
) -> tuple[Integers, Integers, Mask]:
    """For each 16 bytes of a box: its shared place, its global address, and if it is in bounds."""
    at = batch.value(tensor.base, thread) + tensor.offset
    tensor_map = TensorMap.decoded(batch.parameters[at:].tobytes())
    if tensor_map.broken_rule() or len(tensor.coordinates) != len(tensor_map.shape):
        raise EmulationError("it is given no tensor map of its rank")
    start = batch.shared_address(tile, thread)
    require_aligned(np.array(start), 128, "TMA box")
    places = batch.shared.places(batch.block[thread], tensor_map.shared_chunks(start), CHUNK)
    return places, *tensor_map.global_chunks([batch.value(x, thread) for x in tensor.coordinates])


@handles(
    "cp.async.bulk.tensor", r"\dd|shared(::cluster)?|global|mbarrier::complete_tx::bytes|bulk_group"
)
def copy_box(batch: Batch, instruction: Instruction, *operands: Address) -> None:
    for thread in batch.acting():
        (_store if "bulk_group" in instruction.modifiers else _load)(batch, thread, *operands)


def _load(batch: Batch, thread: int, tile: Address, tensor: Address, barrier: Address) -> None:
    places, addresses, inside = _box(batch, tensor, tile, thread)
    data = np.zeros((len(places), CHUNK), "u1")
    if inside.any():
        data[inside] = load_global(batch, addresses[inside], CHUNK)
    batch.ordered.begin_async_write(places, batch.agent(thread)[1])
    batch.shared.put(places, np.full_like(data, POISON))
    mbarrier_at(batch, barrier, thread).add_copy(places, data, data.nbytes)


def _store(batch: Batch, thread: int, tensor: Address, tile: Address) -> None:
    places, addresses, inside = _box(batch, tensor, tile, thread)
    reading = batch.ordered.begin_async_read(places, batch.warps_from(thread, 1))
    group = batch.signals.store_commits[thread]
    batch.signals.stores[thread].append(Store(group, reading, places[inside], addresses[inside]))


@handles("cp.async.bulk.commit_group")
def commit_stores(batch: Batch, instruction: Instruction) -> None:
    batch.signals.store_commits.update(batch.acting())


@handles("cp.async.bulk.wait_group", "read")
def wait_for_stores(batch: Batch, instruction: Instruction, running: str) -> None:
    for thread in batch.acting():
        stores = batch.signals.stores[thread]
        while stores and stores[0].group < batch.signals.store_commits[thread] - int(running, 0):
            _, reading, places, addresses = stores.pop(0)
            if len(places):
                store_global(batch, addresses, rows_at(batch.shared.bytes, places, CHUNK))
            batch.ordered.end_async_read(reading, batch.warps_from(thread, 1))


@handles("cp.async.mbarrier.arrive", "shared")
def report_copies(batch: Batch, instruction: Instruction, barrier: Address) -> None:
    """The barrier's phase now also waits for each active thread's `cp.async` copies."""
    for copies in take_copies(batch, batch.committed + 1):
        for thread in batch.leaders():
            mine = copies.threads // WARP == thread // WARP
            mbarrier_at(batch, barrier, thread).add_copy(copies.places[mine], copies.data[mine], 0)
