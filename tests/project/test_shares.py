"""Every case runs under some commit."""

from types import SimpleNamespace

import pytest

from tests import sample


def item(name):
    return SimpleNamespace(nodeid=name, get_closest_marker=lambda _: "large_heads" in name)


@pytest.mark.parametrize(
    ("function", "each"),
    [("test_cases.py::test_table", 12), ("test_large_heads.py::test_on_a_gpu", 3)],
)
def test_the_slow_cases_are_dealt_evenly_and_the_others_always_run(function, each):
    slow = [item(f"{function}[triton-{n}]") for n in range(60)]
    dealt = list(sample.dealt([item("test_cases.py::test_table[cpu-0]"), *slow]))
    assert [x for x, shares in dealt if shares] == slow
    commits = [sample.share_of(f"6065a{n:02x}") for n in range(sample.SHARES)]
    assert sorted(n for _, shares in dealt for n in shares) == sorted(commits * each)
