"""Chooses which threads run next.

The threads at the earliest instruction run first, so the two sides of a branch reconverge. At an
instruction that a warp or a block performs together, each thread waits until the others arrive.
"""

from typing import cast

import numpy as np

from tools.gpusim.ptx.arrays import Mask
from tools.gpusim.ptx.batch import Batch, Together, handler_of
from tools.gpusim.ptx.errors import EmulationError
from tools.gpusim.ptx.parse import Instruction, Program


class Schedule:
    def __init__(self, program: Program, batch: Batch) -> None:
        self.code, self.labels, self.batch = program.instructions, program.labels, batch
        # Both map an instruction's index to the threads that are at it. Ready threads can run, and
        # held threads are waiting for the rest of their warp, warpgroup or block.
        self.ready: dict[int, Mask] = {0: np.ones(batch.threads, bool)}
        self.held: dict[int, Mask] = {}

    def run(self) -> None:
        while self.ready:
            self._run_from(min(self.ready))
        if self.held:
            waits = " and ".join(f"`{self.code[place].text}`" for place in self.held)
            raise EmulationError(f"deadlock: threads wait at {waits} for others that never come")
        self.batch.shared.synchronise()

    def _run_from(self, place: int) -> None:
        """Run the threads at this instruction until they branch, return or all have to wait."""
        batch = self.batch
        batch.enter(self.ready.pop(place))
        while True:
            instruction = batch.instruction = self.code[place]
            for others in (self.ready, self.held):
                if place in others:
                    batch.enter(batch.here | others.pop(place))
            try:
                if instruction.name in ("bra", "ret"):
                    return self._branch(place, instruction)
                handler, together = handler_of(instruction)
                if together and not self._gather(place, together):
                    return
                if batch.select(instruction.guard):
                    handler(batch, instruction, *instruction.operands)
            except (EmulationError, IndexError) as error:
                raise type(error)(f"{error}, at `{instruction.text}`") from None
            place += 1

    def _branch(self, place: int, instruction: Instruction) -> None:
        here = taken = self.batch.here
        if instruction.guard is not None:
            taken = here & self.batch.get(instruction.guard, "pred")
            self._send(here & ~taken, place + 1)
        if instruction.name == "ret":
            self._retire(taken)
        else:
            self._send(taken, self.labels[cast(str, instruction.operands[0])])

    def _send(self, threads: Mask, place: int) -> None:
        if not threads.any():
            return
        if self.code[place].text == "ret":
            self._retire(threads)
        else:
            self.ready[place] = threads | self.ready.get(place, False)

    def _retire(self, threads: Mask) -> None:
        """End these threads. A barrier no longer waits for them, so all held threads try again."""
        self.batch.ended |= threads
        while self.held:
            place, held = self.held.popitem()
            self._send(held, place)

    def _gather(self, place: int, together: Together) -> bool:
        """Hold threads until their warp, warpgroup or block arrives. Return whether any go on."""
        batch = self.batch
        size = batch.block_threads if together == "block" else together
        if batch.whole(size):
            return True
        present = batch.here | batch.ended if together == "block" else batch.here
        going = batch.here & present.reshape(-1, size).all(axis=1).repeat(size)
        if (late := batch.here & ~going).any():
            self.held[place] = late
        batch.enter(going)
        return bool(going.any())
