"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys

import pytest
import torch

from tests import ROOT
from tests.models import tiny
from varattn.cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", ["api.md", "autopack.md", "caches.md", "flash-attn.md", "transformers.md"]
)
def test_examples(page):
    examples = python_of(ROOT / "docs" / page)
    assert examples
    for example in examples:
        exec(example, {})


def test_the_readmes_example(recipes):
    """Its token ids are SmolLM2's, so the tiny model gets as many."""
    tiny("llama", vocab_size=49152).save_pretrained("HuggingFaceTB/SmolLM2-135M")
    exec("".join(python_of(PAGES[0])), names := {})
    model, eager = names["model"], tiny("llama", vocab_size=49152).cpu()
    examples = [torch.tensor([ids]) for ids in ([504, 2644, 2643], [28120, 905])]
    sum(eager(ids, labels=ids, num_items_in_batch=3).loss for ids in examples).backward()
    torch.testing.assert_close(*([x.grad for x in one.parameters()] for one in (model, eager)))


def test_every_command_in_the_manual_parses(monkeypatch):
    for name in ("doctor", "tune", "profile", "compare", "bench"):
        monkeypatch.setattr(f"varattn.cli.{name}.run", lambda options, name=name: name)
    lines = [x for page in PAGES for x in re.findall(r"^varattn \w+.*", shell_of(page), re.M)]
    assert {main(shlex.split(x, comments=True)[1:]) for x in lines} == {
        "doctor",
        "tune",
        "profile",
        "compare",
        "bench",
    }


def shell_of(page):
    return "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)).replace("\\\n", "")


def python_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


def under_torchrun(page, folder):
    """Runs the page's last script by its last command, and returns what it prints."""
    (folder / "train.py").write_text(python_of(page)[-1])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        torchrun + shlex.split(shell_of(page).splitlines()[-1])[1:],
        cwd=folder,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_recipe_for_balance(recipes):
    script, weights = python_of(ROOT / "docs" / "balance.md")[0], []
    for each in (script, script.replace("varattn.balance(trainer)", "trainer")):
        exec(each.replace("bf16=False", "bf16=False, optim='sgd', learning_rate=0.1"), names := {})
        weights.append(names["trainer"].model.state_dict())
    torch.testing.assert_close(*weights)


def test_the_recipe_for_partition(recipes, tmp_path):
    """Its last step has one example, for two ranks."""
    under_torchrun(page := ROOT / "docs" / "balance.md", tmp_path)
    exec(python_of(page)[-1].partition("cards = ")[0].replace('"varattn"', '"sdpa"'), names := {})
    model, rows = names["model"], [torch.tensor([x["input_ids"]]) for x in names["examples"]]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in (rows[:7], rows[7:]):
        scored = sum(row.numel() - 1 for row in step)
        sum(model(row, labels=row, num_items_in_batch=scored).loss for row in step).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(
        type(model).from_pretrained("tuned").state_dict(), model.state_dict()
    )


def test_the_recipe_for_context_parallelism(tmp_path):
    page = ROOT / "docs" / "parallel.md"
    (script,), printed = python_of(page), under_torchrun(page, tmp_path)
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
    got = list(map(float, re.findall(r"^loss (.*)", printed, re.M)))
    assert got == pytest.approx(want, abs=1e-5)
    assert want[-1] < want[0] - 0.1


def test_links():
    links = [(page, x) for page in PAGES for x in re.findall(r"\]\(([\w./-]+)", page.read_text())]
    assert links
    assert [target for page, target in links if not (page.parent / target).exists()] == []
