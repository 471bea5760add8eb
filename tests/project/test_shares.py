"""Every case runs under some commit."""

from types import SimpleNamespace

from tests import sample


def item(name):
    return SimpleNamespace(nodeid=name, get_closest_marker=lambda _: None)


def test_the_slow_cases_are_dealt_evenly_and_the_others_always_run():
    slow = [item(f"test_cases.py::test_table[triton-{n}]") for n in range(3 * sample.SHARES)]
    items, shares = zip(
        *sample.dealt([item("test_cases.py::test_table[cpu-0]"), *slow]), strict=True
    )
    assert list(items) == slow
    assert sorted(shares) == sorted(sample.share_of(f"6065a{n:02x}") for n in range(len(slow)))
