"""What is fixed when a kernel is compiled: the macros of csrc/cuda/hopper/variant.cuh.

CMake runs this file for the variants that it builds, so it imports only the standard library.
"""

import itertools
from typing import Any, NamedTuple

KERNELS = FORWARD, DQ, DKV = (
    "varattn_hopper_fwd",
    "varattn_hopper_bwd_dq",
    "varattn_hopper_bwd_dkv",
)
ROWS = 64  # of one consumer's tile
MAX_GROUP = ROWS


class Tile(NamedTuple):
    step: int  # the columns that one iteration covers
    item_stages: int  # how many items shared memory holds; the steps get the rest of it
    in_registers: bool  # whether Q and dO stay in registers, or else in shared memory
    turns: bool  # whether the two consumers take turns on the tensor cores


# By head size, for each of KERNELS. They are chosen to fit 240 registers and 227 KB.
_TILES = {
    64: (Tile(128, 4, True, True), Tile(64, 4, True, True), Tile(64, 3, False, False)),
    96: (Tile(128, 3, True, True), Tile(64, 3, True, True), Tile(64, 2, False, False)),
    128: (Tile(128, 2, True, True), Tile(64, 2, True, True), Tile(64, 2, False, False)),
    256: (Tile(64, 1, False, True), Tile(32, 1, False, True), Tile(64, 1, False, False)),
}
HEAD_SIZES = tuple(_TILES)


def table_tiles(head_size: int, softcap: bool) -> tuple[Tile, ...]:
    if softcap and head_size == 128:  # tanh needs the registers
        return tuple(tile._replace(in_registers=False) for tile in _TILES[head_size])
    return _TILES[head_size]


def item_tokens(head_size: int, group: int) -> tuple[int, int]:
    """The tokens in an item of queries, and in one of keys: a tile for each consumer.

    At the largest head size the consumers share one tile of keys, and split its columns.
    """
    return 2 * (ROWS // group), ROWS if head_size == max(HEAD_SIZES) else 2 * ROWS


class Variant(NamedTuple):
    kernel: str
    bfloat: bool
    head_size: int
    group: int
    softcap: bool
    tile: Tile
    forest: bool = False

    @staticmethod
    def of(
        kernel: str,
        bfloat: bool,
        head_size: int,
        group: int,
        softcap: bool,
        forest: bool = False,
        tile: Tile | None = None,
    ) -> "Variant":
        tile = tile or table_tiles(head_size, softcap)[KERNELS.index(kernel)]
        return Variant(kernel, bfloat, head_size, group, softcap, tile, forest)

    @property
    def source(self) -> str:
        return f"hopper/{self.kernel.removeprefix('varattn_hopper_')}.cu"

    @property
    def macros(self) -> list[str]:
        values = {**self._asdict(), **self.tile._asdict()}
        values["item_tokens"] = item_tokens(self.head_size, self.group)[self.kernel == DKV]
        del values["kernel"], values["tile"]
        return [f"-DVARATTN_{name.upper()}={int(value)}" for name, value in values.items()]


class ListMaker(NamedTuple):
    """The kernel that makes the work lists, which is the same for every kind of layer."""

    forest: bool = False
    kernel: str = "varattn_hopper_work_lists"
    source: str = "hopper/work_lists.cu"

    @property
    def macros(self) -> list[str]:
        return ["-DVARATTN_BFLOAT=0", f"-DVARATTN_FOREST={int(self.forest)}"]


def representatives() -> dict[str, Variant]:
    """The sample that CMake builds, by name."""
    shapes: dict[str, tuple[Any, ...]] = {
        "bf16_128": (True, 128, 4, False),
        "f16_96_softcap_forest": (False, 96, 7, True, True),
    }
    return {
        f"{kernel}_{name}": Variant.of(kernel, *fields)
        for kernel, (name, fields) in itertools.product(KERNELS, shapes.items())
    }


def _print_representatives() -> None:
    """One line each: a name, the source, the one architecture that it is for, and the macros."""
    maker = ListMaker()
    print(maker.kernel, maker.source, "90a", *maker.macros)
    for name, variant in representatives().items():
        print(name, variant.source, "90a", *variant.macros)


if __name__ == "__main__":
    _print_representatives()
