"""Runs a framework's own command, and notes what reaches the kernels. This file is that process."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from checkout import ROOT


class Run(NamedTuple):
    losses: list
    boundaries: list  # of each call of a kernel


def manual(heading, language):
    """The first such block of code under a heading of docs/frameworks.md."""
    section = (ROOT / "docs" / "frameworks.md").read_text().partition(f"## {heading}\n")[2]
    return re.search(f"```{language}\n(.*?)```", section, re.S)[1]


def train(out, module, *arguments):
    """`python -m module arguments`, which must leave a Trainer's state under `out`."""
    notes = Path(f"{out}.boundaries")
    notes.write_text("")
    command = [sys.executable, __file__, notes, module, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    states = (json.loads(x.read_text()) for x in Path(out).rglob("trainer_state.json"))
    history = max(states, key=lambda state: state["global_step"])["log_history"]
    losses = [entry["loss"] for entry in history if "loss" in entry]
    return Run(losses, list(map(json.loads, notes.read_text().splitlines())))


if __name__ == "__main__":
    from tests.integrations.flash_on_a_cpu import allow_flash_attention_2
    from varattn.backends.launch import Launch

    notes, forward = Path(sys.argv[1]), Launch.forward

    def noted(launch, call, *memo):
        with notes.open("a") as file:
            print(call.cu_q.tolist(), file=file)
        return forward(launch, call, *memo)

    Launch.forward, sys.argv = noted, sys.argv[2:]
    allow_flash_attention_2()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
