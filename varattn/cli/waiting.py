"""How long ranks wait for each other, and what `balance` would gain, from the lengths alone.

It simulates up to 200 steps of shuffled examples. DDP waits at a step's end, and FSDP in every
pass. It counts `partition`'s cost, and not shared prefixes, communication or the optimizer.
"""

import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np

from varattn.cli.batching import Lengths
from varattn.cli.console import UsageError, require, table
from varattn.training.partition import cost, partition

# transformers takes seconds to deal a step of this size.
_MOST_MICRO_BATCHES, _MOST_ROWS = 1024, 8192
_MOST_STEPS, _EFFORT = 200, 2**21  # the second bounds steps * rows a step * micro-batches a step
_TITLES = {
    "padded": "padded",
    "batch_rebalance": "padded, batch_rebalance",
    "packed": "packed",
    "balance": "packed, varattn.balance",
}
Deal = list[list[list[int]]]  # [rank][pass] -> the step's rows


class Waiting:
    def __init__(self, ranks: int, accumulation: int, batch: int) -> None:
        self._shape, self._rows = (ranks, accumulation, batch), ranks * accumulation * batch
        if ranks * accumulation > _MOST_MICRO_BATCHES or self._rows > _MOST_ROWS:
            raise UsageError(
                f"--ranks times --accumulation may be at most {_MOST_MICRO_BATCHES:,}, and that "
                f"times --batch-size at most {_MOST_ROWS:,}"
            )
        samplers = require("transformers.trainer_pt_utils", "--ranks or --accumulation")
        if not hasattr(samplers, "BatchRebalanceSampler"):
            raise UsageError("this transformers has no batch_rebalance to compare with; upgrade it")
        self._peer = samplers.BatchRebalanceSampler([], self._rows, ranks, accumulation)

    def report(self, rows: Lengths) -> dict[str, Any]:
        """Each row has the length of an example, or those of a pair's two."""
        ranks, accumulation, _ = self._shape
        count = min(len(rows) // self._rows, _MOST_STEPS)
        count = max(min(count, _EFFORT // (self._rows * ranks * accumulation)), 1)
        order = np.resize(np.random.RandomState(0).permutation(len(rows)), (count, self._rows))
        steps = [self._costs(step) for step in rows[order]]
        ideal, ways = sum(step["packed"].sum() for step in steps) / ranks, {}
        for name in _TITLES:
            work = sum(step[name].sum() for step in steps) / ranks
            # DDP waits at a step's end, and FSDP in every pass.
            times = {
                "ddp": sum(step[name].sum(1).max() for step in steps),
                "fsdp": sum(step[name].max(0).sum() for step in steps),
            }
            ways[name] = {
                kind: {"time_over_ideal": time / ideal, "waiting_share": 1 - work / time}
                for kind, time in times.items()
            }
        return {"ranks": ranks, "accumulation": accumulation, "steps": count, "strategies": ways}

    def _costs(self, rows: Lengths) -> dict[str, Any]:
        """Of each rank's passes in one step."""
        prices, longest = np.vectorize(cost, [float])(rows), rows.max(1).tolist()
        as_drawn = np.arange(self._rows).reshape(self._shape)
        tokens = rows.sum(1)
        balanced = partition(tokens, ranks=self._shape[0], max_tokens=tokens[as_drawn].sum(2).max())

        def each(deal: Deal, price: Callable[[Any], float]) -> Any:
            return np.array([[price(prices[indices]) for indices in passes] for passes in deal])

        return {
            "padded": each(as_drawn.tolist(), _padded),
            "batch_rebalance": each(self._peer._assign(range(self._rows), longest), _padded),
            "packed": each(as_drawn.tolist(), np.sum),
            "balance": each(balanced, np.sum),
        }


def _padded(prices: Any) -> float:
    return prices.size * prices.max()


def as_text(report: dict[str, Any]) -> list[str]:
    ways, rows = report["strategies"], [["batching", "DDP time", "waiting", "FSDP time", "waiting"]]
    for name, title in _TITLES.items():
        cells = (
            (f"{x['time_over_ideal']:.2f}", f"{x['waiting_share']:.0%}")
            for x in ways[name].values()
        )
        rows.append([title, *(cell for pair in cells for cell in pair)])

    def gain(name: str) -> str:
        ddp, fsdp = (
            x["time_over_ideal"] / ways["balance"][kind]["time_over_ideal"]
            for kind, x in ways[name].items()
        )
        return f"{ddp:.2f} times (FSDP: {fsdp:.2f})"

    setting = (
        f"With --ranks {report['ranks']} and --accumulation {report['accumulation']}, on shuffled "
        "examples. A step's time is 1 with no pads and no waiting."
    )
    verdict = (
        f"varattn.balance(trainer) would be up to {gain('packed')} as fast as packing alone, and "
        f"{gain('batch_rebalance')} as fast as padding with batch_rebalance."
    )
    return [textwrap.fill(setting, 100), table(rows), textwrap.fill(verdict, 100)]
