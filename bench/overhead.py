"""What both passes of a layer cost on the host, behind stand-in drivers that launch nothing.

Another commit is timed in the same run. Each has a process of its own, and they take turns.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import triton

from tools.call_counts import as_on_a_gpu, python_calls
from tools.gpusim.driver import StandInDriver

ROOT = Path(__file__).parents[1]
RELEASE = "de6b544"  # 0.1.0
PLANNED, PLAIN, FIRST = "through a plan", "plain call", "plain call on new lengths"
FLOOR = "a Function that only allocates"
_ROUNDS, _CALLS = 100, 120

# This process's. varattn is imported only once the worker knows which commit it has.
_jobs: dict[str, Callable[[], object]] = {}
_stand_ins = contextlib.ExitStack()


class _Silent(StandInDriver):
    """It keeps a kernel loaded, as a real driver does, and its launch costs next to nothing."""

    def load_binary(self, name: str, binary: bytes, shared: int, device: Any) -> tuple[Any, ...]:
        return 1, binary, 0, 0, 1024

    def unload_module(self, module: int) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return lambda *arguments: None


class _OnlyAllocates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, dout: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def _start(source: str, backend: str, layers: int) -> list[str]:
    sys.path.insert(0, source)
    import varattn
    from tools.gpusim.cuda_driver import CudaDriver, in_place_of_the_driver

    triton.runtime.driver.set_active(_Silent("sm_90"))
    cuda = CudaDriver("sm_90")
    cuda.thread.contexts, cuda.cuLaunchKernel = [1], lambda *_: (0,)  # type: ignore[method-assign]
    _stand_ins.enter_context(in_place_of_the_driver(cuda))
    _stand_ins.enter_context(as_on_a_gpu(backend))

    def zeros(heads: int) -> torch.Tensor:
        return torch.zeros(64, heads, 128, dtype=torch.bfloat16, requires_grad=True)

    q, dout, cu = zeros(32), zeros(32).detach(), torch.tensor([0, 20, 64], dtype=torch.int32)
    keys_and_values = [(zeros(8), zeros(8)) for _ in range(layers)]
    inputs = [q, *itertools.chain(*keys_and_values)]

    def both_passes(attend: Callable[..., torch.Tensor]) -> None:
        x = q
        for k, v in keys_and_values:
            x = attend(x, k, v)
        torch.autograd.grad(x, inputs, dout)

    hints = itertools.count(45)  # a new hint, like a new length, finds no ready launch
    plain = varattn.varlen_attention
    ways: dict[str, Callable[..., torch.Tensor]] = {
        PLAIN: lambda q, k, v: plain(q, k, v, cu, 44, causal=True),
        FIRST: lambda q, k, v: plain(q, k, v, cu, next(hints), causal=True),
        FLOOR: _OnlyAllocates.apply,
    }
    if hasattr(varattn, "Plan"):
        ways = {PLANNED: varattn.Plan(cu, 44, causal=True), **ways}
    _jobs.update({name: functools.partial(both_passes, way) for name, way in ways.items()})
    return list(_jobs)


def _count(name: str) -> int:
    _jobs[name]()
    return python_calls(_jobs[name]).total()


def _sample(name: str, repeats: int) -> float:
    job = _jobs[name]
    job()
    start = time.perf_counter()
    for _ in range(repeats):
        job()
    return (time.perf_counter() - start) / repeats


def measure(backend: str, layers: int, old_source: str) -> dict[str, tuple[int, float]]:
    """Each job's calls and median seconds a layer. The older commit's plain call is "before"."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as old, ProcessPoolExecutor(1, spawn) as new:
        old.submit(_start, old_source, backend, layers).result()
        names = new.submit(_start, str(ROOT), backend, layers).result()
        jobs = {"before": (old, PLAIN), **{name: (new, name) for name in names}}
        samples: dict[str, list[float]] = {name: [] for name in jobs}
        calls = {name: worker.submit(_count, job).result() for name, (worker, job) in jobs.items()}
        for _, (name, (worker, job)) in itertools.product(range(_ROUNDS), jobs.items()):
            samples[name].append(worker.submit(_sample, job, _CALLS // layers).result() / layers)
    return {name: (calls[name] // layers, statistics.median(samples[name])) for name in jobs}


def main() -> None:
    from varattn.cli.console import hardware, table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default=RELEASE, metavar="COMMIT", help=f"({RELEASE})")
    options = parser.parse_args()
    rows = [
        [
            "backend",
            "layers",
            "both passes, each layer",
            "Python calls",
            "microseconds",
            "share of before",
        ]
    ]
    with tempfile.TemporaryDirectory() as folder:
        command = ["git", "archive", options.against, "varattn", "csrc"]
        archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE)
        if archive.returncode:
            parser.error(f"git cannot export the commit {options.against!r}")
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        # One layer pays for starting autograd's engine, which a model does once for all layers.
        for backend, layers in itertools.product(("triton", "cuda"), (1, 30)):
            figures = measure(backend, layers, folder)
            for name, (calls, seconds) in figures.items():
                label = f"plain call at {options.against}" if name == "before" else name
                share = seconds / figures["before"][1]
                shown = [str(calls), f"{seconds * 1e6:.1f}", f"{share:.2f}"]
                rows.append([backend, str(layers), label, *shown])
    software = f"torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{hardware(torch.device('cpu'))}; {software}\n\n{table(rows, left=3)}")


if __name__ == "__main__":
    main()
