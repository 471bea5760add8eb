"""The Hopper backend's part of `python -m tools.compiled`."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tools.compiled.machine_code import WarpgroupLoop, inspect_warpgroup_loop, loop_cells
from varattn.backends.cuda import compiler
from varattn.backends.hopper import variants
from varattn.backends.hopper.variants import DKV, DQ, FORWARD, KERNELS, Variant
from varattn.cli.console import progress, table

# In the main loop at head size 128 with no softcap, off the mask's edge.
MOST_INSTRUCTIONS = {FORWARD: 540, DQ: 408, DKV: 456}


class Compiled(NamedTuple):
    variant: Variant
    main: WarpgroupLoop


def by_nvrtc(variant: Variant) -> Compiled:
    return Compiled(variant, inspect_warpgroup_loop(compiler.image_of(variant, "sm_90a")))


def by_nvcc(build: Path) -> Iterator[Compiled]:
    """The sample that CMake built in this folder, if it was asked for sm_90a."""
    for name, variant in variants.representatives().items():
        for path in build.glob(f"**/{name}.dir/**/*.o"):
            yield Compiled(variant, inspect_warpgroup_loop(path.read_bytes()))


def faults(one: Compiled) -> list[str]:
    variant, loop = one.variant, one.main.loop
    bound = variant.head_size == 128 and not variant.softcap
    checks = {
        "spills": loop.spills,
        "serialised wgmma": one.main.commits == loop.matrix,
        "softmax beside no product": one.main.exposed_exponentials,
        "too many instructions": bound
        and loop.instructions - loop.edge > MOST_INSTRUCTIONS[variant.kernel],
    }
    return [fault for fault, found in checks.items() if found]


def print_nvrtc_table(group: int, everything: bool) -> bool:
    """True if there is a fault."""
    jobs = [
        Variant.of(kernel, True, size, group, softcap)
        for size in variants.HEAD_SIZES
        for softcap in (False, True)[: 1 + everything]
        for kernel in KERNELS
    ]
    compiled = []
    for variant in jobs:
        compiled.append(by_nvrtc(variant))
        progress(len(compiled), len(jobs), "Hopper kernels compiled")
    return print_table("NVRTC {}.{}".format(*compiler.version()), compiled)


def print_table(compiler_name: str, compiled: list[Compiled]) -> bool:
    """True if there is a fault."""
    header = ["kernel", "variant", "step", "spills", "instructions", "wgmma", "ratio", "faults"]
    rows = [
        [
            variant.kernel,
            f"D {variant.head_size}, G {variant.group}{', softcap' * variant.softcap}",
            str(variant.tile.step),
            *loop_cells(main.loop),
            ", ".join(faults(Compiled(variant, main))),
        ]
        for variant, main in compiled
    ]
    print(f"\nHopper backend, {compiler_name}.\n\n{table([header, *rows], left=2)}")
    return any(map(faults, compiled))
