"""Which threads run next. Those at the earliest instruction do, so a branch's two sides rejoin.

An instruction that a warp or a block performs together holds each thread until the others come.
"""

import numpy as np

from tools.gpusim.ptx.batch import handler_of
from tools.gpusim.ptx.errors import EmulationError


class Schedule:
    def __init__(self, program, batch):
        self.code, self.labels, self.batch = program.instructions, program.labels, batch
        self.ready = {0: np.ones(batch.threads, bool)}  # threads, by the instruction they are at
        self.held = {}  # the same, for those that wait there for others

    def run(self):
        while self.ready:
            self._run_from(min(self.ready))
        if self.held:
            waits = " and ".join(f"`{self.code[place].text}`" for place in self.held)
            raise EmulationError(f"deadlock: threads wait at {waits} for others that never come")
        self.batch.shared.synchronise()

    def _run_from(self, place):
        """Until the threads branch, or none can go on."""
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

    def _branch(self, place, instruction):
        here = taken = self.batch.here
        if instruction.guard is not None:
            taken = here & self.batch.get(instruction.guard, "pred")
            self._send(here & ~taken, place + 1)
        if instruction.name == "ret":
            self._retire(taken)
        else:
            self._send(taken, self.labels[instruction.operands[0]])

    def _send(self, threads, place):
        if not threads.any():
            return
        if self.code[place].text == "ret":
            self._retire(threads)
        else:
            self.ready[place] = threads | self.ready.get(place, False)

    def _retire(self, threads):
        """A block's barrier does not wait for threads that have ended, so the held try again."""
        self.batch.ended |= threads
        while self.held:
            place, held = self.held.popitem()
            self._send(held, place)

    def _gather(self, place, together):
        """Hold the threads whose warp, group or block is not all here. False if none is left."""
        batch = self.batch
        size = batch.block_threads if together == "block" else together
        if batch.whole(size):
            return True
        present = batch.here | batch.ended if together == "block" else batch.here
        going = batch.here & present.reshape(-1, size).all(axis=1).repeat(size)
        if (late := batch.here & ~going).any():
            self.held[place] = late
        batch.enter(going)
        return going.any()
