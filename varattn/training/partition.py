"""Deals a step's examples to ranks and passes, from their lengths alone.

All of the arithmetic is on integers, so every machine finds the same deal.
"""

import bisect
import heapq
import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from varattn.plan.checks import require_integer

# The length at which attention costs as much as the other layers, in a model of about 1B weights.
_CROSSOVER = 16_384
# The search for fewer passes takes exponential time, so it gives up after a few milliseconds.
_MOST_SEARCHED, _MOST_TRIES = 64, 4_000


class Item(NamedTuple):
    """An example, or a group of them, that goes into a pass whole."""

    tokens: int
    cost: int
    members: tuple[int, ...]


Bin = list[Item]  # what one rank computes in one pass


def partition(
    lengths: Iterable[int],
    *,
    ranks: int = 1,
    max_tokens: int | None = None,
    groups: Iterable[Hashable] | None = None,
) -> list[list[list[int]]]:
    """Deal examples to ranks and passes, so that in each pass all ranks have equal work.

    Returns indices into `lengths`, as `result[rank][pass]`. Every rank gets the same number of
    passes. A pass is empty only if there are too few examples, or groups, to fill it.

    The number of passes is the fewest that a quick search finds. No method finds the very fewest
    quickly for every large input.

    Args:
        lengths: Each example's number of tokens.
        ranks: The number of data-parallel processes.
        max_tokens: The most tokens in a pass. A longer example gets a pass to itself. With None,
            each rank gets one pass.
        groups: A key for each example. Those with equal keys share a pass, if they fit one.
    """
    sizes = [at_least(0, "an entry of lengths", x) for x in _listed("lengths", lengths)]
    ranks = at_least(1, "ranks", ranks)
    limit = sum(sizes) if max_tokens is None else at_least(1, "max_tokens", max_tokens)
    items = [Item(n, cost(n), (index,)) for index, n in enumerate(sizes)]
    if groups is not None:
        items = _grouped(items, _listed("groups", groups), limit)
    return deal(items, ranks, limit)


def at_least(least: int, name: str, value: Any) -> int:
    if (number := require_integer(name, value)) < least:
        raise ValueError(f"{name} is {number}; it must be at least {least}")
    return number


def cost(tokens: int) -> int:
    return tokens * (_CROSSOVER + tokens)


