"""Jobs in a process of their own."""

import functools
import multiprocessing
import os
import time

import pytest

from varattn.cli.child import in_child_process


def test_a_result_comes_back_from_another_process():
    assert in_child_process(os.getppid, 600) == os.getpid()


@pytest.mark.parametrize(
    ("job", "seconds", "words"),
    [
        (functools.partial(int, "x"), 600, "it raised ValueError: invalid literal"),
        (functools.partial(os._exit, 7), 600, "ended with exit code 7"),
        (functools.partial(time.sleep, 3600), 1, "did not finish in 1 s"),
    ],
    ids=("raises", "dies", "hangs"),
)
def test_a_job_that_fails_is_named_and_leaves_no_process(job, seconds, words):
    before = set(multiprocessing.active_children())
    with pytest.raises(RuntimeError, match=words):
        in_child_process(job, seconds)
    assert set(multiprocessing.active_children()) <= before
