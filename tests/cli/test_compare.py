"""`varattn compare`."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import markdown_it
import pytest
import transformers

from tests.models import exercises, save_with_tokenizer
from varattn.cli import compare as module
from varattn.cli.compare import arms, training
from varattn.hf.masks import plan
from varattn.hf.masks.sequences import Cuts


@pytest.fixture
def compare(command, tmp_path, monkeypatch):
    """On a tiny model. The arms run in this process, which is quicker."""
    monkeypatch.setattr(module, "run_arm", training.figures_or_error)
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, exercises(11))))
    given = ("--model", save_with_tokenizer(tmp_path / "model"), "--data", tmp_path / "a.jsonl")
    return lambda *arguments: command("compare", *given, "--learning-rate", 0.01, *arguments)


def test_the_demo_in_real_processes(command):
    code, out, _ = command("compare", "--examples", 12, "--max-length", 100, "--held-out", 2)
    assert code == 0
    assert len(re.findall(r"^\d+ +\d\.\d{4} #+ +\d\.\d{4} #+$", out, re.M)) == 3
    assert float(re.search(r"at any step is (\S+)\.", out)[1]) < 1e-4


def test_the_report_is_saved_and_never_replaced_unasked(compare, tmp_path):
    folder = tmp_path / "report"
    how = ("--examples", 4, "--batch-size", 2, "--max-length", 12)
    code, out, _ = compare(*how, "--arms", "packed-sdpa", "autopack", "--json", "--out", folder)
    report = json.loads(out)
    assert (code, report["format"], report["verdict"]["agree"]) == (0, 1, True)
    assert report == json.loads((folder / "report.json").read_text())
    assert (folder / "report.png").read_bytes().startswith(b"\x89PNG")
    assert "| packed, varattn | 43 |" in (folder / "report.md").read_text()  # 7, 12, 12 and 12
    assert [x["slots"] for x in report["arms"].values()] == [48, 43, 43, 43]
    assert (report["data"]["held_out"], report["data"]["tokens"]) == (7, 43)
    assert all(x["peak_bytes"] and x["held_out_loss"] for x in report["arms"].values())

    code, _, err = compare("--out", folder)
    assert (code, "exists already" in err) == (2, True)
    assert report == json.loads((folder / "report.json").read_text())
    assert compare("--out", folder, "--overwrite")[0] == 0
    assert report != json.loads((folder / "report.json").read_text())


@pytest.mark.parametrize(
    "how", [("--lora", 2), ("--dtype", "bfloat16"), ("--dtype", "float16", "--lora", 2)], ids=str
)
def test_options_change_the_run_and_the_arms_still_agree(compare, how):
    plain, changed = (json.loads(compare("--steps", 3, "--json", *x)[1]) for x in ((), how))
    assert changed["verdict"]["agree"]
    assert changed["arms"]["padded"]["losses"] != plain["arms"]["padded"]["losses"]


def test_more_steps_than_examples_go_round_again(compare):
    report = json.loads(compare("--examples", 4, "--steps", 5, "--json")[1])
    losses = report["arms"]["varattn"]["losses"]
    assert (len(losses), losses) == (5, sorted(losses, reverse=True))


def test_control_documents_that_leak_make_the_curves_disagree(compare, monkeypatch):
    monkeypatch.setattr(plan, "Cuts", lambda *cuts: Cuts(*(cu[[0, -1]] for cu in cuts)))
    code, out, _ = compare()
    assert (code, "DISAGREE" in out) == (1, True)


def test_an_arm_that_fails_or_is_killed(compare, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "padded", mock.Mock(side_effect=MemoryError("no room")))
    code, out, _ = compare("--out", tmp_path / "report")
    assert (code, "padded failed: MemoryError" in out, "packed, varattn" in out) == (1, True, True)
    monkeypatch.setattr(arms.subprocess, "run", lambda *_, **__: mock.Mock(returncode=-9))
    assert "out of memory" in arms.run_arm("padded", arms.Job(None, "", 0, 0, 0, [], []))["error"]


def test_mistakes_get_one_line(compare, command, tmp_path, monkeypatch):
    def told(run, *arguments):
        code, _, err = run(*arguments)
        assert code == 2
        return err.splitlines()[-1]

    monkeypatch.setitem(sys.modules, "flash_attn", None)
    (tmp_path / "ids.jsonl").write_text('{"input_ids": [1, 64]}')
    assert "No such file" in told(command, "compare", "--data", tmp_path / "none")
    assert "cannot use the tokenizer" in told(command, "compare", "--model", tmp_path)
    assert "are for --data" in told(command, "compare", "--columns", "a")
    assert "needs flash_attn" in told(compare, "--arms", "flash-attn")
    assert "token id 64" in told(compare, "--data", tmp_path / "ids.jsonl")
    assert "not finite" in told(compare, "--learning-rate", 1e38)
    bloom = transformers.BloomConfig(vocab_size=64, hidden_size=8, n_layer=1, n_head=1)
    transformers.BloomForCausalLM(bloom).save_pretrained(tmp_path / "model")
    assert "attention code of its own" in told(compare)
    with pytest.raises(SystemExit):
        compare("--batch-size", 0)


def test_names_stay_text(compare, tmp_path):
    name = str(tmp_path / "ft_${lr}_${seed}_*[a](b)<i>|\x1b[2J")
    out = compare(
        "--model", save_with_tokenizer(Path(name)), "--steps", 1, "--out", tmp_path / "r"
    )[1]
    assert ("\x1b" in out, "ft_${lr}_${seed}_*[a](b)<i>|\\x1b[2J" in out) == (False, True)
    page = markdown_it.MarkdownIt().render((tmp_path / "r" / "report.md").read_text())
    assert "ft_${lr}_${seed}_*[a](b)&lt;i&gt;|\\x1b[2J" in page
    assert json.loads((tmp_path / "r" / "report.json").read_text())["settings"]["model"] == name
    assert (tmp_path / "r" / "report.png").read_bytes().startswith(b"\x89PNG")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_full_disk_leaves_the_old_report_whole(compare, tmp_path):
    compare("--steps", 1, "--out", tmp_path / "r")
    before, limits = contents(tmp_path / "r"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))  # the plot alone is larger
    try:
        code, out, err = compare("--steps", 2, "--out", tmp_path / "r", "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (code, "The curves agree" in out, contents(tmp_path / "r")) == (2, True, before)
    assert err.splitlines()[-1] == f"varattn: error: cannot write in {tmp_path}/r: File too large"


@pytest.mark.parametrize(
    ("broken", "error", "kept"),
    [("_plot", ValueError, {"md", "json"}), ("text", BrokenPipeError, {"md", "json", "png"})],
)
def test_the_figures_outlive_a_plot_or_a_pipe_that_breaks(compare, tmp_path, broken, error, kept):
    with mock.patch.object(module.reporting, broken, side_effect=error):
        code = compare("--steps", 1, "--out", tmp_path / "r")[0]
    assert (code, set(contents(tmp_path / "r"))) == (2, {f"report.{x}" for x in kept})


def test_sigterm_ends_the_training_and_removes_its_files(tmp_path):
    command = [sys.executable, "-m", "varattn", "compare", "--steps", "600", "--max-length", "8"]
    how = {"env": os.environ | {"TMPDIR": str(tmp_path)}, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **how) as process:
        assert any("steps of varattn" in line for line in process.stderr)
        assert len(list(tmp_path.glob("*/job.json"))) == 1
        process.terminate()
        assert (process.wait(), list(tmp_path.glob("*/job.json"))) == (143, [])
        with pytest.raises(ProcessLookupError):  # nothing is left in its group
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "arguments",
    [
        *(("bench", "--lengths", x) for x in ("100000000", "9" * 5000, "a" * 300)),
        ("bench", "--heads", "1000000000"),
        ("bench", "--lengths", "4", "--out", "a" * 300),
        *(("profile", "a" * 300 + x) for x in ("", ".csv", ".parquet")),
        ("profile", "a.csv", "--plot", "a" * 300 + ".png"),
        *(("compare", option, "a" * 300) for option in ("--data", "--out", "--model")),
        ("compare", "--steps", 10**12),
    ],
    ids=lambda x: " ".join(str(word)[:12] for word in x),
)
def test_what_is_far_too_large_gets_one_line(command, arguments):
    code, out, err = command(*arguments)
    assert (code, out, err.count("\n"), err.startswith("varattn: error: ")) == (2, "", 1, True), err
