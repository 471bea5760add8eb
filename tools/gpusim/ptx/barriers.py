"""Instructions by which warps wait for each other: barriers of each kind, fences and setmaxnreg."""

from typing import Any, cast

import numpy as np

from tools.gpusim.ptx.arrays import Mask
from tools.gpusim.ptx.batch import GROUP, WARP, Batch, handles
from tools.gpusim.ptx.errors import EmulationError
from tools.gpusim.ptx.ordering import OrderedSharedMemory
from tools.gpusim.ptx.parse import Address, Instruction
from tools.gpusim.ptx.signals import Mbarrier, Meeting


def _at_barrier(batch: Batch, instruction: Instruction) -> Mask:
    if len(instruction.operands) == 1:
        return batch.gathered(batch.block_threads, batch.ended)
    going = batch.gathered(WARP)
    for thread in batch.leaders(going):
        agent, waiting_at = batch.agent(thread), batch.signals.waiting_at
        if agent not in waiting_at:
            waiting_at[agent] = _join_meeting(batch, instruction, thread)
        going[thread : thread + WARP] = waiting_at[agent].complete
    return going


def _join_meeting(batch: Batch, instruction: Instruction, thread: int) -> Meeting:
    name, threads = (batch.value(cast(str, x), thread) for x in instruction.operands)
    (block, warp), meetings = batch.agent(thread), batch.signals.meetings
    if (block, name) not in meetings or meetings[block, name].complete:
        meetings[block, name] = Meeting(threads // WARP)
    meeting = meetings[block, name]
    if not 0 <= name < 16 or threads != meeting.size * WARP or warp in meeting.clocks:
        raise EmulationError(f"warps disagree on named barrier {name}, or one comes to it twice")
    meeting.clocks[warp] = batch.ordered.release(block, warp)
    return meeting


@handles("bar.sync barrier.sync", "aligned", gate=_at_barrier)
def barrier(batch: Batch, instruction: Instruction, name: str, threads: str | None = None) -> None:
    if instruction.guard or (threads is None and name != "0"):
        raise EmulationError("unknown instruction")
    if threads is None:
        blocks = batch.here.reshape(-1, batch.block_threads).any(axis=1)
        return batch.shared.synchronise(np.asarray(blocks))
    for agent in map(batch.agent, batch.leaders()):
        clocks = batch.signals.waiting_at.pop(agent).clocks
        batch.ordered.acquire(*agent, np.maximum.reduce(list(clocks.values())))


@handles("bar.arrive", together=WARP)
def arrive_at_barrier(batch: Batch, instruction: Instruction, name: str, threads: str) -> None:
    for thread in batch.leaders():
        _join_meeting(batch, instruction, thread)


@handles("bar.warp", "sync", together=WARP)
def warp_barrier(batch: Batch, instruction: Instruction, members: str) -> None:
    batch.require_all_lanes(members)


@handles("fence.proxy.async", "shared")
def proxy_fence(batch: Batch, instruction: Instruction) -> None:
    if isinstance(batch.shared, OrderedSharedMemory):
        for thread in batch.leaders():
            batch.shared.fence_proxy(*batch.agent(thread))


def mbarrier_at(batch: Batch, address: Address, thread: int) -> Mbarrier:
    block, warp = batch.agent(thread)
    found = batch.signals.mbarriers.get((block, batch.shared_address(address, thread)))
    if found is None or batch.ordered.clocks[block, warp, found.made[0]] < found.made[1]:
        raise EmulationError("it uses an mbarrier without waiting for its initialisation")
    return found


@handles("mbarrier.init", "shared")
def init_mbarrier(batch: Batch, instruction: Instruction, address: Address, count: str) -> None:
    shared = batch.ordered
    for thread in batch.acting():
        (block, warp), at = batch.agent(thread), batch.shared_address(address, thread)
        shared.places(np.array([block]), np.array([at]), 8)
        made = warp, int(shared.clocks[block, warp, warp])
        batch.signals.mbarriers[block, at] = Mbarrier(shared, at, batch.value(count, thread), made)


@handles("mbarrier.inval", "shared")
def end_mbarrier(batch: Batch, instruction: Instruction, address: Address) -> None:
    for thread in batch.acting():
        if mbarrier_at(batch, address, thread).copies:
            raise EmulationError("it ends an mbarrier while a copy is under way")
        del batch.signals.mbarriers[batch.agent(thread)[0], batch.shared_address(address, thread)]


@handles("mbarrier.arrive", "expect_tx|shared")
def arrive_at_mbarrier(
    batch: Batch, instruction: Instruction, state: str, address: Address, amount: str = "1"
) -> None:
    if state != "_":
        raise EmulationError("unknown instruction: it returns the barrier's state")
    for thread in batch.acting():
        number = batch.value(amount, thread)
        count, expected = (1, number) if "expect_tx" in instruction.modifiers else (number, 0)
        found = mbarrier_at(batch, address, thread)
        found.arrive(batch.ordered.release(*batch.agent(thread)), count, expected)


def _phase_has_ended(batch: Batch, instruction: Instruction) -> Mask:
    """A warp's lanes all wait for the barrier that its first names, and so a try never fails."""
    operands: Any = instruction.operands
    _, address, parity = operands
    going, guard = batch.here.copy(), instruction.guard
    for thread in batch.leaders(going & batch.get(guard, "pred") if guard else going):
        if not mbarrier_at(batch, address, thread).passes(batch.value(parity, thread) & 1):
            going[thread - thread % WARP :][:WARP] = False
    return going


@handles("mbarrier.try_wait.parity", "shared", gate=_phase_has_ended)
def wait_for_mbarrier(
    batch: Batch, instruction: Instruction, result: str, address: Address, parity: str
) -> None:
    batch.require_uniform(address.base, WARP)
    for thread in batch.leaders():
        batch.ordered.acquire(*batch.agent(thread), mbarrier_at(batch, address, thread).published)
    batch.set(result, np.ones(batch.threads, bool))


def _pool_has_room(batch: Batch, instruction: Instruction) -> Mask:
    wanted, signals = int(cast(str, instruction.operands[0]), 0), batch.signals
    going = batch.gathered(GROUP)
    for thread in batch.leaders(going, GROUP):
        block, extra = batch.agent(thread)[0], wanted - signals.registers[thread // GROUP]
        direction = 1 if "inc" in instruction.modifiers else -1
        if wanted % 8 or not 24 <= wanted <= 256 or extra * direction < 0:
            raise EmulationError(
                f"a warpgroup cannot go from {wanted - extra} to {wanted} registers"
            )
        if extra > signals.spare_registers[block]:
            going[thread : thread + GROUP] = False
        else:
            signals.spare_registers[block] -= extra
            signals.registers[thread // GROUP] = wanted
    return going


@handles("setmaxnreg", "inc|dec|sync|aligned", gate=_pool_has_room)
def set_register_limit(batch: Batch, instruction: Instruction, registers: str) -> None:
    """Its gate has moved the registers. The emulator's own registers have no limit."""
