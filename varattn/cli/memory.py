"""The most memory that torch holds while a function runs."""

import itertools
from collections.abc import Callable

import torch


def peak_bytes(function: Callable[[], object], device: torch.device) -> int:
    """Beyond what was held before. It counts results, temporaries and the CPU kernel's scratch."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    # The CPU allocator keeps no statistics, but it tells the profiler of each change.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = profile.kineto_results.events() if profile.kineto_results else []
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate((size for _, size in changes), initial=0))
