"""Runs each arm of a comparison in a process of its own, so that its peak memory is its own."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

Batch = list[list[int]]
# `python -m` would look in the current folder first, which may be a clone with no built kernel.
_START = "import sys; sys.path[:] = {!r}; from varattn.cli.compare.training import main; main()"


class Arm(NamedTuple):
    attention: str | None  # None is sdpa, or eager for a model that lacks it
    packed: bool  # by the collator
    autopack: bool = False


BASELINE, OURS = "padded", "varattn"
ARMS = {
    BASELINE: Arm(None, False),
    OURS: Arm("varattn", True),
    "autopack": Arm(None, False, autopack=True),
    "packed-sdpa": Arm("sdpa", True),
    "flash-attn": Arm("flash_attention_2", True),
}


class Job(NamedTuple):
    model: str | None
    dtype: str
    lora: int | None
    learning_rate: float
    seed: int
    batches: list[Batch]
    held_out: list[Batch]


def run_arm(name: str, job: Job) -> dict[str, Any]:
    """Its figures; or an "error", and whether that is one of "usage"."""
    with tempfile.TemporaryDirectory() as folder:
        given, answer = Path(folder, "job.json"), Path(folder, "result.json")
        given.write_text(json.dumps(job))
        command = [sys.executable, "-c", _START.format(sys.path), name, given, answer]
        # Whatever a model's code prints must not get into our JSON.
        code = subprocess.run(list(map(str, command)), stdout=2).returncode
        if answer.exists():
            return json.loads(answer.read_text())
    killed = "; it may have run out of memory, so try a smaller --batch-size" * (code == -9)
    return {"error": f"its process ended with code {code}{killed}", "usage": False}
