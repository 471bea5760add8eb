"""A Triton driver for a card that is not there. Kernels compile for it, within its limits."""

import collections
import contextlib
import functools
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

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
    grid: tuple
    metadata: tuple
    binary: bytes
    counts: collections.Counter  # of bytes and FLOPs, if the kernel ran

    @property
    def assembly(self):
        """The PTX or AMDGCN that Triton kept in its cache."""
        kind = "ptx" if self.metadata.target.backend == "cuda" else "amdgcn"
        return next(
            Path(get_cache_manager(self.metadata.hash).cache_dir).glob(f"*.{kind}")
        ).read_text()


class StandInDriver:
    """Triton itself checks shared memory and threads against what this reports."""

    def __init__(self, arch, shared_memory=None, multiprocessors=None):
        if arch.startswith("sm_"):
            self.target = GPUTarget("cuda", int(arch[3:]), 32)
        else:
            self.target = GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
        self.arch = arch
        self.shared_memory = shared_memory or CARDS[arch][0]
        self.multiprocessors = multiprocessors or CARDS[arch][1]
        self.utils = self
        self.launches = []

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self  # Triton keeps one cache of loaded kernels for each device

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": self.shared_memory, "multiprocessor_count": self.multiprocessors}

    def load_binary(self, name, binary, shared, device):
        """Gives the module, the function, registers, spills and the most threads a block."""
        return None, binary, 0, 0, 1024

    def launcher_cls(self, source, metadata):
        return functools.partial(self._launch, source, metadata)

    def _launch(
        self, source, metadata, x, y, z, stream, binary, _packed, _info, _enter, _exit, *arguments
    ):
        threads = metadata.num_warps * self.target.warp_size
        most = 2**31 - 1 if self.target.backend == "cuda" else (2**32 - 1) // threads
        if not (0 < x <= most and 0 < y <= 65_535 and 0 < z <= 65_535):
            raise RuntimeError(f"{self.arch} cannot launch a grid of {(x, y, z)}")
        launch = Launch(metadata.name, (x, y, z), metadata, binary, collections.Counter())
        self.launches.append(launch)
        self.execute(launch, source.signature, arguments)

    def execute(self, launch, signature, arguments):
        """This driver only compiles."""


@contextlib.contextmanager
def active(driver):
    """Make `driver` Triton's active one for a while."""
    config = triton.runtime.driver
    before = config._active
    config.set_active(driver)
    try:
        yield driver
    finally:
        config.set_active(before)
