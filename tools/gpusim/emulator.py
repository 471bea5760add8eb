"""A stand-in driver that also runs what Triton compiled, in the PTX emulator."""

import numpy as np

from tools.gpusim.driver import StandInDriver
from tools.gpusim.memory import Bounds
from tools.gpusim.ptx import run_grid

_SCRATCH_POINTERS = [bytes(8)] * 2  # Triton appends two, which our kernels do not use


class EmulatingDriver(StandInDriver):
    def execute(self, launch, signature, arguments):
        parameters = [*_parameters(tuple(signature.values()), arguments), *_SCRATCH_POINTERS]
        threads, shared = launch.metadata.num_warps * 32, launch.metadata.shared
        bounds = Bounds(arguments)
        run_grid(
            launch.assembly,
            launch.grid,
            threads,
            shared,
            parameters,
            bounds,
            launch.counts,
            twin_writes=True,
        )


def _parameters(kind, value):
    """The bytes that Triton's launcher would pass for an argument of this type."""
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _parameters(*pair)
    elif kind.startswith("*"):
        yield np.uint64(value.data_ptr()).tobytes()
    elif kind == "fp32":
        yield np.float32(value).tobytes()
    elif kind != "constexpr":
        yield np.array(value, f"{kind[0]}{int(kind[1:]) // 8}").tobytes()
