"""A stand-in driver that also runs what Triton compiled, in the PTX emulator."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tools.gpusim.driver import Launch, StandInDriver
from tools.gpusim.memory import Bounds
from tools.gpusim.ptx import run_grid
from tools.gpusim.specialization import flattened

_SCRATCH_POINTERS = [bytes(8)] * 2  # Triton appends two, which our kernels do not use


class EmulatingDriver(StandInDriver):
    def execute(self, launch: Launch, signature: dict[str, Any], arguments: Sequence[Any]) -> None:
        run_grid(
            launch.assembly,
            launch.grid,
            launch.metadata.num_warps * 32,
            launch.metadata.shared,
            self.parameters(launch, signature, arguments),
            Bounds.of_triton_kernel(dict(zip(signature, arguments, strict=True))),
            launch.counts,
            twin_writes=True,
        )

    def parameters(
        self, launch: Launch, signature: dict[str, Any], arguments: Sequence[Any]
    ) -> list[bytes]:
        """The bytes that Triton's launcher would pass."""
        return [*_packed(tuple(signature.values()), arguments), *_SCRATCH_POINTERS]


def _packed(kinds: tuple[Any, ...], arguments: Sequence[Any]) -> Iterator[bytes]:
    for _, kind, value in flattened(kinds, arguments):
        if kind.startswith("*"):
            yield np.uint64(value.data_ptr()).tobytes()
        elif kind == "fp32":
            yield np.float32(value).tobytes()
        elif kind != "constexpr":
            yield np.array(value, f"{kind[0]}{int(kind[1:]) // 8}").tobytes()
