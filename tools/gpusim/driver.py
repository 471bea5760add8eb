"""A Triton driver for a card that is not there. Kernels compile for it, within its limits."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import get_cache_manager

from tools.gpusim import fresh_launches, specialization

UNKNOWN_CARD = "sm_87"  # not in the tile table; held here to the least memory since sm_80
# Shared memory a block, and multiprocessors.
CARDS = {
    "sm_75": (65_536, 40),
    "sm_80": (166_912, 108),
    "sm_86": (101_376, 82),
    UNKNOWN_CARD: (101_376, 16),
    "sm_89": (101_376, 128),
    "sm_90": (232_448, 132),
    "sm_100": (232_448, 148),
    "sm_120": (101_376, 170),
    "gfx90a": (65_536, 104),
    "gfx942": (65_536, 304),
    "gfx1100": (65_536, 48),
    "gfx1201": (65_536, 32),
}


class Launch(NamedTuple):
    name: str
    grid: tuple[int, int, int]
    metadata: Any  # a named tuple whose fields Triton defines at run time
    binary: bytes
    counts: collections.Counter[str]  # of bytes and FLOPs, if the kernel ran

    @property
    def assembly(self) -> str:
        return self.assembly_of(self.metadata)

    @staticmethod
    def assembly_of(metadata: Any) -> str:
        """The PTX or AMDGCN that Triton kept in its cache."""
        kind = "ptx" if metadata.target.backend == "cuda" else "amdgcn"
        return next(_cache_folder(metadata.hash).glob(f"*.{kind}")).read_text()


@functools.cache
def _cache_folder(kernel_hash: str) -> Path:
    """Asked once, so that the stand-in adds no calls inside Triton to a count of ours."""
    return Path(get_cache_manager(kernel_hash).cache_dir)


class StandInDriver:
    """Triton itself checks shared memory and threads against what this reports."""

    def __init__(
        self, arch: str, shared_memory: int | None = None, multiprocessors: int | None = None
    ) -> None:
        if arch.startswith("sm_"):
            self.target = GPUTarget("cuda", int(arch[3:]), 32)
        else:
            self.target = GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
        self.arch = arch
        self.shared_memory = shared_memory or CARDS[arch][0]
        self.multiprocessors = multiprocessors or CARDS[arch][1]
        self.utils = self
        self.launches: list[Launch] = []
        self.compiled: dict[str, str] = {}  # each kernel's name, by Triton's hash of it

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> Any:
        return self  # Triton keeps one cache of loaded kernels for each device

    def get_current_stream(self, device: Any) -> int:
        return 0

    def get_device_properties(self, device: Any) -> dict[str, int]:
        return {"max_shared_mem": self.shared_memory, "multiprocessor_count": self.multiprocessors}

    def load_binary(self, name: str, binary: bytes, shared: int, device: Any) -> tuple[Any, ...]:
        """Gives the module, the function, registers, spills and the most threads a block."""
        return None, binary, 0, 0, 1024

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        self.compiled[metadata.hash] = metadata.name
        return functools.partial(self._launch, source, metadata)

    def _launch(self, source: Any, metadata: Any, x: int, y: int, z: int, *rest: Any) -> None:
        _stream, binary, _packed_metadata, description, enter_hook, _exit_hook, *arguments = rest
        threads = metadata.num_warps * self.target.warp_size
        most = 2**31 - 1 if self.target.backend == "cuda" else (2**32 - 1) // threads
        # Triton's launcher multiplies the axes in a C int, and drops the launch if that overflows.
        if not (0 < x <= most and 0 < y <= 65_535 and 0 < z <= 65_535 and x * y * z < 2**31):
            raise RuntimeError(f"{self.arch} cannot launch a grid of {(x, y, z)}")
        if isinstance(source, ASTSource):  # a kernel given as IR has no record of its assumptions
            specialization.check(source, arguments)
        if enter_hook is not None:
            enter_hook(description)
        launch = Launch(metadata.name, (x, y, z), metadata, binary, collections.Counter())
        self.launches.append(launch)
        self.execute(launch, source.signature, arguments)

    def execute(self, launch: Launch, signature: dict[str, Any], arguments: Sequence[Any]) -> None:
        """This driver only compiles."""


Driver = TypeVar("Driver", bound=StandInDriver)


@contextlib.contextmanager
def active(driver: Driver) -> Iterator[Driver]:
    """Make `driver` Triton's active one for a while."""
    config = triton.runtime.driver
    before = config._active
    config.set_active(driver)
    try:
        with fresh_launches():
            yield driver
    finally:
        config.set_active(before)
