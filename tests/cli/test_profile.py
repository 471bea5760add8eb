"""`varattn profile`."""

import json

import numpy as np
import pytest

from tests.models import save_with_tokenizer
from varattn.cli.batching import costs
from varattn.cli.workloads import draw_lengths


@pytest.fixture
def profile(command, tmp_path):
    def run(lengths, *arguments):
        rows = (json.dumps({"input_ids": [1] * n}) for n in lengths)
        (tmp_path / "a.jsonl").write_text("\n".join(rows))
        return command("profile", tmp_path / "a.jsonl", *arguments)

    return run


def test_every_figure_on_five_examples(profile):
    code, out, _ = profile([2, 14, 3, 7, 5], "--batch-size", 2, "--max-length", 10, "--json")
    report = json.loads(out)
    assert (code, report["tokens"], report["cut"]) == (0, 27, {"examples": 1, "tokens": 4})
    assert report["histogram"] == [[2, 3, 2], [4, 7, 2], [8, 15, 1]]
    ways = report["strategies"]
    assert {name: (x["slots"], x["steps"]) for name, x in ways.items() if "group" not in name} == {
        "pad_to_max_length": (50, 3),
        "pad_to_longest": (20 + 14 + 5, 3),
        "flattening": (27, 3),
        "bfd_packing": (30, 2),  # 10, 7 + 3, 5 + 2
    }
    assert ways["flattening"]["speed_up_bound"] == 39 / 27
    assert ways["pad_to_longest"]["padded_over_real"] == 34 / 22  # over the whole batches
    assert (
        ways["bfd_packing"]["examples_a_step"],
        ways["pad_to_max_length"]["wasted_share"],
    ) == pytest.approx((2.5, 0.46))


def test_packing_and_grouping_as_the_libraries_do_them():
    import datasets
    import torch
    import trl
    from transformers.trainer_pt_utils import get_length_grouped_indices

    lengths = np.minimum(draw_lengths("p3", 2400), 1024)
    found = costs(lengths, 8, 1024)
    rows = datasets.Dataset.from_dict({"input_ids": [[1] * n for n in lengths]})
    assert found["bfd_packing"].slots == 1024 * len(trl.pack_dataset(rows, 1024, "bfd"))
    order = get_length_grouped_indices(lengths.tolist(), 8, generator=torch.manual_seed(0))
    grouped = costs(lengths[order], 8, 1024)["pad_to_longest"].slots
    assert found["length_grouping"].slots == pytest.approx(grouped, rel=0.02)


@pytest.mark.parametrize(
    ("lengths", "batch", "words"),
    [
        ([5, 90, 7, 30], 4, 'attn_implementation="varattn"'),
        ([50, 52, 51, 49], 4, "Packing is not worth it"),
        ([5, 90], 1, "One example a step"),
    ],
)
def test_the_recommendation(profile, lengths, batch, words):
    assert words in " ".join(profile(lengths, "--batch-size", batch)[1].split())


def test_the_plot_replaces_nothing_unasked(profile, tmp_path):
    path = tmp_path / "plots" / "a.png"
    assert profile([4, 4], "--plot", path)[0] == 0
    first = path.read_bytes()
    assert first.startswith(b"\x89PNG")
    assert (profile([4, 9], "--plot", path)[0], path.read_bytes()) == (2, first)
    assert profile([4, 9], "--plot", path, "--overwrite")[0] == 0
    assert path.read_bytes() != first


def test_text_needs_a_tokenizer_and_gets_its_end_token(command, tmp_path):
    (tmp_path / "a.csv").write_text("text\nabc\nd\n")
    assert "needs --tokenizer" in command("profile", tmp_path / "a.csv")[2]
    how = ("--tokenizer", save_with_tokenizer(tmp_path / "model"))
    assert "2 examples, 6 tokens" in command("profile", tmp_path / "a.csv", *how)[1]
