"""`make gpu-check`."""

import subprocess
import sys

from tests import ROOT
from tools import gpu_check


def test_gpu_check_rehearses(tmp_path):
    make = [
        "make",
        "gpu-check",
        "REHEARSE=1",
        f"OUT={tmp_path}",
        f"PYTHON={sys.executable}",
        "VENV=none",
    ]
    done = subprocess.run(make, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "report.md").read_text()
    assert report.startswith("# Rehearsal")
    assert all(words in report for words in (" passed, ", "compute-sanitizer", "sdpa-each"))
    assert (tmp_path / "bench.json").exists()


def test_gpu_check_reports_a_failure_and_an_overrun(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check.shutil, "which", lambda name: name)
    monkeypatch.setattr(gpu_check.os, "cpu_count", lambda: 16)
    assert sum(step.seconds for step in gpu_check.steps(tmp_path, rehearse=False)) < 8 * 60
    plan = [
        gpu_check.Step("fails", ["sh", "-c", "echo why; exit 3"], 60, {}),
        gpu_check.Step("does nothing", ["true"], 60, {}, ("0 errors",)),
        gpu_check.Step("hangs", ["sh", "-c", "sleep 600; true"], 1, {}),
    ]
    monkeypatch.setattr(gpu_check, "steps", lambda *_: plan)
    assert gpu_check.main(["--rehearse", "--out", str(tmp_path)]) == 1
    report = (tmp_path / "report.md").read_text()
    assert all(
        words in report for words in ("exit code 3", "\nwhy\n", "never printed", "stopped at 1 s")
    )
