"""Chooses which threads run next.

The threads at the earliest instruction run first, so the two sides of a branch reconverge. At an
instruction that has a gate, each thread waits until the gate lets it go: until the rest of its
warp or block arrives, or until an mbarrier's phase ends.
"""

import random
from typing import cast

import numpy as np

from tools.gpusim.ptx.arrays import Mask
from tools.gpusim.ptx.batch import GROUP, Batch, handler_of
from tools.gpusim.ptx.errors import EmulationError
from tools.gpusim.ptx.parse import Instruction, Program


class Schedule:
    def __init__(self, program: Program, batch: Batch, order: random.Random | None) -> None:
        """With `order`, one warpgroup at a time runs, chosen at random after every branch."""
        self.code, self.labels, self.batch = program.instructions, program.labels, batch
        self.order = order
        # Both map an instruction's index to the threads that are at it. Ready threads can run, and
        # held threads are waiting at its gate.
        self.ready: dict[int, Mask] = {}
        self.held: dict[int, Mask] = {0: np.ones(batch.threads, bool)}
        self.moved = False  # whether any thread has, since the held ones last tried

    def run(self) -> None:
        while self.held:
            self.ready, self.held, self.moved = self.held, {}, False
            while self.ready:
                self._run_from(*self._choose())
            if not self.moved:
                waits = " and ".join(f"`{self.code[place].text}`" for place in self.held)
                raise EmulationError(
                    f"deadlock: threads wait at {waits} for others that never come"
                )
        self.batch.shared.synchronise()
        self.batch.signals.require_finished()

    def _choose(self) -> tuple[int, Mask | bool]:
        """An instruction to run from, and which threads may run: one warpgroup, or all."""
        if self.order is None:
            return min(self.ready), True
        if self.moved and self.order.random() < 0.5:  # a gate may have opened
            self._wake()
        thread = self.order.choice(np.flatnonzero(self.order.choice([*self.ready.values()])))
        group = np.arange(self.batch.threads) // GROUP == thread // GROUP
        return min(at for at, threads in self.ready.items() if (threads & group).any()), group

    def _take(self, place: int, among: Mask | bool) -> Mask:
        threads = self.ready.pop(place)
        self._send(threads & np.logical_not(among), place)
        return threads & among

    def _run_from(self, place: int, among: Mask | bool) -> None:
        """Run threads until they branch, return or all have to wait. Those that they meet join."""
        batch, products = self.batch, self.batch.products
        batch.enter(self._take(place, among))
        while True:
            instruction = batch.instruction = self.code[place]
            if place in self.ready:
                batch.enter(batch.here | self._take(place, among))
            if place in self.held:
                batch.enter(batch.here | self.held.pop(place))
            try:
                if instruction.name in ("bra", "ret"):
                    return self._branch(place, instruction)
                handler, gate = handler_of(instruction)
                if gate and not self._pass(place, gate(batch, instruction)):
                    return
                self.moved = True
                if batch.select(instruction.guard):
                    if products.registers and products.touches(instruction):
                        products.check(instruction, batch.groups)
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
        self.moved = True
        self._wake()

    def _wake(self) -> None:
        while self.held:
            place, held = self.held.popitem()
            self._send(held, place)

    def _pass(self, place: int, going: Mask) -> bool:
        """Hold the threads here that are not going. Return whether any are."""
        batch = self.batch
        if going is batch.here or not (late := batch.here & ~going).any():
            return True
        self.held[place] = late
        batch.enter(going)
        return bool(going.any())