def _listed(name: str, values: Any) -> list[Any]:
    """Of Python's own numbers, since a tensor's hash is its address."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, (str, bytes, dict, set)) or not isinstance(values, Iterable):
        raise TypeError(f"{name} is a {type(values).__name__}; it must have an entry an example")
    return [x.tolist() if hasattr(x, "tolist") else x for x in values]


def _grouped(items: list[Item], keys: list[Any], limit: int) -> list[Item]:
    if len(keys) != len(items):
        raise ValueError(f"groups has {len(keys)} entries; it needs {len(items)}, as lengths has")
    groups: dict[Any, Bin] = {}
    for key, item in zip(keys, items, strict=True):
        if not isinstance(key, Hashable):
            raise TypeError(f"groups has a {type(key).__name__}; its entries must be hashable")
        groups.setdefault(key, []).append(item)
    parts = (part for group in groups.values() for part in first_fit(group, limit))
    return [Item(_tokens(part), _cost(part), tuple(_members(part))) for part in parts]


def deal(items: list[Item], ranks: int, limit: int) -> list[list[list[int]]]:
    """The members that each rank gets in each pass, within `limit` tokens."""
    bins = _fewest_bins(items, ranks, limit) if _tokens(items) > limit else [items]
    count = -(-len(bins) // ranks)
    passes = _evenly(items, ranks, count, limit) or _spread(bins, ranks, count)
    dealt: list[list[list[int]]] = [[] for _ in range(ranks)]
    totals = [0] * ranks
    for one_pass in passes:
        _level(one_pass, limit)
        # DDP waits only at the step's end, so the least busy rank takes the costliest bin.
        least_busy = sorted(range(ranks), key=totals.__getitem__)
        for rank, part in zip(least_busy, sorted(one_pass, key=_cost, reverse=True), strict=True):
            dealt[rank].append(_members(part))
            totals[rank] += _cost(part)
    return dealt


def _tokens(part: Bin) -> int:
    return sum([x.tokens for x in part])


def _cost(part: Bin) -> int:
    return sum([x.cost for x in part])


def _members(part: Bin) -> list[int]:
    return sorted([index for x in part for index in x.members])


class _Pool:
    """Items that wait for a bin, by their length. Taking one is quick however many there are."""

    def __init__(self, items: list[Item]) -> None:
        self._stacks: dict[int, list[Item]] = {}
        for item in items:
            self._stacks.setdefault(item.tokens, []).append(item)
        self.lengths, self.count = sorted(self._stacks), len(items)

    def take(self, room: float = math.inf) -> Item | None:
        """The longest that fits."""
        if (at := bisect.bisect_right(self.lengths, room) - 1) < 0:
            return None
        stack = self._stacks[self.lengths[at]]
        if len(stack) == 1:
            del self.lengths[at]
        self.count -= 1
        return stack.pop()


def first_fit(items: list[Item], limit: int) -> list[Bin]:
    """Fill one bin after another, each time with the longest item that fits."""
    left, bins = _Pool(items), []
    while first := left.take():
        bins.append([first])
        room = limit - first.tokens
        while item := left.take(room):
            room -= item.tokens
            bins[-1].append(item)
    return bins


def _fewest_bins(items: list[Item], ranks: int, limit: int) -> list[Bin]:
    bins, fitting = first_fit(items, limit), [x for x in items if x.tokens <= limit]
    alone = [[x] for x in items if x.tokens > limit]
    while 0 < len(fitting) <= _MOST_SEARCHED:
        one_pass_fewer = (len(bins) - 1) // ranks * ranks
        if not (found := _search(sorted(fitting), one_pass_fewer - len(alone), limit)):
            break
        bins = alone + found
    return bins


def _search(items: list[Item], count: int, limit: int) -> list[Bin] | None:
    """Look for a way to fit the sorted items into so many bins, by backtracking."""
    bins: list[Bin] = [[] for _ in range(count)]
    rooms, spare, tries = [limit] * count, count * limit - _tokens(items), iter(range(_MOST_TRIES))

    def place(left: int) -> bool:
        if not left:
            return True
        wasted = sum(room for room in rooms if room < items[0].tokens)
        if wasted > spare or next(tries, None) is None:
            return False
        item = items[left - 1]
        for room in sorted({x for x in rooms if x >= item.tokens}):
            at = rooms.index(room)
            rooms[at] -= item.tokens
            bins[at].append(item)
            if place(left - 1):
                return True
            rooms[at] += bins[at].pop().tokens
        return False

    return list(filter(None, bins)) if place(len(items)) else None


def _evenly(items: list[Item], ranks: int, count: int, limit: int) -> list[list[Bin]] | None:
    """Fill each pass to one level on all ranks. None if that leaves items over."""
    left, total, passes = _Pool(items), _cost(items), []
    for later in reversed(range(count)):
        bins = [[first] if (first := left.take()) else [] for _ in range(ranks)]
        # The others wait for the costliest item anyway, so they may as well do as much.
        level = max(-(-total // (ranks * (later + 1))), _cost(bins[0]))
        unfilled = sorted((_cost(x), _tokens(x), n) for n, x in enumerate(bins))  # a heap
        while unfilled and left.count > later * ranks:  # each later bin needs one
            load, tokens, n = unfilled[0]
            room = min(limit - tokens, _length_at(level - load)) if later else limit - tokens
            if item := left.take(room):
                bins[n].append(item)
                heapq.heapreplace(unfilled, (load + item.cost, tokens + item.tokens, n))
            else:
                heapq.heappop(unfilled)
        passes.append(bins)
        total -= sum(map(_cost, bins))
    return None if left.count else passes


def _length_at(price: int) -> int:
    """The inverse of `cost`, rounded down."""
    return (math.isqrt(_CROSSOVER**2 + 4 * max(price, 0)) - _CROSSOVER) // 2


def _spread(bins: list[Bin], ranks: int, count: int) -> list[list[Bin]]:
    """The same bins as passes. An item goes from a shared bin into each that is missing."""
    for part in list(bins):
        while len(part) > 1 and len(bins) < ranks * count:
            bins.append([part.pop()])
    bins = sorted(bins, key=_cost, reverse=True) + [[] for _ in range(ranks * count - len(bins))]
    return [bins[n : n + ranks] for n in range(0, len(bins), ranks)]


def _level(bins: list[Bin], limit: int) -> None:
    """Lighten a pass's costliest bin by trades with the others, while that gains enough."""
    loads = list(map(_cost, bins))
    for _ in range(8 * len(bins)):
        *others, top = sorted(range(len(bins)), key=loads.__getitem__)
        worth_trying = (n for n in others if 200 * (loads[top] - loads[n]) > loads[top])
        other = next((n for n in worth_trying if _trade(bins[top], bins[n], limit)), None)
        if other is None:
            return
        loads[top], loads[other] = _cost(bins[top]), _cost(bins[other])


def _trade(heavy: Bin, light: Bin, limit: int) -> bool:
    """Move or swap the items that come nearest to evening the two bins, if any help."""
    if len(heavy) < 2:
        return False
    gap, room = _cost(heavy) - _cost(light), limit - _tokens(light)
    offers = sorted([Item(0, 0, ()), *light], key=lambda x: x.cost)  # the first is for a move
    costs, best, trade = [x.cost for x in offers], gap, None
    for given in heavy:
        at = bisect.bisect_left(costs, given.cost - gap // 2)
        for taken in offers[max(at - 1, 0) : at + 1]:
            new_gap = abs(gap - 2 * (given.cost - taken.cost))
            if new_gap < best and 0 <= given.tokens - taken.tokens <= room:
                best, trade = new_gap, (given, taken)
    if trade is not None:
        light.append(heavy.pop(heavy.index(trade[0])))
        heavy += [light.pop(light.index(trade[1]))] if trade[1].members else []
    return trade is not None
