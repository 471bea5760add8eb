"""TRL notes each metric once a micro-batch, and logs their plain mean. Passes differ in size."""

import collections
import contextlib
import math
from collections.abc import Iterator
from typing import Any

from varattn.training.examples import Size

_OF_EXAMPLES = ("rewards/", "logps/")  # the others are means over the scored tokens


@contextlib.contextmanager
def weighted(trainer: Any, passes: list[list[Size]], micro_batches: int) -> Iterator[None]:
    """Note the step's mean in place of each pass's. `passes` has the examples of all ranks."""
    by_mode = getattr(trainer, "_metrics", {"train": {}})
    kept, by_mode["train"] = by_mode["train"], collections.defaultdict(list)
    try:
        yield
    finally:
        noted, by_mode["train"] = by_mode["train"], kept
    for name, values in noted.items():
        if name == "num_tokens":  # a running total
            kept[name] = values
            continue
        by_example = name.startswith(_OF_EXAMPLES)
        weights = [len(x) if by_example else sum(y.labels for y in x) for x in passes]
        pairs = [(x, n) for x, n in zip(values, weights, strict=False) if n and not math.isnan(x)]
        mean = sum(x * n for x, n in pairs) / sum(n for _, n in pairs) if pairs else values[0]
        kept[name] += [mean] * micro_batches
