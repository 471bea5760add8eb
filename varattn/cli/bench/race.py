"""Checks each peer's result on one problem, then times those that pass.

Padding and masks are prepared outside the timing, and Python's overhead is inside it. The
backward's time is that of both passes less the forward's. GPU time is taken by CUDA events around
calls that were queued behind a spinning kernel. Useful FLOPs are 4 x D x heads x the unmasked
scores, and 2.5 times that for the backward. Peak memory counts the results and not the inputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from varattn.accuracy import WrongResult
from varattn.cli.bench.measure import median_gpu_seconds, median_seconds, peak_bytes
from varattn.cli.bench.peers import PEERS, Peer, Unavailable
from varattn.cli.bench.problem import Problem
from varattn.cli.console import first_line


class Runner:
    """A peer with its own copy of the inputs."""

    def __init__(self, peer: Peer, problem: Problem) -> None:
        self.attend = peer.attend
        tensors = (problem.q, problem.k, problem.v)
        self.inputs = [peer.from_pack(x).detach().requires_grad_() for x in tensors]
        self.dout = peer.from_pack(problem.dout)

    def forward(self) -> Tensor:
        return self.attend(*self.inputs)

    def both(self) -> tuple[Tensor, ...]:
        out = self.forward()
        return out, *torch.autograd.grad(out, self.inputs, self.dout)


def race(problem: Problem, names: Sequence[str], seconds_each: float) -> dict[str, dict[str, Any]]:
    """For each peer its figures, or "why_not" and whether it ran and "failed"."""
    device = problem.shape.device
    results: dict[str, dict[str, Any]] = {}
    jobs: dict[tuple[str, str], Callable[[], object]] = {}
    for name in names:
        try:
            peer = PEERS[name](problem)
            runner = Runner(peer, problem)
            problem.check([peer.to_pack(x) for x in runner.both()])
            results[name] = {"peak_bytes": peak_bytes(runner.both, device)}
        except Exception as error:  # a peer may fail in any way, and the others still run
            results[name] = not_timed(error)
            continue
        jobs[name, "forward_seconds"], jobs[name, "total_seconds"] = runner.forward, runner.both
    add_times(results, jobs, device, seconds_each)
    return results


def not_timed(error: Exception) -> dict[str, Any]:
    return {"why_not": why_failed(error), "failed": not isinstance(error, Unavailable)}


def add_times(
    results: dict[str, dict[str, Any]],
    jobs: dict[tuple[str, str], Callable[[], object]],
    device: torch.device,
    seconds_each: float,
) -> None:
    """Each job's key is a peer's name and the figure that it gives."""
    for (name, figure), seconds in median_seconds(jobs, device, seconds_each).items():
        results[name][figure] = seconds
    if has_gpu_clock(device):
        for (name, figure), seconds in median_gpu_seconds(jobs).items():
            results[name][figure.replace("_seconds", "_gpu_seconds")] = seconds


def has_gpu_clock(device: torch.device) -> bool:
    return device.type == "cuda"


def why_failed(error: Exception) -> str:
    if isinstance(error, (Unavailable, WrongResult)):
        return str(error)
    return f"it raised {type(error).__name__}: {first_line(error)[:200]}"
