"""Checks the Hopper kernels, races their tunings, and prints the rows that would turn them on.

Exits with 1 if they are wrong or fail. Being slower is no failure: it only gives no row.
"""

import argparse
import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch

from tools.gpu_check.steps import pytest_command
from tools.gpusim import fresh_launches
from varattn.backends.cuda import compiler
from varattn.backends.hopper import loading, proven
from varattn.backends.hopper.variants import KERNELS, TUNINGS, Tuning, Variant
from varattn.cli.bench.peers import OURS
from varattn.cli.bench.problem import Problem, Shape
from varattn.cli.bench.race import race
from varattn.cli.console import default_device, hardware, positive_float, table
from varattn.cli.workloads import lengths_of

HOPPER = f"{OURS}-hopper"
WORKLOADS = ("p3", "gsm8k", "tiny", "1k", "4k", "16k")
# Query heads, key heads and head size. The first is also raced against the peers, and tuned.
SHAPES = ("32,8,128", "32,8,64", "28,4,128", "64,8,128", "32,32,128", "32,32,96", "16,8,256")
_PEERS = ("torch-varlen", "cudnn", "flash-attn-3")
_TUNED_ON = ("p3", "4k")
_SECONDS_EACH = 0.03
Results = dict[str, dict[str, Any]]  # of one race, by entrant


class Failure(Exception):
    pass


def alternatives(head_size: int) -> Iterator[tuple[str, Tuning]]:
    """Tunings that differ from a kernel's own in one field, and still fit."""
    for kernel, own in zip(KERNELS, TUNINGS[head_size], strict=True):
        yield kernel, own._replace(turns=not own.turns)
        if own.in_registers:
            yield kernel, own._replace(in_registers=False, item_stages=2)
            yield kernel, own._replace(item_stages=2 if own.item_stages > 2 else 3)


@contextlib.contextmanager
def tuned(head_size: int, kernel: str, tuning: Tuning) -> Iterator[None]:
    tunings = dict(zip(KERNELS, TUNINGS[head_size], strict=True)) | {kernel: tuning}
    with mock.patch.dict(TUNINGS, {head_size: tuple(tunings.values())}), fresh_launches():
        yield


def wins(results: Results) -> bool:
    """Whether it beat the automatic choice with both passes, in GPU time and in wall time."""
    ours, theirs = results[HOPPER], results[OURS]
    figures = ("total_gpu_seconds", "total_seconds")
    return all(x in ours and x in theirs and ours[x] < theirs[x] for x in figures)


def _race(problem: Problem, others: tuple[str, ...]) -> Results:
    results = race(problem, [HOPPER, *others], _SECONDS_EACH)
    if "why_not" in results[HOPPER]:
        raise Failure(f"{HOPPER}: {results[HOPPER]['why_not']}")
    return results


def _microseconds(result: dict[str, Any]) -> str:
    figures = (result.get(f"{x}_seconds") for x in ("forward_gpu", "total_gpu", "total"))
    return " / ".join("-" if x is None else f"{x * 1e6:.0f}" for x in figures)


def race_shape(
    shape: Shape, packs: dict[str, list[int]], peers: tuple[str, ...]
) -> proven.Row | None:
    """Prints the times. Returns the shape's row if it won on every pack."""
    rows, won = [["workload", HOPPER, OURS, *peers]], True
    for name, lengths in packs.items():
        problem = Problem(lengths, shape)
        results = _race(problem, (OURS, *peers))
        rows.append([name, *map(_microseconds, results.values())])
        won &= wins(results)
    print(f"\n{shape.heads} heads on {shape.kv_heads}, D = {shape.head_size}:", end=" ")
    print(f"microseconds for the forward / both passes / both with the host\n{table(rows)}")
    return proven.row_of(problem.call()) if won else None


def race_tunings(shape: Shape, packs: dict[str, list[int]], most: int | None) -> None:
    size, bfloat = shape.head_size, shape.dtype == torch.bfloat16
    entrants = [(KERNELS[0], TUNINGS[size][0]), *alternatives(size)][:most]
    group, target = shape.heads // shape.kv_heads, loading.target()
    variants = [Variant(kernel, bfloat, size, group, False, tuning) for kernel, tuning in entrants]
    with ThreadPoolExecutor() as pool:  # this fills the disk cache
        list(pool.map(compiler.image_of, variants, [target] * len(variants)))
    problems = [Problem(lengths, shape) for lengths in packs.values()]
    rows = [["kernel", "tuning", *packs]]
    for kernel, tuning in entrants:
        with tuned(size, kernel, tuning):
            times = [_microseconds(_race(problem, ())[HOPPER]) for problem in problems]
        rows.append([kernel, repr(tuning), *times])
    print(f"\nTunings at D = {size}, the table's own first:\n{table(rows, left=2)}")


def _races(options: argparse.Namespace, deadline: float) -> list[proven.Row]:
    packs = {name: lengths_of(name, on_gpu=True) for name in WORKLOADS}
    if options.rehearse:
        packs = {"p3": [20, 3]}
    rows = []
    for number, text in enumerate(options.shapes):
        if number and time.monotonic() > deadline:
            print(f"\nNo time was left for --shapes {' '.join(options.shapes[number:])}")
            break
        heads, kv_heads, size = map(int, text.split(","))
        shape = Shape(heads, kv_heads, size, getattr(torch, options.dtype), default_device())
        rows.append(race_shape(shape, packs, () if number else _PEERS))
        if not number:
            some = {name: packs[name] for name in _TUNED_ON if name in packs}
            race_tunings(shape, some, 2 if options.rehearse else None)
        sys.stdout.flush()
    return [row for row in rows if row is not None]


def _stand_in_if_needed(rehearse: bool) -> contextlib.AbstractContextManager[object]:
    if not rehearse or default_device().type == "cuda":
        return contextlib.nullcontext()
    from tools.gpusim.cuda_driver import CudaDriver, attached

    return attached(CudaDriver("sm_90", multiprocessors=2))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check.hopper", description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", default=SHAPES, metavar="H,HKV,D", help=f"({' '.join(SHAPES)})")
    add("--dtype", choices=("bfloat16", "float16"), default="bfloat16", help="(bfloat16)")
    add("--seconds", type=positive_float, default=170, help="after which no shape starts (170)")
    add("--rehearse", action="store_true", help="a small run that needs no GPU and gives no row")
    options = parser.parse_args(arguments)
    deadline = time.monotonic() + options.seconds

    print(hardware(default_device()), flush=True)
    tests = "test_table and hopper and alone" if options.rehearse else "hopper"
    if subprocess.run(pytest_command(tests, options.rehearse)).returncode:
        print("No rows: the tests failed.")
        return 1
    try:
        # With no row in force, the automatic choice is what a row would replace.
        with (
            _stand_in_if_needed(options.rehearse),
            mock.patch.object(proven, "PROVEN", frozenset()),
        ):
            rows = _races(options, deadline)
    except Failure as failure:
        print(f"No rows: {failure}")
        return 1
    print("\nRows for PROVEN in varattn/backends/hopper/proven.py:")
    print("\n".join(f"    {row!r}," for row in rows if not options.rehearse) or "    none")
    return 0


if __name__ == "__main__":
    sys.exit(main())
