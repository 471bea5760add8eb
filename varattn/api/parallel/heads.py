"""Which heads each rank attends with."""

from typing import NamedTuple


class Heads(NamedTuple):
    """Consecutive query heads, and the key heads that they read."""

    queries: range
    keys: range


def shares(heads: int, kv_heads: int, ranks: int) -> list[Heads]:
    """Each rank's. They differ by at most one query head, and two may read the same key head."""
    cuts = [-(-heads * rank // ranks) for rank in range(ranks + 1)]
    return [_between(cuts[rank], cuts[rank + 1], heads // kv_heads) for rank in range(ranks)]


def calls(share: Heads, group_size: int) -> list[Heads]:
    """The share in parts that each suit a kernel, which gives every key head as many queries.

    These are the end of a group, whole groups, and the start of a group. Empty ones are left out.
    """
    first, end = share.queries.start, share.queries.stop
    whole_from = min(-(-first // group_size) * group_size, end)
    whole_to = max(end // group_size * group_size, whole_from)
    bounds = ((first, whole_from), (whole_from, whole_to), (whole_to, end))
    return [_between(start, stop, group_size) for start, stop in bounds if start < stop]


def _between(first: int, end: int, group_size: int) -> Heads:
    keys = range(first // group_size, -(-end // group_size)) if first < end else range(0)
    return Heads(range(first, end), keys)
