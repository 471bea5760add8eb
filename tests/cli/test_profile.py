"""`varattn profile`."""

import json

import numpy as np
import pytest

from tests.models import save_with_tokenizer
from varattn.cli.batching import costs
from varattn.cli.workloads import draw_lengths
from varattn.training.partition import cost


@pytest.fixture
def profile(command, tmp_path):
    def run(lengths, *arguments):
        rows = (json.dumps({"input_ids": [i] * n}) for i, n in enumerate(lengths))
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


def test_shared_prefixes_of_grouped_rows(command, tmp_path):
    rows = [[prompt] * 30 + [end] * end for prompt in (1, 2) for end in (3, 4, 5)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"input_ids": x}) for x in rows))
    how = ("profile", tmp_path / "a.jsonl", "--batch-size", 4, "--max-length", 34)
    report = json.loads(command(*how, "--json")[1])
    distinct = (30 + 3 + 4 + 4) + 33 + (30 + 4 + 4)
    assert report["sharing"] == {
        "examples_a_step": 4,
        "padded_slots": 6 * 34,
        "distinct_tokens": distinct,
        "repeated_tokens": 3 * 30,
        "speed_up_bound": 6 * 34 / distinct,
    }
    assert all(words in command(*how)[1] for words in ("45% of the tokens", "varattn.autopack("))


def test_a_step_of_preferences_has_both_answers_of_each_row(command, tmp_path):
    rows = [{"prompt": x * 20, "chosen": "a", "rejected": "bb"} for x in "xyz"]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    how = ("--tokenizer", save_with_tokenizer(tmp_path / "model"), "--batch-size", 1, "--json")
    sharing = json.loads(command("profile", tmp_path / "a.json", *how)[1])["sharing"]
    assert (sharing["examples_a_step"], sharing["repeated_tokens"]) == (2, 60)


def test_lengths_alone_say_nothing_of_prefixes(command, tmp_path):
    (tmp_path / "a.csv").write_text("n\n40\n40\n")
    out = command("profile", tmp_path / "a.csv", "--columns", "n", "--json")[1]
    assert json.loads(out)["sharing"] is None


def test_waiting_where_one_example_is_as_long_as_the_rest(profile):
    how = ([30, 10, 10, 10], "--batch-size", 2, "--ranks", 2)
    ways = json.loads(profile(*how, "--json")[1])["balance"]["strategies"]
    got = {name: [*x["ddp"].values()] for name, x in ways.items()}
    want = {"padded": [2, 1 / 3], "packed": [4 / 3, 1 / 4]}
    want |= {"batch_rebalance": [1, 0], "balance": [1, 0]}
    assert got == {name: pytest.approx(x, abs=2e-3) for name, x in want.items()}
    assert "1.33 times (FSDP: 1.33) as fast as packing alone" in " ".join(profile(*how)[1].split())
    assert "balance" not in json.loads(profile(*how[:3], "--json")[1])


def test_waiting_with_batch_rebalance_is_that_of_its_sampler(profile):
    from transformers.trainer_pt_utils import BatchRebalanceSampler

    lengths = [min(int(x), 512) for x in draw_lengths("p3", 24)]
    out = profile(lengths, "--batch-size", 4, "--ranks", 3, "--accumulation", 2, "--json")[1]
    samplers = [BatchRebalanceSampler(lengths, 24, 3, 2, rank=rank) for rank in range(3)]
    passes = np.array([[len(x) * cost(max(lengths[n] for n in x)) for x in y] for y in samplers])
    want = np.array([passes.sum(1).max(), passes.max(0).sum()]) * 3 / sum(map(cost, lengths))
    ways = json.loads(out)["balance"]["strategies"]
    assert [x["time_over_ideal"] for x in ways["batch_rebalance"].values()] == pytest.approx(want)
    assert ways["packed"]["fsdp"]["waiting_share"] > ways["packed"]["ddp"]["waiting_share"]


def test_a_pair_stays_on_one_rank(command, tmp_path):
    rows = [{"chosen": "a" * n, "rejected": "b" * n} for n in (29, 9)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    how = ("--tokenizer", save_with_tokenizer(tmp_path / "model"), "--batch-size", 1, "--json")
    ways = json.loads(command("profile", tmp_path / "a.json", *how, "--ranks", 2)[1])["balance"]
    assert ways["strategies"]["balance"]["ddp"]["time_over_ideal"] == pytest.approx(1.5, 0.01)


def test_a_step_that_is_too_large_to_simulate(profile):
    code, _, error = profile([3], "--ranks", 64, "--accumulation", 32)
    assert (code, "at most 1,024" in error) == (2, True)
