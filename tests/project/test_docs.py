"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys

import pytest
import torch

import varattn
from tests import ROOT
from tests.models import assert_close, examples, tiny, with_labels
from varattn.cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["api.md", "caches.md", "flash-attn.md", "transformers.md"])
def test_examples(page):
    blocks = python_of(ROOT / "docs" / page)
    assert blocks
    for block in blocks:
        exec(block, {})


def test_the_readmes_example(recipes):
    (example,), batch = python_of(PAGES[0]), with_labels(examples([3, 9]))
    exec(example, names := {})
    assert_close(names["model"](**batch).loss, tiny("llama")(**batch).loss)
    assert varattn.stats(names["model"]).tokens == 12


@pytest.mark.filterwarnings("error:varattn")
def test_each_step_of_the_guide_keeps_the_padded_scripts_weights(recipes):
    script, *steps = python_of(ROOT / "docs" / "guide.md")
    script = script.replace("bf16=False", "bf16=False, optim='sgd', learning_rate=0.1")
    start = script.rstrip().rpartition("\n")[0]
    exec(script, padded := {})
    assert len(steps) == 2
    for step in steps:
        exec(f"{start}\n{step}", names := {})
        torch.testing.assert_close(names["model"].state_dict(), padded["model"].state_dict())
        assert 0 < (counts := varattn.stats(names["model"])).tokens < counts.slots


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


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) < 13_000
