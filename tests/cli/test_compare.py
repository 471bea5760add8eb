"""`varattn compare`."""

import json
import re
import sys
from unittest import mock

import pytest
import transformers

from tests.models import exercises, save_with_tokenizer
from varattn.cli import compare as module
from varattn.cli.compare import arms, training
from varattn.hf import plan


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
    how = ("--examples", 4, "--batch-size", 2, "--max-length", 12, "--arms", "packed-sdpa")
    code, out, _ = compare(*how, "--json", "--out", folder)
    report = json.loads(out)
    assert (code, report["format"], report["verdict"]["agree"]) == (0, 1, True)
    assert report == json.loads((folder / "report.json").read_text())
    assert (folder / "report.png").read_bytes().startswith(b"\x89PNG")
    assert "| packed, varattn | 43 |" in (folder / "report.md").read_text()  # 7, 12, 12 and 12
    assert [x["slots"] for x in report["arms"].values()] == [48, 43, 43]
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
    monkeypatch.setattr(plan, "with_row_starts", lambda cu, *_: cu[[0, -1]])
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
