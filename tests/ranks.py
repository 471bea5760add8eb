"""Runs a module's `check_` functions on each of several gloo processes.

The processes are forked from a new one, which imports everything once.
"""

import datetime
import importlib
import os
import subprocess
import sys
import tempfile

import torch
from torch import distributed

from tests import ROOT


def assert_passes(module, processes):
    command = [sys.executable, "-m", __name__, module, str(processes)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.split() == list(_checks(sys.modules[module]))


def groups_of(size):
    """The group of the first `size` ranks, in a list that is empty on the other ranks."""
    group = distributed.new_group(range(size))
    return [group] if distributed.get_rank() < size else []


def _checks(module):
    return {name: x for name, x in vars(module).items() if name.startswith("check_")}


def _work(rank, size, folder, checks):
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=120)  # a rank that is left waiting then fails
    distributed.init_process_group("gloo", f"file://{folder}/store", patience, size, rank)
    for name, check in checks.items():
        torch.manual_seed(0)
        check()
        distributed.barrier()
        if rank == 0:
            print(name, flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork
    size, checks = int(sys.argv[2]), _checks(importlib.import_module(sys.argv[1]))
    checks = {name: checks[name] for name in sys.argv[3:] or checks}
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _work, (size, folder, checks), size, start_method="fork"
        )
