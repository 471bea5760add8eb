"""Child processes for jobs that might hang or crash. Such a job costs only its own result."""

import collections
import contextlib
import dataclasses
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import wait
from typing import Any

import torch

from varattn.cli.bench.race import why_failed
from varattn.cli.console import UsageError

Job = Callable[[], Any]
_SECONDS_TO_START = 600


@dataclasses.dataclass
class Failure:
    """A job's result if it raised, died or ran out of time. A job may also return one."""

    why: str


class Workers:
    """Each process stays inside `setting()`. One whose job has failed is replaced, as a bad kernel
    may have ruined its context or its memory."""

    def __init__(self, count: int, setting: Callable[[], Any]) -> None:
        self.count, self._setting = count, setting
        self.seconds_lost = 0.0  # in waiting for nothing but jobs that never ended
        self._all = [_Worker(setting) for _ in range(count)]

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._all:
            worker.process.kill()
        for worker in self._all:
            worker.stop()

    def run(self, jobs: Iterable[Job], seconds: float, alone: bool = False) -> list[Any]:
        """The jobs' results. Each may take `seconds`. With `alone`, one process runs them all."""
        waiting = collections.deque(enumerate(jobs))
        results: list[Any] = [None] * len(waiting)
        places, left = range(1 if alone else self.count), len(waiting)
        while left:
            workers = [self._all[place] for place in places]
            for worker in workers:
                if worker.is_idle and waiting:
                    worker.take(*waiting.popleft(), seconds)
            soonest = min(worker.deadline for worker in workers)
            began = time.monotonic()
            answered = wait([x.pipe for x in workers], max(soonest - began, 0))
            self.seconds_lost += 0 if answered else time.monotonic() - began
            for place, worker in zip(places, workers, strict=True):
                if worker.pipe not in answered and time.monotonic() < worker.deadline:
                    continue
                number, (result, healthy) = worker.job, worker.answer(seconds)
                if number is not None:
                    results[number], left = result, left - 1
                elif not healthy:
                    raise UsageError(f"a child process could not start: {result.why}")
                if not healthy:
                    worker.stop()
                    self._all[place] = _Worker(self._setting)
        return results


class _Worker:
    """It answers once when it has started, and once for each job."""

    def __init__(self, setting: Callable[[], Any]) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(setting, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.job: int | None = None
        self.deadline = time.monotonic() + _SECONDS_TO_START

    @property
    def is_idle(self) -> bool:
        return self.deadline == math.inf

    def take(self, number: int, job: Job, seconds: float) -> None:
        self.job, self.deadline = number, time.monotonic() + seconds
        with contextlib.suppress(BrokenPipeError):  # `answer` will find that it has died
            self.pipe.send(job)

    def answer(self, seconds: float) -> tuple[Any, bool]:
        """The result, and whether the process can go on."""
        self.job, self.deadline = None, math.inf
        if not self.pipe.poll():
            return Failure(f"it did not finish in {seconds:.0f} s, and was stopped"), False
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return Failure(f"its process ended with exit code {self.process.exitcode}"), False

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _serve(setting: Callable[[], Any], pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its children
    torch.set_num_threads(1)
    for stream in (1, 2):  # Triton prints the whole of a kernel that does not compile
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        with setting():
            pipe.send((None, True))
            while True:
                pipe.send((pipe.recv()(), True))
    except Exception as error:
        with contextlib.suppress(OSError):  # the parent has gone
            pipe.send((Failure(why_failed(error)), False))
