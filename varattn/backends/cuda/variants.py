"""What is fixed when a kernel is compiled: the macros of csrc/cuda/mma_sync/variant.cuh.

CMake runs this file for the variants that it builds, so it imports only the standard library.
"""

import itertools
from typing import Any, NamedTuple

KERNELS = ("varattn_fwd", "varattn_bwd_dq", "varattn_bwd_dkv")
DECODING_KERNELS = ("varattn_decode", "varattn_merge")
MAX_HEAD_SIZE = 256
_MOST_IN_A_WARP = 128  # columns of a head. A block of two parts takes a larger one.


class Tile(NamedTuple):
    """A warp owns some rows of the score matrix, which in `varattn_bwd_dkv` is transposed."""

    warps: int
    warp_rows: int
    step: int  # the columns that one iteration covers

    @property
    def rows(self) -> int:
        return self.warps * self.warp_rows


# By the larger head size. Turing's limits set them: 255 registers, which also hold the next step,
# and 32 KB of shared memory, so that two blocks share a multiprocessor.
_TILES = {
    64: (Tile(4, 32, 32), Tile(4, 32, 32), Tile(4, 16, 32)),
    128: (Tile(4, 16, 32), Tile(4, 16, 32), Tile(4, 16, 16)),
    256: (Tile(4, 16, 16), Tile(4, 16, 16), Tile(4, 16, 16)),  # one block of two parts
}
# Decoding has one warp's rows. Short steps let many blocks share a multiprocessor.
_DECODING_TILE = Tile(1, 16, 16)


class Variant(NamedTuple):
    kernel: str
    bfloat: bool
    head_size: int  # a multiple of `size_unit`
    value_size: int
    group: int
    softcap: bool = False
    alibi: bool = False
    dropout: bool = False
    forest: bool = False
    cached: bool = False
    tuned: Tile | None = None  # in place of the table's

    @property
    def tile(self) -> Tile:
        if self.kernel in DECODING_KERNELS:
            return _DECODING_TILE
        if self.tuned is not None:
            return self.tuned
        size = min(x for x in _TILES if x >= max(self.head_size, self.value_size))
        tile = _TILES[size][KERNELS.index(self.kernel)]
        crowded = self.kernel == "varattn_bwd_dq" and (self.dropout or self.softcap)
        return tile._replace(warp_rows=16) if crowded else tile

    @property
    def parts(self) -> int:
        return _parts(self.head_size, self.value_size)

    @property
    def source(self) -> str:
        return f"mma_sync/{self.kernel.removeprefix('varattn_')}.cu"

    @property
    def macros(self) -> list[str]:
        values = {**self._asdict(), **self.tile._asdict(), "parts": self.parts}
        del values["kernel"], values["tuned"]
        return [f"-DVARATTN_{name.upper()}={int(value)}" for name, value in values.items()]


def _parts(head_size: int, value_size: int) -> int:
    return 1 + (max(head_size, value_size) > _MOST_IN_A_WARP)


def size_unit(head_size: int, value_size: int) -> int:
    """Each part of a block moves its columns in chunks of 16 bytes."""
    return 8 * _parts(head_size, value_size)


def _print_representatives() -> None:
    """One line each: a name, the source, the oldest architecture, and the macros."""
    shapes: dict[str, tuple[Any, ...]] = {
        "f16_64": (False, 64, 64, 3),
        "f16_128": (False, 128, 128, 4),
        "f16_72_40_features": (False, 72, 40, 7, True, True, True, True),
        "f16_256": (False, 256, 256, 2, True),
        "bf16_128": (True, 128, 128, 1),
    }
    cached = {"f16_128_cached": (False, 128, 128, 4, False, False, False, False, True)}
    for kernel, (name, fields) in (
        *itertools.product(KERNELS, shapes.items()),
        *itertools.product((KERNELS[0], *DECODING_KERNELS), cached.items()),
    ):
        variant = Variant(kernel, *fields)
        print(f"{kernel}_{name}", variant.source, 80 if variant.bfloat else 75, *variant.macros)


if __name__ == "__main__":
    _print_representatives()
