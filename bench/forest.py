"""A prompt with eight completions, as a forest and as eight whole sequences.

The CPU kernel is timed. The GPU kernels run in the emulator, which counts their matrix FLOPs.
Memory is the forest's peak, at this size and with every length ten times as long.
"""

import argparse
import contextlib
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import varattn
from tools.gpusim.cuda_driver import CudaDriver, attached
from tools.gpusim.driver import StandInDriver, active
from tools.gpusim.emulator import EmulatingDriver
from varattn.cli.bench.measure import peak_bytes
from varattn.cli.console import hardware, positive_int, table

PROMPT, COMPLETION, COMPLETIONS = 2048, 128, 8
_WHOLE = ([PROMPT + COMPLETION] * COMPLETIONS, None)
_FOREST = ([PROMPT] + [COMPLETION] * COMPLETIONS, [-1] + [0] * COMPLETIONS)
_SMALL = (2, 1, 64)  # heads, key heads and head size
_STAND_INS: dict[str, Callable[[], contextlib.AbstractContextManager[Any]]] = {
    "triton": lambda: active(EmulatingDriver("sm_80")),
    "cuda": lambda: attached(CudaDriver("sm_75")),
    "hopper": lambda: attached(CudaDriver("sm_90")),
}


def both_passes(
    lengths: list[int],
    parents: list[int] | None,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    backend: str,
) -> Callable[[], object]:
    (heads, kv_heads, size), cu = shape, torch.tensor([0, *lengths]).cumsum(0).int()
    forest = None if parents is None else torch.tensor(parents, dtype=torch.int32)
    plan = varattn.Plan(cu, max(lengths), causal=True, parents=forest, backend=backend)
    drawn = (torch.randn(sum(lengths), h, size, dtype=dtype) for h in (heads, kv_heads, kv_heads))
    inputs = [x.requires_grad_() for x in drawn]
    dout = torch.randn_like(inputs[0])
    return lambda: torch.autograd.grad(plan(*inputs), inputs, dout)


def _seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def _timed(shape: tuple[int, int, int], rounds: int) -> list[float]:
    jobs = [
        both_passes(lengths, parents, shape, torch.float32, "cpu")
        for lengths, parents in (_WHOLE, _FOREST)
    ]
    times = [[_seconds(job) for job in jobs] for _ in range(1 + rounds)][1:]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def _flops(backend: str, lengths: list[int], parents: list[int] | None) -> int:
    with _STAND_INS[backend]() as driver:
        both_passes(lengths, parents, _SMALL, torch.float16, backend)()
    return sum(launch.counts["flops"] for launch in driver.launches)


def _peak(backend: str, scale: int) -> int:
    lengths, parents = _FOREST
    with active(StandInDriver("sm_80")), attached(CudaDriver("sm_90"), runs=False):
        job = both_passes([n * scale for n in lengths], parents, _SMALL, torch.float16, backend)
        return peak_bytes(job, torch.device("cpu"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive_int, default=5, help="of the timing (5)")
    parser.add_argument("--count", nargs="*", choices=_STAND_INS, default=list(_STAND_INS))
    options = parser.parse_args()
    print(hardware(torch.device("cpu")))
    rows = [["backend", "shape", "whole", "forest", "ratio"]]
    for shape in ((9, 3, 64), (32, 8, 128)):
        whole, forest = _timed(shape, options.rounds)
        name = "{} heads on {}, D = {}".format(*shape)
        rows.append(["cpu", name, f"{whole:.3f} s", f"{forest:.3f} s", f"{whole / forest:.2f}"])
    for backend in options.count:
        count = functools.partial(_flops, backend)
        # Tiles count from a sequence's start, so each whole sequence costs the same.
        whole, forest = COMPLETIONS * count([PROMPT + COMPLETION], None), count(*_FOREST)
        cells = (f"{x / 1e9:.2f} GFLOP" for x in (whole, forest))
        rows.append([backend, "2 heads on 1, D = 64", *cells, f"{whole / forest:.2f}"])
    print(table(rows, left=2))
    rows = [["backend", "peak MB", "at ten times the tokens", "growth"]]
    for backend in (*_STAND_INS, "cpu", "torch"):
        small, large = (_peak(backend, scale) / 1e6 for scale in (1, 10))
        rows.append([backend, f"{small:.1f}", f"{large:.1f}", f"{large / small:.1f}"])
    print(f"\n{table(rows)}")


if __name__ == "__main__":
    main()
