"""Shared memory for kernels whose warps order their work with mbarriers and named barriers.

Races are found with vector clocks, so one is found whichever warp the emulator runs first. An
agent is a warp, or an mbarrier that asynchronous copies report to. A warp's time rises whenever it
tells others of its work, and a barrier's time is its number of finished phases. A warp's clock
holds the latest time of each agent that it has heard of. It also holds, for each warp, the latest
time whose writes a proxy fence has shown to TMA and wgmma.

Accesses are tracked in chunks of 16 bytes, so two warps may not write to one chunk at once.
"""

import numpy as np
from numpy.typing import NDArray

from tools.gpusim.ptx.arrays import Bytes, Integers, Mask
from tools.gpusim.ptx.errors import EmulationError
from tools.gpusim.ptx.parse import Instruction
from tools.gpusim.ptx.shared import SharedMemory, rows_at
from tools.gpusim.tensor_map import CHUNK

Clock = NDArray[np.int32]
_MOST_BARRIERS = 128


class OrderedSharedMemory(SharedMemory):
    def __init__(self, blocks: int, size: int, warps: int) -> None:
        super().__init__(blocks, size, twin_writes=False)
        self.slots = warps + 1  # slot 0 stands for nobody
        self.clocks = np.zeros((blocks, self.slots, 2 * self.slots + _MOST_BARRIERS), "i4")
        self.clocks[:, range(self.slots), range(self.slots)] = 1
        self._barriers: dict[int, int] = {}
        chunks = len(self.bytes) // CHUNK
        self.writer, self.written_at = np.zeros(chunks, "i2"), np.zeros(chunks, "i4")
        self.read_at = np.zeros((chunks, self.slots), "i4")  # by each warp
        self.open_reads = np.zeros(chunks, "i2")

    def agent_of_barrier(self, address: int) -> int:
        return self._barriers.setdefault(address, 2 * self.slots + len(self._barriers))

    def release(self, block: int, warp: int) -> Clock:
        """What the warp passes on to those that wait for it."""
        clock = self.clocks[block, warp].copy()
        self.clocks[block, warp, warp] += 1
        return clock

    def acquire(self, block: int, warp: int, clock: Clock) -> None:
        np.maximum(self.clocks[block, warp], clock, out=self.clocks[block, warp])

    def fence_proxy(self, block: int, warp: int) -> None:
        self.clocks[block, warp, self.slots : 2 * self.slots] = self.release(block, warp)[
            : self.slots
        ]

    def synchronise(self, blocks: Mask | None = None) -> None:
        if blocks is None:
            if self.open_reads.any():
                raise EmulationError("the block ends while wgmma or TMA still reads shared memory")
            return
        self.clocks[blocks] = self.clocks[blocks].max(axis=1, keepdims=True)
        self.clocks[:, range(self.slots), range(self.slots)] += blocks[:, None]

    def read(
        self, places: Integers, width: int, warps: Integers | int, instruction: Instruction
    ) -> Bytes:
        chunks, blocks = places // CHUNK, places // self.stride
        self._require_written(chunks, self.clocks[blocks, warps, self.writer[chunks]], "reads")
        self.read_at[chunks, warps] = self.clocks[blocks, warps, warps]
        return rows_at(self.bytes, places, width)

    def write(self, places: Integers, data: Bytes, warps: Bytes) -> None:
        chunks, blocks = places // CHUNK, places // self.stride
        self._require_written(chunks, self.clocks[blocks, warps, self.writer[chunks]], "writes")
        self._require_read(chunks, self.clocks[blocks, warps, : self.slots])
        self.writer[chunks], self.written_at[chunks] = warps, self.clocks[blocks, warps, warps]
        self._refuse(chunks, self.writer[chunks] != warps, "two warps write byte {} at once")
        self.put(places, data)

    def begin_async_read(self, places: Integers, warps: slice) -> Integers:
        """Start a read by wgmma or TMA, for these warps of one block. Returns what to end."""
        chunks = places // CHUNK
        self._require_visible_to_async_proxy(chunks, warps, "reads")
        self.open_reads[chunks] += 1
        return chunks

    def end_async_read(self, chunks: Integers, warps: slice) -> None:
        self.open_reads[chunks] -= 1
        self.read_at[chunks, warps] = self.clocks[self._block_of(chunks)].diagonal()[warps]

    def begin_async_write(self, places: Integers, warp: int) -> None:
        chunks = places // CHUNK
        self._require_visible_to_async_proxy(chunks, slice(warp, warp + 1), "writes")
        self._require_read(chunks, self.clocks[self._block_of(chunks), warp, : self.slots])

    def credit(self, places: Integers, agent: int, time: int) -> None:
        """Only a warp that has heard of this time of the agent's may touch these places."""
        self.writer[places // CHUNK], self.written_at[places // CHUNK] = agent, time

    def _block_of(self, chunks: Integers) -> int:
        return int(chunks[0]) * CHUNK // self.stride

    def _require_visible_to_async_proxy(self, chunks: Integers, warps: slice, verb: str) -> None:
        clock, writers = self.clocks[self._block_of(chunks), warps].min(axis=0), self.writer[chunks]
        self._require_written(chunks, clock[writers], verb)
        fenced = clock[np.where(writers < self.slots, writers + self.slots, writers)]
        fault = f"wgmma or TMA {verb} byte {{}}, which a warp wrote, with no proxy fence between"
        self._refuse(chunks, fenced < self.written_at[chunks], fault)

    def _require_written(self, chunks: Integers, heard: Integers, verb: str) -> None:
        fault = f"it {verb} byte {{}} without waiting for the write before"
        self._refuse(chunks, heard < self.written_at[chunks], fault)

    def _require_read(self, chunks: Integers, heard: Integers) -> None:
        unfinished = (heard < self.read_at[chunks]).any(axis=1) | (self.open_reads[chunks] > 0)
        self._refuse(chunks, unfinished, "it writes byte {} without waiting for a read of it")

    def _refuse(self, chunks: Integers, faulty: Mask, fault: str) -> None:
        if faulty.any():
            address = int(chunks[faulty.argmax()]) * CHUNK % self.stride
            raise EmulationError(f"shared-memory race: {fault.format(address)}")
