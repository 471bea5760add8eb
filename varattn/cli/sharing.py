"""What `autopack` would save by computing each step's shared prefixes once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from varattn.hf.autopack.layout import LEAST_SHARED, trie

_MOST_TOKENS = 4_000_000  # that are held at once; a larger step is counted in parts


class Sharing:
    """Counts the examples that it is given, in steps of `size`, in that order."""

    def __init__(self, size: int) -> None:
        self._size, self._step = size, list[Sequence[int]]()
        self._padded = self._real = self._distinct = self._longest = 0

    def add(self, ids: Sequence[int]) -> None:
        self._step.append(ids)
        self._longest = max(self._longest, len(ids))
        if len(self._step) == self._size or len(self._step) * self._longest >= _MOST_TOKENS:
            self._end_step()

    def report(self) -> dict[str, Any]:
        self._end_step()
        return {
            "examples_a_step": self._size,
            "padded_slots": self._padded,
            "distinct_tokens": self._distinct,
            "repeated_tokens": self._real - self._distinct,
            "speed_up_bound": self._padded / self._distinct,
        }

    def _end_step(self) -> None:
        step, lengths = self._step, list(map(len, self._step))
        self._padded += len(step) * self._longest
        self._real += sum(lengths)
        starts = [tuple(ids[:LEAST_SHARED]) for ids in step if len(ids) >= LEAST_SHARED]
        if len(set(starts)) == len(starts):  # as in most data, which then costs little time
            self._distinct += sum(lengths)
        else:
            keys = np.zeros((len(step), self._longest, 1), dtype=np.int64)
            for row, ids in zip(keys, step, strict=True):
                row[: len(ids), 0] = [hash(x) for x in ids]  # an id in a file may pass 64 bits
            self._distinct += sum(x.end - x.begin for x in trie(keys, np.array(lengths)))
        self._step, self._longest = [], 0
