"""`make gpu-check`."""

import json
import subprocess
import sys

import pytest

from tests import ROOT
from tools.gpu_check import runner, steps
from tools.gpu_check.steps import Step


def test_it_rehearses(tmp_path):
    make = ["make", "gpu-check", "REHEARSE=1", f"OUT={tmp_path}", f"PYTHON={sys.executable}"]
    done = subprocess.run([*make, "VENV=none"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "report.md").read_text()
    assert report.startswith("# Rehearsal")
    assert all(words in report for words in (" passed, ", "compute-sanitizer", "cudnn: not timed"))
    (workload,) = json.loads((tmp_path / "bench.json").read_text())["workloads"]
    assert workload["results"]["varattn"]["total_seconds"] > 0

    runs = json.loads((tmp_path / "finetune.json").read_text())["runs"]
    assert list(runs) == ["p3", "gsm8k"]
    for by_name in runs.values():
        padded, *packed = (
            by_name[name] for name in ("padded", "flash-attn-2", "varattn", "autopack")
        )
        for run in packed:
            assert run["losses"] == pytest.approx(padded["losses"], abs=1e-5)
            assert run["token_loss_error"] < 1e-5 < 1e-2 < run["token_loss_error_of_a_leak"]
            assert run["slots"] < padded["slots"]


LEAKY_FINETUNE = """
import runpy, varattn.hf.masks.plan as plan
Cuts = plan.Cuts
plan.Cuts = lambda *cuts: Cuts(*(cu[[0, -1]] for cu in cuts))
runpy.run_module("bench.finetune", run_name="__main__")
"""


def test_control_fine_tuning_fails_if_documents_leak():
    command = [sys.executable, "-c", LEAKY_FINETUNE, "--tiny", "--steps", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("varattn's losses are not")) == (1, 2), done.stderr


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs made-up steps, and gives the exit code and the report."""

    def missing(*_):
        raise steps.Missing("no such program")

    made_up = {
        "passes": lambda *_: Step("A", ["echo", "fine"], 60, ("fine",)),
        "fails": lambda *_: Step("B", ["sh", "-c", "echo why; exit 3"], 60),
        "does-nothing": lambda *_: Step("C", ["true"], 60, ("0 errors",)),
        "hangs": lambda *_: Step("D", ["sh", "-c", "sleep 600; true"], 1),
        "missing": missing,
    }
    monkeypatch.setattr(runner, "STEPS", made_up)
    monkeypatch.setattr(runner, "DEFAULT", ("passes", "missing"))
    monkeypatch.setattr(runner.os, "cpu_count", lambda: 16)
    return lambda *arguments: (
        runner.main(["--rehearse", "--out", str(tmp_path), *arguments]),
        (tmp_path / "report.md").read_text(),
    )


@pytest.mark.parametrize(
    ("step", "code", "words"),
    [
        ("passes", 0, "\nfine\n"),
        ("fails", 1, "exit code 3"),
        ("does-nothing", 1, "never printed '0 errors'"),
        ("hangs", 1, "stopped at 1 s"),
        ("missing", 1, "not run: no such program"),
    ],
)
def test_a_step_runs_alone(check, step, code, words):
    got, report = check("--steps", step)
    assert (got, words in report, report.count("\n## ")) == (code, True, step != "missing")


def test_by_default_a_missing_program_is_reported_and_is_no_failure(check):
    code, report = check()
    assert (code, "not run: no such program" in report, "\nfine\n" in report) == (0, True, True)
