"""The state of mbarriers, named barriers, TMA stores and the register pool, by block."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from tools.gpusim.ptx.arrays import Bytes, Integers
from tools.gpusim.ptx.errors import EmulationError
from tools.gpusim.ptx.ordering import Clock, OrderedSharedMemory

_REGISTERS = 65_536  # of a multiprocessor


class Mbarrier:
    """Its copies land as late as they can: when a warp cannot go on without them."""

    def __init__(
        self, shared: OrderedSharedMemory, address: int, arrivals: int, made: tuple[int, int]
    ) -> None:
        self.shared, self.agent = shared, shared.agent_of_barrier(address)
        self.made = made  # the warp that initialised it, and that warp's time
        self.arrivals = self.missing_arrivals = arrivals
        self.missing_bytes = self.phases = 0
        self.copies: list[tuple[Integers, Bytes, int]] = []  # places, data, and bytes to report
        self.gathered = self.published = np.zeros_like(shared.clocks[0, 0])

    def add_copy(self, places: Integers, data: Bytes, reported_bytes: int) -> None:
        self.shared.credit(places, self.agent, self.phases + 1)
        self.copies.append((places, data, reported_bytes))

    def arrive(self, clock: Clock, count: int, expected_bytes: int) -> None:
        self._try_to_finish()
        if count > self.missing_arrivals:
            raise EmulationError("an mbarrier gets more arrivals than its phase has")
        self.missing_arrivals -= count
        self.missing_bytes += expected_bytes
        self.gathered = np.maximum(self.gathered, clock)
        if not self.copies:
            self._try_to_finish()

    def passes(self, parity: int) -> bool:
        if self.phases % 2 == parity:
            self._try_to_finish()
        return self.phases % 2 != parity

    def _try_to_finish(self) -> None:
        if self.missing_arrivals:
            return
        while self.copies:
            places, data, reported_bytes = self.copies.pop()
            self.shared.put(places, data)
            self.missing_bytes -= reported_bytes
        if self.missing_bytes < 0:
            raise EmulationError("an mbarrier gets more bytes than it expects")
        if not self.missing_bytes:
            self.phases, self.missing_arrivals = self.phases + 1, self.arrivals
            self.published = self.gathered.copy()
            self.published[self.agent] = self.phases


@dataclasses.dataclass
class Meeting:
    """One use of a named barrier."""

    size: int  # in warps
    clocks: dict[int, Clock] = dataclasses.field(default_factory=dict)  # of those that have come

    @property
    def complete(self) -> bool:
        return len(self.clocks) == self.size


class Store(NamedTuple):
    """A TMA store that nobody has waited for."""

    group: int  # how many commits its thread had made
    reading: Integers  # what `begin_async_read` returned
    places: Integers
    addresses: Integers


class Signals:
    def __init__(self, threads: int) -> None:
        self.mbarriers: dict[tuple[int, int], Mbarrier] = {}  # by block and address
        self.meetings: dict[tuple[int, int], Meeting] = {}  # by block and name
        self.waiting_at: dict[tuple[int, int], Meeting] = {}  # by block and warp
        self.stores: dict[int, list[Store]] = collections.defaultdict(list)  # by thread
        self.store_commits: collections.Counter[int] = collections.Counter()
        # A kernel that uses setmaxnreg starts with all the registers that its threads can have.
        at_launch = _REGISTERS // threads // 8 * 8
        self.registers: dict[int, int] = collections.defaultdict(lambda: at_launch)  # by warpgroup
        self.spare_registers: collections.Counter[int] = collections.Counter()  # by block

    def require_finished(self) -> None:
        if any(barrier.copies for barrier in self.mbarriers.values()):
            raise EmulationError("the block ends while a copy to its shared memory is under way")
