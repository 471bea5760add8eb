"""A stand-in driver that also runs what Triton compiled, in the PTX emulator."""

import numpy as np

from tests.gpusim.driver import StandInDriver
from tests.gpusim.memory import Bounds
from tests.gpusim.ptx import run_grid

_SCRATCH_POINTERS = [0, 0]  # Triton appends two, which our kernels do not use


class EmulatingDriver(StandInDriver):
    def execute(self, launch, signature, arguments):
        parameters = [*_parameters(tuple(signature.values()), arguments), *_SCRATCH_POINTERS]
        threads, shared = launch.metadata.num_warps * 32, launch.metadata.shared
        bounds = Bounds(arguments)
        run_grid(launch.assembly, launch.grid, threads, shared, parameters, bounds, launch.counts)


def _parameters(kind, value):
    """The bits that Triton's launcher would pass for an argument of this type."""
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _parameters(*pair)
    elif kind.startswith("*"):
        yield value.data_ptr()
    elif kind == "fp32":
        yield int(np.float32(value).view("u4"))
    elif kind != "constexpr":
        yield int(value)
