"""The manual's examples run, and its links lead somewhere."""

import functools
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import datasets
import pytest
import torch

from tests import ROOT
from tests.models import exercises, save_with_tokenizer, tiny
from varattn.backends.launch import Launch
from varattn.cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", ["api.md", "autopack.md", "caches.md", "flash-attn.md", "transformers.md"]
)
def test_examples(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    assert examples
    for example in examples:
        exec(example, {})


@pytest.fixture
def recipes(tmp_path, monkeypatch):
    """A folder in which the recipes' model and data are tiny, and need no network."""
    monkeypatch.chdir(tmp_path)
    save_with_tokenizer(tmp_path / "HuggingFaceTB" / "SmolLM2-135M")
    Path("data").mkdir()
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    Path("data/train.jsonl").write_text("".join(json.dumps(x) + "\n" for x in exercises(8)))
    return (ROOT / "docs" / "recipes.md").read_text()


def test_recipes_in_python(recipes, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    start, *others = re.findall(r"```python\n(.*?)```", recipes, re.S)
    assert len(others) >= 5
    for recipe in others:
        with mock.patch.object(Launch, "forward", autospec=True, side_effect=Launch.forward) as spy:
            exec(start + recipe, {})
        assert spy.called, recipe


def test_the_readmes_example(recipes):
    """Its token ids are SmolLM2's, so the tiny model gets as many."""
    tiny("llama", vocab_size=49152).save_pretrained("HuggingFaceTB/SmolLM2-135M")
    exec("".join(re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.S)), names := {})
    model, eager = names["model"], tiny("llama", vocab_size=49152).cpu()
    examples = [torch.tensor([ids]) for ids in ([504, 2644, 2643], [28120, 905])]
    sum(eager(ids, labels=ids, num_items_in_batch=3).loss for ids in examples).backward()
    torch.testing.assert_close(*([x.grad for x in one.parameters()] for one in (model, eager)))


def test_every_command_in_the_manual_parses(monkeypatch):
    for name in ("doctor", "profile", "compare", "bench"):
        monkeypatch.setattr(f"varattn.cli.{name}.run", lambda options, name=name: name)
    lines = [x for page in PAGES for x in re.findall(r"^varattn \w+.*", shell_of(page), re.M)]
    assert {main(shlex.split(x, comments=True)[1:]) for x in lines} == {
        "doctor",
        "profile",
        "compare",
        "bench",
    }


def shell_of(page):
    return "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)).replace("\\\n", "")


def test_recipes_in_a_shell(recipes):
    (command,) = re.findall(r"```sh\n(trl .*?)```", recipes, re.S)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert Path("tuned/model.safetensors").exists()


def test_the_recipe_for_context_parallelism(tmp_path):
    page = ROOT / "docs" / "parallel.md"
    (script,) = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    (tmp_path / "train.py").write_text(script)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        torchrun + shlex.split(shell_of(page))[1:],
        cwd=tmp_path,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr

    exec(script.partition("device = ")[0], names := {})  # the model, with sdpa, and the examples
    model, rows = names["model"], [torch.tensor([x["input_ids"]]) for x in names["examples"]]
    optimizer, want = torch.optim.AdamW(model.parameters(), lr=0.003), []
    for _ in range(4):
        scored = sum(row.numel() - 1 for row in rows)
        loss = sum(model(row, labels=row, num_items_in_batch=scored).loss for row in rows)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        want.append(loss.item())
    got = list(map(float, re.findall(r"^loss (.*)", done.stdout, re.M)))
    assert got == pytest.approx(want, abs=1e-5)
    assert want[-1] < want[0] - 0.1


def test_links():
    links = [(page, x) for page in PAGES for x in re.findall(r"\]\(([\w./-]+)", page.read_text())]
    assert links
    assert [target for page, target in links if not (page.parent / target).exists()] == []
