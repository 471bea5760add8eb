"""Shared memory: its bounds, its banks, and races between warps."""

import numpy as np
from numpy.typing import NDArray

from tools.gpusim.ptx.arrays import Bytes, Integers, Mask
from tools.gpusim.ptx.errors import POISON, EmulationError
from tools.gpusim.ptx.parse import Instruction

_BANKS, _WORD = 32, 4
# This stands for the warp when several read together. It races with a write by any warp.
SEVERAL_WARPS = 0xFF


def as_elements(memory: Bytes, width: int) -> NDArray[np.void]:
    """View memory as overlapping elements: element i is the `width` bytes that start at byte i."""
    return np.ndarray(max(len(memory) - width + 1, 0), f"V{width}", memory, strides=(1,))


def require_aligned(addresses: Integers, width: int, what: str) -> None:
    if (addresses & width - 1).any():
        raise EmulationError(f"misaligned {width}-byte {what}")


def bank_turns(addresses: Integers, width: int, active: Mask | None = None) -> tuple[int, int]:
    """Count the shared-memory accesses that these lanes make, and their bank conflicts.

    Shared memory serves 128 bytes per cycle, so one access covers 32 lanes of 4 bytes, 16 lanes of
    8, or 8 lanes of 16. Lanes that want different words from one bank are served in separate
    cycles. Each extra cycle counts as one conflict.
    """
    width = max(width, _WORD)
    slots = _BANKS * _WORD // width
    units = addresses // width if active is None else np.where(active, addresses // width, -1)
    units = np.sort(units.reshape(-1, slots), axis=1)
    distinct = np.diff(units, axis=1, prepend=-1) != 0
    banks = (np.arange(len(units))[:, None] * slots + units % slots)[distinct]
    turns = np.bincount(banks, minlength=units.size).reshape(-1, slots).max(axis=1)
    return int(np.count_nonzero(turns)), int(turns.sum() - np.count_nonzero(turns))


class SharedMemory:
    """The shared memory of every block in a batch, laid end to end in one array of bytes.

    A place is an index into that array. Warps are numbered from 1, so that 0 can mean no writer.

    Two warps race if they touch a byte with no barrier between them, and one writes it. The warp
    that wrote each byte is recorded, and reads are checked against that record at the next barrier.
    So a race is found whichever warp the emulator happens to run first.

    `twin_writes` lets two warps write the same value to one address. Triton's kernels do so when
    several warps hold copies of an element.
    """

    def __init__(self, blocks: int, size: int, twin_writes: bool) -> None:
        self.twin_writes = twin_writes
        self.size, self.stride = size, max(-(-size // 128), 1) * 128
        self.bytes = np.full(blocks * self.stride, POISON, "u1")
        self.writers = np.zeros_like(self.bytes)
        self.reads: list[tuple[Integers, int, Integers, Instruction]] = []

    def places(self, blocks: Integers, addresses: Integers, width: int) -> Integers:
        require_aligned(addresses, width, "shared access")
        if addresses.min() < 0 or addresses.max() + width > self.size:
            raise IndexError(f"out-of-bounds shared access of {width} bytes")
        return blocks * self.stride + addresses

    def read(
        self, places: Integers, width: int, warps: Integers | int, instruction: Instruction
    ) -> Bytes:
        """Return a row of `width` bytes for each place, and record the read for the race check."""
        self.reads.append((places, width, np.broadcast_to(warps, places.shape), instruction))
        return rows_at(self.bytes, places, width)

    def write(self, places: Integers, data: Bytes, warps: Bytes) -> None:
        width = data.shape[1]
        self._require_no_other_writer(places, width, warps, "writes", data)
        as_elements(self.writers, width)[places] = warps.repeat(width).view(f"V{width}")
        self.put(places, data)
        self._require_no_other_writer(places, width, warps, "writes at once", data)

    def put(self, places: Integers, data: Bytes) -> None:
        """Write a row of bytes at each place, with no check."""
        width = data.shape[1]
        as_elements(self.bytes, width)[places] = np.ascontiguousarray(data).view(f"V{width}")[:, 0]

    def synchronise(self, blocks: Mask | None = None) -> None:
        """Check the recorded reads for races, as the blocks in this mask pass a barrier.

        With no mask, every block has ended.
        """
        reads, self.reads = self.reads, []
        for places, width, warps, instruction in reads:
            self._require_no_other_writer(places, width, warps, f"reads with `{instruction.text}`")
            if blocks is not None and (later := ~blocks[places // self.stride]).any():
                self.reads.append((places[later], width, warps[later], instruction))
        if blocks is not None:
            self.writers.reshape(-1, self.stride)[blocks] = 0

    def _require_no_other_writer(
        self, places: Integers, width: int, warps: Integers, verb: str, data: Bytes | None = None
    ) -> None:
        writers = rows_at(self.writers, places, width)
        if not writers.any():
            return
        racing = (writers != 0) & (writers != warps[:, None])
        if self.twin_writes and data is not None:
            racing &= rows_at(self.bytes, places, width) != data
        if racing.any():
            row, byte = np.argwhere(racing)[0]
            warp, address = writers[row, byte] - 1, (places[row] + byte) % self.stride
            raise EmulationError(
                f"shared-memory race: warp {warp} writes byte {address}, which another {verb}, "
                "with no barrier between"
            )


def rows_at(memory: Bytes, places: Integers, width: int) -> Bytes:
    return as_elements(memory, width)[places].view("u1").reshape(-1, width)
