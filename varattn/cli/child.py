"""Runs a job that might hang or crash in a process of its own."""

import multiprocessing
from collections.abc import Callable
from typing import Any, TypeVar

from varattn.cli.console import first_line

Result = TypeVar("Result")


def in_child_process(job: Callable[[], Result], seconds: float) -> Result:
    """The job's result. It raises RuntimeError if the job raises, dies or runs out of time."""
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_report, args=(job, theirs))
    child.start()
    theirs.close()
    try:
        if not ours.poll(seconds):
            raise RuntimeError(f"it did not finish in {seconds} s, and was stopped")
        result, complaint = ours.recv()
    except EOFError:
        child.join()
        raise RuntimeError(f"its process ended with exit code {child.exitcode}") from None
    finally:
        child.kill()
        child.join()
    if complaint is not None:
        raise RuntimeError(complaint)
    return result


def _report(job: Callable[[], object], pipe: Any) -> None:
    try:
        pipe.send((job(), None))
    except Exception as error:
        pipe.send((None, f"it raised {type(error).__name__}: {first_line(error)}"))
