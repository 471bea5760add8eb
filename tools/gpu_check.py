"""The GPU tests, compute-sanitizer and the benchmark, in under eight minutes, with one report.

It installs nothing and needs no network. Exits with 1 if a step fails or runs out of time.
"""

import argparse
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from varattn.cli.console import default_device, hardware, table

ROOT = Path(__file__).resolve().parents[1]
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
    "hf/test_trainers",
)  # and hold no GPU test
_WORKERS = 12
_UNDER_SANITIZER = "test_nor_on_a_gpu or (test_table and (triton or cuda) and every and bfloat16)"


class Step(NamedTuple):
    name: str
    command: list[str]
    seconds: int  # the steps' limits add up to under eight minutes, given enough cores
    variables: dict[str, str]
    proof: tuple[str, ...] = ()  # what it must print: the sanitizer exits with 0 when it cannot run


def steps(folder: Path, rehearse: bool) -> list[Step]:
    tests = [*_PYTEST, *(f"--ignore=tests/{name}.py" for name in _NEED_MORE_PACKAGES)]
    bench = [sys.executable, "-m", "varattn", "bench", "--out", str(folder)]
    if rehearse:  # the same commands, on a small share of the work
        tests += ["-k", "test_gpu or test_a_window_of_four or (test_table and alone)"]
        bench += ["--workloads", "tiny", "--seconds", "0.01"]
    elif importlib.util.find_spec("xdist"):
        tests += ["-n", str(min(os.cpu_count() or 1, _WORKERS)), "--dist", "worksteal"]
    plan = [Step("GPU tests", tests, 190, {}, (" passed",))]

    sample = [
        *_PYTEST,
        "tests/backends/test_clamping.py",
        "tests/backends/test_cases.py",
        "-k",
        _UNDER_SANITIZER,
    ]
    if rehearse:  # the sanitizer cannot start a program without a GPU driver
        plan.append(Step("compute-sanitizer's tests, without it", sample, 150, {}, (" passed",)))
    elif sanitizer := shutil.which("compute-sanitizer"):
        # cuda-bindings asks the driver for every function it knows, which counts as an API error.
        flags = ("--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "9")
        command = [sanitizer, *flags, *sample]
        # With torch's cache, a stray access would land in a neighbouring tensor unseen.
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        proof = (" passed", "ERROR SUMMARY: 0 errors")
        plan.append(Step("compute-sanitizer", command, 80, uncached, proof))
    plan.append(Step("Benchmark", bench, 200, {}))
    # Compiling takes most of the time, and a free T4 comes with two cores.
    patience = -(-_WORKERS // (os.cpu_count() or 1))
    return [step._replace(seconds=step.seconds * patience) for step in plan]


def perform(step: Step) -> tuple[str, str]:
    """The verdict and the output. A step that overruns is ended with all its children."""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", **step.variables}
    with subprocess.Popen(
        step.command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=step.seconds)
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(process.pid, signal.SIGKILL)
            if isinstance(stop, KeyboardInterrupt):
                raise
            return f"FAILED: stopped at {step.seconds} s", process.communicate()[0]
    if process.returncode:
        return f"FAILED: exit code {process.returncode}", output
    missing = [words for words in step.proof if words not in output]
    return f"FAILED: it never printed {missing[0]!r}" if missing else "passed", output


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="a folder (a new one under reports/)")
    parser.add_argument("--rehearse", action="store_true", help="a small run that needs no GPU")
    options = parser.parse_args(arguments)
    device = default_device()
    if device.type != "cuda" and not options.rehearse:
        parser.error("torch finds no GPU; to try the steps on a CPU, run make gpu-check REHEARSE=1")
    folder = (options.out or ROOT / "reports" / time.strftime("gpu-check-%Y%m%d-%H%M%S")).resolve()
    report = folder / "report.md"
    if report.exists():
        parser.error(f"{report} exists already; choose another folder")
    folder.mkdir(parents=True, exist_ok=True)

    title = "# Rehearsal: this is no GPU measurement" if options.rehearse else "# GPU check"
    rows, sections = [["step", "result", "seconds"]], []
    if shutil.which("compute-sanitizer") is None:
        sections.append("compute-sanitizer did not run: it is not on the PATH.")
    for step in steps(folder, options.rehearse):
        print(f"{step.name}, for at most {step.seconds} s ...", file=sys.stderr, flush=True)
        start = time.monotonic()
        verdict, output = perform(step)
        rows.append([step.name, verdict, f"{time.monotonic() - start:.0f}"])
        sections.append(f"## {step.name}\n\n```\n$ {shlex.join(step.command)}\n{output}```")
        summary = f"{hardware(device)}\n\n```\n{table(rows, left=2)}\n```"
        report.write_text("\n\n".join([title, summary, *sections]) + "\n")
    print(f"{report.read_text()}\nWrote {report}")
    return int(any(verdict != "passed" for _, verdict, _ in rows[1:]))


if __name__ == "__main__":
    sys.exit(main())
