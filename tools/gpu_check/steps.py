"""The steps of the GPU check. To add one, write a function here and name it in `STEPS`.

`make gpu-check STEPS='bench finetune' OUT=folder` picks steps and the report's folder, and
`REHEARSE=1` runs a small share of each on any machine. It needs only torch, Triton, transformers
and pytest, and pytest-xdist to end in time. `unsloth` runs only by name.
"""

import importlib.util
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

WORKERS = 12  # the time limits assume this many cores
_PYTEST = (
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "-m",
    "gpu",
    "--tb=short",
    "-p",
    "no:cacheprovider",
)
_NEED_MORE_PACKAGES = (
    "cli/test_data",
    "project/test_docs",
    "project/test_recipes",
    "hf/test_trainers",
)  # no GPU test
_UNDER_SANITIZER = (
    "test_nor_on_a_gpu or (test_a_bad_table and not cpu) or "
    "(test_table and (triton or cuda or hopper) and every and bfloat16)"
)
_WORKLOADS = ("p3", "gsm8k", "tiny", "one-long", "1k", "4k", "16k")
# The fused kernels. FlexAttention would compile for each workload, which takes too long.
_PEERS = (
    *(
        "varattn-triton",
        "varattn-cuda",
        "torch-varlen",
        "cudnn",
        "cudnn-repeated",
        "sdpa-efficient",
    ),
    *("flash-attn-2", "flash-attn-3", "flash-attn-4"),
)
_DECODING_PEERS = ("varattn-cuda", "torch-varlen", "flash-attn-2", "flash-attn-3", "sdpa-padded")


class Step(NamedTuple):
    title: str
    command: list[str]
    seconds: int  # its time limit
    proof: tuple[
        str, ...
    ] = ()  # what it must print, as some tools exit with 0 when they cannot run
    variables: tuple[tuple[str, str], ...] = ()


class Missing(Exception):
    """A step needs a program or a card that this machine lacks."""


def tests(folder: Path, rehearse: bool) -> Step:
    command = [*_PYTEST, *(f"--ignore=tests/{name}.py" for name in _NEED_MORE_PACKAGES)]
    if rehearse:
        command += ["-k", "test_gpu or test_a_window_of_four or (test_table and alone)"]
    elif importlib.util.find_spec("xdist"):
        command += ["-n", str(min(os.cpu_count() or 1, WORKERS)), "--dist", "worksteal"]
    return Step("GPU tests", command, 190, (" passed",))


def sanitizer(folder: Path, rehearse: bool) -> Step:
    files = (f"tests/backends/test_{name}.py" for name in ("clamping", "cases", "caches"))
    sample = [*_PYTEST, *files, "-k", _UNDER_SANITIZER]
    if rehearse:  # the sanitizer cannot start a program without a GPU driver
        return Step("compute-sanitizer's tests, without it", sample, 150, (" passed",))
    if (program := shutil.which("compute-sanitizer")) is None:
        raise Missing("compute-sanitizer is not on the PATH")
    # cuda-bindings asks the driver for every function it knows, which counts as an API error.
    flags = ("--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "9")
    # With torch's cache, a stray access would land in a neighbouring tensor unseen.
    uncached = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)
    proof = (" passed", "ERROR SUMMARY: 0 errors")
    return Step("compute-sanitizer", [program, *flags, *sample], 70, proof, uncached)


def bench(folder: Path, rehearse: bool) -> Step:
    command = [sys.executable, "-m", "varattn", "bench", "--out", str(folder), "--peers", *_PEERS]
    if rehearse:
        return Step("Attention", [*command, "--workloads", "tiny", "--seconds", "0.01"], 130)
    command += ["--workloads", *_WORKLOADS, "--seconds", "0.1"]
    return Step("Attention", command, 110, ("GPU time",))


def decode(folder: Path, rehearse: bool) -> Step:
    command = [sys.executable, "-m", "varattn", "bench", "--out", str(folder / "decode")]
    command += ["--peers", *_DECODING_PEERS, "--seconds", "0.01" if rehearse else "0.1"]
    command += ["--workloads", "decode-one", *["decode-many"] * (not rehearse)]
    return Step("Decoding", command, 45, ("plain read",) if rehearse else ("GPU time",))


def finetune(folder: Path, rehearse: bool) -> Step:
    command = [sys.executable, "-m", "bench.finetune", "--out", str(folder / "finetune.json")]
    return Step("Fine-tuning", command + ["--tiny"] * rehearse, 120, ("Every run agrees",))


def unsloth(folder: Path, rehearse: bool) -> Step:
    if importlib.util.find_spec("unsloth") is None:
        raise Missing("Unsloth is not installed")
    command = [sys.executable, "-m", "pytest", "-q", "tests/frameworks/check_unsloth.py"]
    return Step("Unsloth", command, 180, (" passed",))


STEPS: dict[str, Callable[[Path, bool], Step]] = {
    step.__name__: step for step in (tests, sanitizer, bench, decode, finetune, unsloth)
}
# Their limits add up to under nine minutes.
DEFAULT = ("tests", "sanitizer", "bench", "decode", "finetune")
