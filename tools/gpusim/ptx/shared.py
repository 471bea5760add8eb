"""Shared memory: its bounds, its banks, and races between warps."""

import numpy as np

from tools.gpusim.ptx.errors import POISON, EmulationError

_BANKS, _WORD = 32, 4
SEVERAL_WARPS = 0xFF  # as a reader, it differs from every writer


def cells(memory, width):
    """A view of bytes whose element i is the `width` of them from i on."""
    return np.ndarray(max(len(memory) - width + 1, 0), f"V{width}", memory, strides=(1,))


def require_aligned(addresses, width, what):
    if (addresses & width - 1).any():
        raise EmulationError(f"misaligned {width}-byte {what}")


def bank_turns(addresses, width, active=None):
    """The accesses that these lanes make, and the conflicts among them.

    Shared memory serves 128 bytes a cycle, to as many lanes as ask for that much together. Lanes
    that want different words from one bank take turns. Each extra turn is a conflict.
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
    """That of a batch of blocks, end to end. A place is an index into it, and warps count from 1.

    Two warps race if they touch a byte with no barrier between them, and one writes it. Each
    byte's writer is noted, and the reads are held against those notes at the next barrier. So the
    order in which the emulator happens to run the warps hides nothing.

    `twin_writes` lets two warps write the same value, as Triton's do when they hold copies of it.
    """

    def __init__(self, blocks, size, twin_writes):
        self.twin_writes = twin_writes
        self.size, self.stride = size, max(-(-size // 128), 1) * 128
        self.bytes = np.full(blocks * self.stride, POISON, "u1")
        self.writers = np.zeros_like(self.bytes)
        self.reads = []

    def places(self, blocks, addresses, width):
        require_aligned(addresses, width, "shared access")
        if addresses.min() < 0 or addresses.max() + width > self.size:
            raise IndexError(f"out-of-bounds shared access of {width} bytes")
        return blocks * self.stride + addresses

    def read(self, places, width, warps, instruction):
        """(places, width) bytes"""
        self.reads.append((places, width, np.broadcast_to(warps, places.shape), instruction))
        return _rows(self.bytes, places, width)

    def write(self, places, data, warps):
        width = data.shape[1]
        self._require_no_other_writer(places, width, warps, "writes", data)
        cells(self.writers, width)[places] = warps.repeat(width).view(f"V{width}")
        cells(self.bytes, width)[places] = np.ascontiguousarray(data).view(f"V{width}")[:, 0]
        self._require_no_other_writer(places, width, warps, "writes at once", data)

    def synchronise(self, blocks=None):
        """These blocks, a mask, pass a barrier. With none given, all have ended."""
        reads, self.reads = self.reads, []
        for places, width, warps, instruction in reads:
            self._require_no_other_writer(places, width, warps, f"reads with `{instruction.text}`")
            if blocks is not None and (later := ~blocks[places // self.stride]).any():
                self.reads.append((places[later], width, warps[later], instruction))
        if blocks is not None:
            self.writers.reshape(-1, self.stride)[blocks] = 0

    def _require_no_other_writer(self, places, width, warps, verb, data=None):
        writers = _rows(self.writers, places, width)
        if not writers.any():
            return
        racing = (writers != 0) & (writers != warps[:, None])
        if self.twin_writes and data is not None:
            racing &= _rows(self.bytes, places, width) != data
        if racing.any():
            row, byte = np.argwhere(racing)[0]
            warp, address = writers[row, byte] - 1, (places[row] + byte) % self.stride
            raise EmulationError(
                f"shared-memory race: warp {warp} writes byte {address}, which another {verb}, "
                "with no barrier between"
            )


def _rows(memory, places, width):
    return cells(memory, width)[places].view("u1").reshape(-1, width)
