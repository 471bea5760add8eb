"""What the Triton kernels compile to, and the standard that they must meet."""

import argparse
import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import torch
import triton

from tools.compiled import work
from tools.compiled.machine_code import Report, inspect_launch, loop_cells
from tools.compiled.occupancy import resident_blocks
from tools.gpusim.driver import CARDS, UNKNOWN_CARD, StandInDriver, active
from varattn.backends.call import Gradients, Outputs, Upstream, length_class
from varattn.backends.triton import compiler
from varattn.backends.triton.launch import Backward, Forward
from varattn.backends.triton.shapes import tile_class
from varattn.backends.triton.tiles import Tile, TileClass, Tiles, choose
from varattn.cli.console import progress, table
from varattn.cli.workloads import draw_lengths
from varattn.plan.describe import describe_batch, describe_call

TARGETS = [arch for arch in CARDS if arch != "sm_75"]
_PACK = 16  # sequences a call, which decides the tile class


class Compiled(NamedTuple):
    kind: TileClass
    features: bool
    kernel: str
    wanted: Tile
    used: Tile
    report: Report
    blocks: int  # that a multiprocessor holds at once


def tile_classes(arch: str) -> list[TileClass]:
    """One class for each row that this card can get."""
    has_tf32 = arch.startswith("sm_") or arch == "gfx942"
    precisions = ("half", "tf32", "float32") if has_tf32 else ("half", "float32")
    kinds = []
    for precision, size in itertools.product(precisions, (64, 128, 256, 512)):
        short, long = (TileClass(arch, precision, size, length) for length in ("short", "long"))
        kinds += [short] if choose(short) == choose(long) else [short, long]
    return kinds


def compile_class(kind: TileClass, features: bool, group: int = 4) -> Iterator[Compiled]:
    """Causal attention in bfloat16 or float32; with `features`, everything else too."""
    tokens = 4096 if kind.length == "long" else 64
    dtype = torch.bfloat16 if kind.precision == "half" else torch.float32
    q, k = (torch.empty(tokens, h, kind.head_size, dtype=dtype) for h in (2 * group, 2))
    cu = torch.tensor([0, tokens], dtype=torch.int32)
    call = describe_call(describe_batch(cu, tokens, causal=True), q, k, k)
    if features:
        batch = describe_batch(
            cu, tokens, cu, None, cu[1:], cu[1:], True, (2048, 0), None, -cu[1:], cu[1:] > 0
        )
        slopes, sinks = torch.zeros(1, 2 * group), torch.zeros(2 * group)
        call = describe_call(batch, q, k, k, slopes, sinks, softcap=30.0, dropout_p=0.1)
    outputs, grads = Outputs.empty(call), Gradients.empty(call)
    upstream = Upstream(q, outputs.lse if features else None, outputs.out, outputs.stats)

    with (
        active(StandInDriver(kind.arch, multiprocessors=1)) as driver,
        _float32_products("tf32" if kind.precision == "tf32" else "ieee"),
        mock.patch.object(compiler, "compile_ahead"),
    ):
        forward, backward = Forward(call), Backward(call, upstream)
        if (found := tile_class(forward.shape, length_class(call))) != kind:
            raise RuntimeError(f"a call meant for {kind} is of {found}")
        forward.run(call, outputs)
        backward.run(call, upstream, grads)
    kernels = [forward.kernel, backward.dq_launches[0][0], *(x[0] for x in backward.dkv_launches)]
    names = ["forward", "dq", *(["dkv"] if len(kernels) == 3 else ["dv", "dk"])]
    for i, (name, kernel, launch) in enumerate(zip(names, kernels, driver.launches, strict=True)):
        wanted, report = forward.tiles[min(i, 2)], inspect_launch(launch)
        blocks = resident_blocks(kind.arch, launch.metadata, report.registers)
        yield Compiled(kind, features, name, wanted, kernel.tile, report, blocks)


@contextlib.contextmanager
def _float32_products(precision: str) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        matmul.fp32_precision = before


