"""Decides which rank computes each of a step's examples, and in which pass.

Every rank has the sizes of all the examples, and works out the same deal.
"""

from collections.abc import Hashable
from typing import NamedTuple

from varattn.training.examples import Size
from varattn.training.losses import Loss, Over
from varattn.training.partition import Item, cost, deal, first_fit


class Summary(NamedTuple):
    """What the other ranks learn of a micro-batch."""

    sizes: list[Size]
    slots: int  # pads included
    has_pads: bool  # it is not flattened
    pads_are_free: bool  # a packed pass builds nothing large in the padded shape
    counted: float | None  # its num_items_in_batch
    divisor: int  # see `losses.divisor`


class Entry(NamedTuple):
    size: Size
    rank: int  # that drew it
    weight: float  # of its part of the loss, before the trainer takes a mean over a pass
    counted: float | None
    kind: Hashable  # a pass holds examples of one kind


class Budget(NamedTuple):
    """The most that a pass may hold."""

    tokens: int
    slots: int | None  # pads included; None where they take no memory
    # Where the head takes memory for labels alone: how many tokens a label adds, and their limit.
    label: int = 0
    with_labels: int = 0


def entries_of(everyone: list[list[Summary]], loss: Loss, may_move: bool) -> list[Entry]:
    """Each rank's examples in turn."""
    entries = []
    for rank, summaries in enumerate(everyone):
        for sizes, *_, counted, divisor in summaries:
            over_the_step = loss.over is Over.STEP
            count = counted if over_the_step and loss.by_label else loss.count(sizes)
            weight = 1 / (divisor * count) if count else 0.0
            # The trainer's loss on a pass is one number, so its examples must weigh alike.
            alike = None if loss.by_label else (weight, over_the_step and counted)
            kind = alike, None if may_move else rank
            entries += [Entry(x, rank, weight, counted, (kind, x.form)) for x in sizes]
    return entries


def tokens_in(sizes: list[Size]) -> int:
    """That a pass of these examples computes."""
    return sum(x.tokens for x in sizes) + sum(length for _, length in {x.prompt for x in sizes})


def slots_in(sizes: list[Size]) -> int:
    return len(sizes) * sum(map(max, zip(*(x.widths for x in sizes), strict=True)))


def passes_of(entries: list[Entry], ranks: int, budget: Budget) -> list[list[list[int]]]:
    """[rank][pass] -> indices into the entries. The ranks that drew a kind share it out."""
    sizes, kinds = [x.size for x in entries], dict[Hashable, list[int]]()
    for index, entry in enumerate(entries):
        kinds.setdefault(entry.kind, []).append(index)
    dealt: list[list[list[int]]] = [[] for _ in range(ranks)]
    heavy = [x._replace(tokens=x.tokens + budget.label * x.labels) for x in sizes]
    for indices in kinds.values():
        owners = sorted({entries[index].rank for index in indices})
        items = _items(sizes, indices, budget.tokens)
        if budget.slots is None:
            shares = deal(items, len(owners), budget.tokens)
        else:
            whole = deal(items, len(owners), sum(x.tokens for x in items))
            shares = [_of_like_width(sizes, share[0], budget) for share in whole]
        for rank, share in zip(owners, shares, strict=True):
            dealt[rank] += [part for x in share for part in _within_the_head(heavy, x, budget)]
    count = max(map(len, dealt))
    return [share + [[]] * (count - len(share)) for share in dealt]


def _items(sizes: list[Size], indices: list[int], limit: int) -> list[Item]:
    """The rows of one prompt stay together, as many as fit a pass."""
    prompts: dict[tuple[int, int], list[Item]] = {}
    for index in indices:
        tokens, prompt = sizes[index][:2]
        prompts.setdefault(prompt, []).append(Item(tokens, cost(tokens), (index,)))
    items = prompts.pop((0, 0), [])
    for (_, length), rows in prompts.items():
        for part in first_fit(rows, limit - length):
            tokens = length + sum(x.tokens for x in part)
            items.append(Item(tokens, cost(tokens), tuple(x.members[0] for x in part)))
    return items


def _within_the_head(sizes: list[Size], indices: list[int], budget: Budget) -> list[list[int]]:
    """Cut a pass that has too many labels. These sizes count their labels too."""
    if not budget.label or tokens_in([sizes[n] for n in indices]) <= budget.with_labels:
        return [indices]
    parts = first_fit(_items(sizes, indices, budget.with_labels), budget.with_labels)
    return [[n for item in part for n in item.members] for part in parts]


def _of_like_width(sizes: list[Size], indices: list[int], budget: Budget) -> list[list[int]]:
    """Cut one rank's examples into passes, the widest first."""
    passes: list[list[int]] = []
    for index in sorted(indices, key=lambda n: (sizes[n].prompt, sizes[n].widths), reverse=True):
        more = [sizes[n] for n in (*passes[-1], index)] if passes else []
        if more and tokens_in(more) <= budget.tokens and slots_in(more) <= (budget.slots or 0):
            passes[-1].append(index)
        else:
            passes.append([index])
    return passes
