"""A stand-in driver that also runs what Triton compiled, in the PTX emulator."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tools.gpusim.driver import Launch, StandInDriver
from tools.gpusim.memory import Bounds
from tools.gpusim.ptx import run_grid
from tools.gpusim.specialization import flattened
from tools.gpusim.tensor_map import SWIZZLES, TensorMap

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
        return [*_packed(tuple(signature.values()), arguments, launch.metadata), *_SCRATCH_POINTERS]


def _packed(kinds: tuple[Any, ...], arguments: Sequence[Any], metadata: Any) -> Iterator[bytes]:
    boxes = iter(getattr(metadata, "tensordesc_meta", None) or ())
    for _, kind, value in flattened(kinds, arguments):
        if kind.startswith("tensordesc"):
            yield _tensor_map(value, next(boxes)).encoded()
            yield from (np.int32(size).tobytes() for size in value.shape)
            yield from (np.int64(stride).tobytes() for stride in value.strides)
        elif kind.startswith("*"):
            yield np.uint64(value.data_ptr()).tobytes()
        elif kind == "fp32":
            yield np.float32(value).tobytes()
        elif kind != "constexpr":
            yield np.array(value, f"{kind[0]}{int(kind[1:]) // 8}").tobytes()


def _tensor_map(descriptor: Any, box: dict[str, Any]) -> TensorMap:
    """What Triton's launcher asks the driver to encode. The compiler chose the box and swizzle."""
    strides = [stride * box["elem_size"] for stride in descriptor.strides[-2::-1]]
    return TensorMap(
        descriptor.base.data_ptr(),
        box["elem_size"],
        descriptor.shape[::-1],
        strides,
        box["block_size"][::-1],
        SWIZZLES[box["swizzle"]],
    )