def faults(one: Compiled) -> list[str]:
    """Every row must fit. Plain attention at 512 must not spill beside tensor cores, and in 16 bits
    at 64 and 128 must meet all the table's claims."""
    found = [] if one.used == one.wanted else ["does not fit"]
    kind, loops = one.kind, one.report.loops
    known = kind.arch != UNKNOWN_CARD
    if kind.head_size > 256 and not one.features and any(x.matrix and x.spills for x in loops):
        found.append("spills")
    if one.features or kind.precision != "half" or kind.head_size > 128 or not known:
        return found
    if not loops or not all(loop.matrix for loop in loops):
        found.append("no matrix instructions")
    if kind.arch.startswith("sm_") and not all(loop.pipelined_loads for loop in loops):
        found.append("loads are not pipelined")
    if any(loop.spills for loop in loops):
        found.append("spills")
    if _has_short_row(kind) and one.blocks < 2:
        found.append("no room for a second block")
    return found


def _has_short_row(kind: TileClass) -> bool:
    return kind.length == "short" and choose(kind) != choose(kind._replace(length="long"))


def _code_rows(one: Compiled) -> Iterator[list[str]]:
    kind, report = one.kind, one.report
    shared = choose(kind._replace(length="short")) == choose(kind._replace(length="long"))
    for loop in report.loops if report.loops else (None,):
        yield [
            *(kind.arch, kind.precision, str(kind.head_size), "any" if shared else kind.length),
            *("all" if one.features else "causal", one.kernel),
            "{}x{}/{}/{}".format(*one.used),
            *(str(report.registers), f"{report.shared_memory / 1024:.0f}", str(one.blocks)),
            *loop_cells(loop),
            ", ".join(faults(one)),
        ]


def work_ratios(arch: str, size: int, group: int, lengths: list[int]) -> list[float]:
    """Work done per useful FLOP: our forward, flash-attn 2's, our backward, flash-attn 2's."""
    totals = [0, 0, 0, 0]
    for start in range(0, len(lengths), _PACK):
        pack = lengths[start : start + _PACK]
        rows, cu = torch.empty(sum(pack), 1, size, device="meta"), torch.empty(len(pack) + 1)
        batch = describe_batch(cu.int().to("meta"), max(pack), causal=True)
        length = length_class(describe_call(batch, rows, rows, rows))
        tiles: Tiles = choose(TileClass(arch, "half", size, length))
        for n in pack:
            ours, flash = work.our_products(n, group, tiles), work.flash_products(n, group, size)
            pairs = zip(totals, (ours[0], flash[0], ours[1], flash[1]), strict=True)
            totals = [total + more for total, more in pairs]
    useful = sum(work.useful_scores(n, group) for n in lengths)
    return [total / (needed * useful) for total, needed in zip(totals, (2, 2, 5, 5), strict=True)]


def print_tables(targets: list[str], options: argparse.Namespace) -> bool:
    """True if there is a fault."""
    jobs = [
        (kind, features)
        for arch in targets
        for kind in tile_classes(arch)
        for features in (False, True)
        if options.all or (kind.precision == "half" and kind.head_size <= 128 and not features)
    ]
    compiled: list[Compiled] = []
    for done, job in enumerate(jobs, start=1):
        compiled += compile_class(*job, options.group)
        progress(done, len(jobs), "tile classes compiled")
    header = ["card", "precision", "D", "length", "features", "kernel", "tile", "registers"]
    header += ["shared KB", "blocks", "spills", "instructions", "matrix", "ratio", "faults"]
    print(f"Triton {triton.__version__}, {options.group} query heads a key head. A tile is rows x")
    print("keys / warps / stages. Counts are for a main-loop iteration off the mask's edge.\n")
    print(table([header, *(row for one in compiled for row in _code_rows(one))], left=7))

    workloads = {name: draw_lengths(name, 1000) for name in ("p3", "gsm8k")}
    workloads |= {"34 each": [34] * _PACK, "4,096 each": [4096] * _PACK}
    if options.lengths:
        workloads = json.loads(options.lengths.read_text())
    rows = [["card", "D", "workload", "forward", "flash-attn 2", "backward", "flash-attn 2"]]
    for arch, size, name in itertools.product(targets, (64, 128), workloads):
        ratios = work_ratios(arch, size, options.group, workloads[name])
        rows.append([arch, str(size), name, *(f"{ratio:.2f}" for ratio in ratios)])
    print(f"\nMatrix work done per useful FLOP, causal, in packs of {_PACK} sequences:\n")
    print(table(rows, left=3))
    return any(map(faults, compiled))
