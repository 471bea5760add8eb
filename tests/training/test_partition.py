"""`partition`."""

import itertools
import random

import numpy as np
import pytest
import torch

from varattn import partition
from varattn.cli.workloads import draw_lengths
from varattn.training.partition import cost


def cases(count, most):
    rng = random.Random(0)
    for _ in range(count):
        lengths = [int(rng.lognormvariate(2, 1.2)) for _ in range(rng.randrange(most))]
        yield lengths, rng.randint(1, 5), rng.choice([None, 1, 12, 30, 100])


def every_pass(dealt):
    return [indices for passes in dealt for indices in passes]


def test_each_example_is_dealt_once_within_the_budget():
    for lengths, ranks, limit in cases(500, 90):
        dealt = partition(lengths, ranks=ranks, max_tokens=limit)
        passes = every_pass(dealt)
        assert sorted(itertools.chain(*passes)) == list(range(len(lengths)))
        assert [len(x) for x in dealt] == [len(dealt[0]) if limit else 1] * ranks
        assert all(passes) or all(len(x) <= 1 for x in passes)
        assert not limit or all(len(x) == 1 or sum(lengths[n] for n in x) <= limit for x in passes)


def fewest_bins(lengths, limit, bins=()):
    if not lengths:
        return len(bins)
    first, *rest = lengths
    shared = [(*bins[:n], x + first, *bins[n + 1 :]) for n, x in enumerate(bins)]
    fitting = [x for n, x in enumerate(shared) if x[n] <= limit]
    return min(fewest_bins(rest, limit, x) for x in [*fitting, (*bins, first)])


def test_no_deal_has_fewer_passes():
    first_fit_fails = ([4, 4, 3, 3, 3, 3], 2, 10)
    for lengths, ranks, limit in (first_fit_fails, *cases(200, 9)):
        if limit and lengths:
            want = -(-fewest_bins(lengths, limit) // ranks)
            assert len(partition(lengths, ranks=ranks, max_tokens=limit)[0]) == want


@pytest.mark.parametrize("budget", [False, True], ids=["one pass", "several"])
def test_eight_ranks_wait_little_in_any_pass(budget):
    spent = least = 0
    for lengths in np.reshape(draw_lengths("p3", 20 * 128), (20, 128)).tolist():
        limit = int(np.reshape(lengths, (-1, 4)).sum(1).max()) if budget else None
        dealt = partition(lengths, ranks=8, max_tokens=limit)
        spent += np.max([[sum(cost(lengths[n]) for n in x) for x in y] for y in dealt], 0).sum()
        least += max(sum(map(cost, lengths)) / 8, cost(max(lengths)))
    assert least <= spent <= 1.05 * least


def test_a_long_example_costs_more_than_its_tokens():
    dealt = partition([32_000] + [1_000] * 64, ranks=2)
    assert sorted(len(passes[0]) for passes in dealt) == [1, 64]


def test_groups_share_a_pass_if_they_fit_one():
    rng = random.Random(0)
    for lengths, ranks, limit in cases(300, 60):
        keys = [rng.choice([*range(9), "a", None]) for _ in lengths]
        passes = every_pass(partition(lengths, ranks=ranks, max_tokens=limit, groups=keys))
        assert sorted(itertools.chain(*passes)) == list(range(len(lengths)))
        assert not limit or all(len(x) == 1 or sum(lengths[n] for n in x) <= limit for x in passes)
        for key in set(keys):
            members = {n for n, x in enumerate(keys) if x == key}
            if not limit or sum(lengths[n] for n in members) <= limit:
                assert any(members <= set(x) for x in passes)


def test_the_deal_is_the_same_for_any_kind_of_sequence():
    lengths, groups = [9, 2, 7, 4, 4, 30, 1], [0, 1, 2, 3, 1, 4, 2]
    for kind in (list, iter, np.array, torch.tensor, lambda x: list(torch.tensor(x))):
        dealt = partition(kind(lengths), ranks=2, max_tokens=16, groups=kind(groups))
        assert dealt == [[[5], [3]], [[0, 1, 4], [2, 6]]]


@pytest.mark.parametrize(
    ("lengths", "how", "error", "words"),
    [
        ([3, -1], {}, ValueError, "an entry of lengths is -1"),
        ([3, 2.5], {}, TypeError, "an entry of lengths"),
        ([[3, 2]], {}, TypeError, "an entry of lengths"),
        (7, {}, TypeError, "lengths is a int"),
        ({3: 4}, {}, TypeError, "lengths is a dict"),
        ([3], {"ranks": 0}, ValueError, "ranks is 0"),
        ([3], {"max_tokens": 0}, ValueError, "max_tokens is 0"),
        ([3], {"max_tokens": True}, TypeError, "max_tokens"),
        ([3], {"groups": [1, 2]}, ValueError, "groups has 2 entries"),
        ([3], {"groups": [[1]]}, TypeError, "hashable"),
    ],
)
def test_bad_input(lengths, how, error, words):
    with pytest.raises(error, match=words):
        partition(lengths, **how)
