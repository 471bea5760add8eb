"""The CUDA backend's part of `python -m tools.compiled`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tools.compiled.machine_code import inspect_cubin, loop_cells
from tools.gpusim.cuda_driver import CudaDriver, attached
from varattn.api.attention import varlen_attention
from varattn.backends.cuda import compiler
from varattn.backends.cuda.variants import Variant
from varattn.cli.console import progress, table

TARGETS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_120")
_MOST_SHARED = 64 * 1024
_MOST_INSTRUCTIONS_AN_HMMA = 4.5  # in Turing's forward loop


class Compiled(NamedTuple):
    arch: str
    variant: Variant
    report: Any
    conflicts: int  # of ldmatrix, counted in the emulator


def compile_kernels(arch: str, size: int, group: int = 4) -> Iterator[Compiled]:
    """Causal attention in float16, through the shipped launcher."""
    q, k = (torch.zeros(80, h, size, dtype=torch.float16, requires_grad=True) for h in (group, 1))
    passes = []
    for runs in (False, True):  # machine code, and then PTX
        with attached(CudaDriver(arch), runs) as driver:
            out = varlen_attention(q, k, k, torch.tensor([0, 80]), causal=True, backend="cuda")
            out.backward(out)
        passes.append(driver.launches)
    for built, ran in zip(*passes, strict=True):
        variant = Variant(built.name, False, size, size, group)
        yield Compiled(arch, variant, inspect_cubin(built.binary), ran.counts["ldmatrix_conflicts"])


def faults(one: Compiled) -> list[str]:
    loops = one.report.loops
    bound = one.arch == "sm_75" and one.variant.kernel == "varattn_fwd"
    checks = {
        "no HMMA": not loops or not all(loop.matrix for loop in loops),
        "spills": any(loop.spills for loop in loops),
        "over 64 KB": one.report.shared_memory > _MOST_SHARED,
        "bank conflicts": one.conflicts,
        "loads are not pipelined": one.arch != "sm_75"
        and not all(x.pipelined_loads for x in loops),
        "too many instructions": bound
        and any(x.instructions - x.edge > _MOST_INSTRUCTIONS_AN_HMMA * x.matrix for x in loops),
    }
    return [fault for fault, found in checks.items() if found]


def print_table(targets: list[str], group: int) -> bool:
    """True if there is a fault."""
    jobs = [(arch, size) for arch in targets for size in (64, 128, 256)]
    compiled: list[Compiled] = []
    for done, job in enumerate(jobs, start=1):
        compiled += compile_kernels(*job, group)
        progress(done, len(jobs), "CUDA variants compiled")
    header = ["card", "D", "kernel", "tile", "registers", "shared KB", "ldmatrix conflicts"]
    header += ["spills", "instructions", "HMMA", "ratio", "faults"]
    print("\nCUDA backend, NVRTC {}.{}, float16,".format(*compiler.version()), end=" ")
    print(f"{group} query heads a key head. A tile is rows x step.\n")
    print(table([header, *(row for one in compiled for row in _rows(one))], left=4))
    return any(map(faults, compiled))


def _rows(one: Compiled) -> Iterator[list[str]]:
    variant, report = one.variant, one.report
    for loop in report.loops or [None]:
        yield [
            *(one.arch, str(variant.head_size), variant.kernel),
            f"{variant.tile.rows}x{variant.tile.step}",
            *(str(report.registers), f"{report.shared_memory / 1024:.0f}", str(one.conflicts)),
            *loop_cells(loop),
            ", ".join(faults(one)),
        ]
