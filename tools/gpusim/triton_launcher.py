"""A stand-in driver whose launches go through Triton's own C launcher, as they do on a GPU.

That launcher ends in cuLaunchKernelEx of the library that `libcuda.build` makes. The process must
preload it, and have its folder in TRITON_LIBCUDA_PATH.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_uint, c_void_p
from pathlib import Path
from typing import Any

from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

from tools.gpusim.driver import Launch
from tools.gpusim.emulator import EmulatingDriver
from tools.gpusim.ptx import parsed

_Callback = ctypes.CFUNCTYPE(None, POINTER(c_uint), c_void_p, POINTER(c_void_p))


class ThroughTritonsLauncher(EmulatingDriver):
    """The emulator gets the grid and the bytes that the C launcher produced."""

    def __init__(self, arch: str, library: Path) -> None:
        super().__init__(arch)
        self.binaries: list[bytes] = []
        self._utils, self._callback = CudaUtils(), _Callback(self._receive)
        hook = c_void_p.in_dll(ctypes.CDLL(str(library)), "on_launch")
        hook.value = ctypes.cast(self._callback, c_void_p).value

    def __getattr__(self, name: str) -> Any:
        """From Triton 3.7 on, the launcher asks `utils` for its C functions."""
        return getattr(self._utils, name)

    def load_binary(self, name: str, binary: bytes, shared: int, device: Any) -> tuple[Any, ...]:
        self.binaries.append(binary)
        return None, len(self.binaries), 0, 0, 1024

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        real, stand_in = CudaLauncher(source, metadata), super().launcher_cls(source, metadata)
        sizes = list(parsed(Launch.assembly_of(metadata)).parameters.values())

        def launch(*arguments: Any) -> None:
            self._sizes = sizes
            self._received: list[Any] = []
            real(*arguments)
            if self._received:  # it drops a grid whose size overflows
                grid, function, _ = self._received
                stand_in(*grid, arguments[3], self.binaries[function - 1], *arguments[5:])

        return launch

    def _receive(self, configuration: Any, function: int, parameters: Any) -> None:
        values = [ctypes.string_at(parameters[i], size) for i, size in enumerate(self._sizes)]
        self._received = [configuration[:3], function, values]

    def parameters(
        self, launch: Launch, signature: dict[str, Any], arguments: Sequence[Any]
    ) -> list[bytes]:
        return self._received[2]
