"""The GPU tests, compute-sanitizer and the benchmarks, in under nine minutes, with one report.

It installs nothing and needs no network. Exits with 1 if a step fails or runs out of time.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from tools.gpu_check.steps import DEFAULT, STEPS, WORKERS, Missing, Step
from varattn.cli.console import default_device, hardware, table

ROOT = Path(__file__).resolve().parents[2]


def perform(step: Step) -> tuple[str, str]:
    """The verdict and the output. A step that overruns is ended with all its children."""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", **dict(step.variables)}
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
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parser.add_argument(
        "--steps", nargs="+", choices=STEPS, help=f"the steps to run ({' '.join(DEFAULT)})"
    )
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
    # Compiling takes most of the time, and a free T4 comes with two cores.
    patience, failed = -(-WORKERS // (os.cpu_count() or 1)), False
    for name in dict.fromkeys(options.steps or DEFAULT):
        try:
            step = STEPS[name](folder, options.rehearse)
        except Missing as reason:
            rows.append([name, f"not run: {reason}", "0"])
            failed |= options.steps is not None  # it was asked for by name
        else:
            step = step._replace(seconds=step.seconds * patience)
            print(f"{step.title}, for at most {step.seconds} s ...", file=sys.stderr, flush=True)
            start = time.monotonic()
            verdict, output = perform(step)
            failed |= verdict != "passed"
            rows.append([name, verdict, f"{time.monotonic() - start:.0f}"])
            sections.append(f"## {step.title}\n\n```\n$ {shlex.join(step.command)}\n{output}```")
        summary = f"{hardware(device)}\n\n```\n{table(rows, left=2)}\n```"
        report.write_text("\n\n".join([title, summary, *sections]) + "\n")
    print(f"{report.read_text()}\nWrote {report}")
    return int(failed)
