"""The wgmma products that are under way, whose results nothing may touch before the wait."""

import collections
import functools

from tools.gpusim.ptx.arrays import Integers
from tools.gpusim.ptx.errors import EmulationError
from tools.gpusim.ptx.parse import Address, Instruction, Operand

_SLOTS = 8  # for each warpgroup: more commits than are ever under way at once


class RunningProducts:
    """A commit of a warpgroup is one bit, so a set of commits is an integer."""

    def __init__(self) -> None:
        self.registers: dict[str, int] = {}  # the commits that will write each
        self.commits: collections.Counter[int] = collections.Counter()  # by warpgroup
        # By warpgroup: the number of a commit, and the shared memory that it reads.
        self.reads: dict[int, list[tuple[int, Integers]]] = collections.defaultdict(list)

    def issue(self, groups: list[int], results: tuple[str, ...]) -> None:
        commits = sum(_bit(group, self.commits[group]) for group in groups)
        for name in results:
            self.registers[name] = self.registers.get(name, 0) | commits

    def wait(self, groups: list[int], running: int) -> list[tuple[int, Integers]]:
        """Finish all but the latest commits. Returns each warpgroup's reads that end."""
        done, ended = 0, []
        for group in groups:
            first_running, reads = self.commits[group] - running, self.reads[group]
            done |= sum(
                _bit(group, n) for n in range(self.commits[group] - _SLOTS + 1, first_running)
            )
            while reads and reads[0][0] < first_running:
                ended.append((group, reads.pop(0)[1]))
        self.registers = {name: x & ~done for name, x in self.registers.items() if x & ~done}
        return ended

    def touches(self, instruction: Instruction) -> bool:
        return not self.registers.keys().isdisjoint(_named(instruction.operands))

    def check(self, instruction: Instruction, groups: list[int]) -> None:
        """Before these warpgroups run an instruction. A move only renames, and ptxas drops it."""
        theirs = sum((2**_SLOTS - 1) << _SLOTS * group for group in groups)
        operands = instruction.operands[instruction.name == "wgmma" :]  # products may chain
        if instruction.name == "mov" and all(isinstance(x, str) for x in operands):
            target, source = map(str, operands)
            kept = self.registers.get(target, 0) & ~theirs
            self.registers[target] = kept | self.registers.get(source, 0) & theirs
        elif any(self.registers.get(name, 0) & theirs for name in _named(operands)):
            raise EmulationError("it touches the result of a wgmma without waiting for it")


def _bit(group: int, commit: int) -> int:
    return 1 << _SLOTS * group + commit % _SLOTS


@functools.lru_cache(maxsize=2**16)
def _named(operands: tuple[Operand, ...]) -> frozenset[str]:
    listed = ((x,) if isinstance(x, str) else x for x in operands if not isinstance(x, Address))
    return frozenset(name for names in listed for name in names)
