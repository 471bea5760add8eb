"""A PTX emulator. It runs blocks in batches, on NumPy arrays with one element per thread.

It gives results and counts, not times, and cannot see a bug in ptxas. It stops on any instruction
or modifier that it does not know, on a deadlock, on a race in shared memory, and on a use of what
wgmma or TMA has not finished.
"""

import functools
import random
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tools.gpusim.memory import Bounds
from tools.gpusim.ptx import arithmetic, atomics, matrix, tma  # noqa: F401  (they add instructions)
from tools.gpusim.ptx.batch import WARP, Batch
from tools.gpusim.ptx.errors import EmulationError
from tools.gpusim.ptx.ordering import OrderedSharedMemory
from tools.gpusim.ptx.parse import parse
from tools.gpusim.ptx.schedule import Schedule
from tools.gpusim.ptx.shared import SharedMemory

_BATCH_THREADS = 4096  # more would waste time on the blocks that finish early

parsed = functools.lru_cache(maxsize=16)(parse)


def run_grid(
    ptx: str,
    grid: tuple[int, ...],
    threads: int,
    shared_bytes: int,
    parameters: Sequence[bytes],
    bounds: Bounds,
    counts: Counter[str],
    blocks: Sequence[int] | None = None,
    twin_writes: bool = False,
    order: random.Random | None = None,
) -> None:
    """Run the kernel, and add its FLOPs, bytes and bank conflicts to `counts`.

    `parameters` holds the bytes of each kernel argument, and `shared_bytes` is the size of dynamic
    shared memory. If `blocks` is given, only the blocks with those linear indices run. With
    `twin_writes`, two warps that write the same value to shared memory do not count as a race.
    With `order`, the warpgroups run in a random order.
    """
    program = parsed(ptx)
    sizes = [len(x) for x in parameters]
    if sizes != list(program.parameters.values()):
        raise EmulationError(f"arguments of {sizes} bytes for {program.parameters}")
    indices = np.arange(np.prod(grid)) if blocks is None else np.array(blocks)
    warps_meet = "mbarrier" in ptx or re.search(r"bar\.sync [^;]*,", ptx)  # short of the block
    step = _BATCH_THREADS // threads
    # Each row of the grid runs apart, as rows may read different tensors with one instruction.
    rows = np.split(indices, np.flatnonzero(np.diff(indices // grid[0])) + 1)
    with np.errstate(all="ignore"):
        for some in (row[at : at + step] for row in rows for at in range(0, len(row), step)):
            size = program.shared_bytes + shared_bytes
            shared = (
                OrderedSharedMemory(len(some), size, threads // WARP)
                if warps_meet
                else SharedMemory(len(some), size, twin_writes)
            )
            batch = Batch(program, some, grid, threads, shared, parameters, bounds, counts)
            Schedule(program, batch, order).run()
