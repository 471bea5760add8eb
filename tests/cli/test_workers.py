"""Jobs in child processes."""

import contextlib
import multiprocessing
import os
import time
from functools import partial

import pytest

from varattn.cli.console import UsageError
from varattn.cli.tune.workers import Failure, Workers


def test_a_job_that_fails_is_named_and_costs_only_itself():
    before = set(multiprocessing.active_children())
    failing = [partial(int, "x"), partial(os._exit, 7), partial(time.sleep, 3600)]
    with Workers(2, contextlib.nullcontext) as workers:
        first, *failures, last = workers.run([os.getppid, *failing, os.getppid], 3)
        assert len(set(workers.run([os.getpid] * 4, 60, alone=True))) == 1
    assert first == last == os.getpid()
    assert failures == [
        Failure("it raised ValueError: invalid literal for int() with base 10: 'x'"),
        Failure("its process ended with exit code 7"),
        Failure("it did not finish in 3 s, and was stopped"),
    ]
    assert set(multiprocessing.active_children()) <= before


def test_a_process_that_cannot_start_is_not_tried_for_ever():
    with Workers(1, partial(int, "x")) as workers, pytest.raises(UsageError, match="not start"):
        workers.run([os.getpid], 60)
