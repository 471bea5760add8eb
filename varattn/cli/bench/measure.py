"""Time, peak memory, and the device's own ceilings."""

import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from varattn import internals

Key = TypeVar("Key")
_SAMPLE_SECONDS = 0.01  # shorter calls are timed in a row, so that waiting for a GPU costs little
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 50
_GPU_CALLS, _GPU_ROUNDS = 4, 5
_HEAD_STARTS = (10**7, 10**8, 5 * 10**8)  # GPU cycles: about 5, 50 and 250 ms


def median_seconds(
    jobs: Mapping[Key, Callable[[], object]], device: torch.device, seconds_each: float
) -> dict[Key, float]:
    """Wall-clock time a call. The jobs take turns, so drift in the machine touches all alike."""

    def sample(job: Callable[[], object], calls: int) -> float:
        _wait_for(device)
        start = time.perf_counter()
        for _ in range(calls):
            job()
        _wait_for(device)
        return (time.perf_counter() - start) / calls

    shortest = min(_SAMPLE_SECONDS, seconds_each)
    calls = {name: math.ceil(shortest / sample(job, 1)) for name, job in jobs.items()}
    for name, job in jobs.items():
        if calls[name] > 1:  # one cold call overstates a short job
            calls[name] = math.ceil(shortest / sample(job, calls[name]))
    samples: dict[Key, list[float]] = {name: [] for name in jobs}
    deadline = time.perf_counter() + seconds_each * len(jobs)
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for name, job in jobs.items():
            samples[name].append(sample(job, calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def median_gpu_seconds(jobs: Mapping[Key, Callable[[], object]]) -> dict[Key, float]:
    return {name: statistics.median(times) for name, times in gpu_seconds(jobs).items()}


def gpu_seconds(
    jobs: Mapping[Key, Callable[[], object]], rounds: int = _GPU_ROUNDS
) -> dict[Key, list[float]]:
    """Times a call on the GPU alone, as if the host were infinitely fast. The jobs take turns.

    A job that waits for the GPU, or that queues too many kernels, gets no figure.
    """
    samples: dict[Key, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name in list(samples):
            tries = (_time_on_gpu(jobs[name], cycles) for cycles in _HEAD_STARTS)
            if (seconds := next((x for x in tries if x is not None), None)) is None:
                del samples[name]
            else:
                samples[name].append(seconds)
    return samples


def _time_on_gpu(job: Callable[[], object], head_start: int) -> float | None:
    """Queue the calls behind a kernel that spins. None if that ended before all were queued."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    internals.keep_gpu_busy(head_start)
    start.record()
    for _ in range(_GPU_CALLS):
        job()
    end.record()
    caught_up = start.query()
    end.synchronize()
    return None if caught_up else start.elapsed_time(end) / 1e3 / _GPU_CALLS


def peak_bytes(job: Callable[[], object], device: torch.device) -> int:
    """The most that torch holds during a job, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return torch.cuda.max_memory_allocated(device) - before
    # The CPU allocator keeps no statistics, but it tells the profiler of each change.
    os.environ.setdefault("KINETO_LOG_LEVEL", "9")  # or the profiler writes to stderr
    # A record of every op would take gigabytes.
    with (
        torch.autograd.profiler.profile(profile_memory=True) as profile,
        internals.ops_unrecorded(),
    ):
        job()
    events = profile.kineto_results.events() if profile.kineto_results else []
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate((size for _, size in changes), initial=0))


def ceilings(device: torch.device, dtype: torch.dtype, seconds_each: float) -> dict[str, float]:
    """What torch reaches on a large matmul, and on a large copy, counting both directions."""
    side, size = (4096, 2**28) if device.type == "cuda" else (1024, 2**27)
    square = torch.randn(side, side, dtype=dtype, device=device)
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=device)
    jobs = {"matmul": lambda: square @ square, "copy": lambda: target.copy_(source)}
    seconds = median_seconds(jobs, device, seconds_each)
    return {
        "matmul_flops_a_second": 2 * side**3 / seconds["matmul"],
        "copy_bytes_a_second": 2 * size / seconds["copy"],
    }


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
