"""Reads `parents` on the host, and refuses what is no forest in preorder."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


class Forest:
    """With no `parents`, every sequence is a root."""

    def __init__(self, parents: Tensor | None, sequences: int) -> None:
        self.parents: list[int] = [-1] * sequences if parents is None else parents.tolist()
        self.ends = [sequences] * sequences  # sequence b's subtree is from b up to ends[b]
        path: list[int] = []  # from a root to the sequence before
        for b, parent in enumerate(self.parents):
            if not -1 <= parent < b:
                raise ValueError(
                    f"parents[{b}] is {parent}; it must be -1 or the number of an earlier sequence"
                )
            while path and path[-1] > parent:
                self.ends[path.pop()] = b
            if parent != (path[-1] if path else -1):
                raise ValueError(
                    f"parents[{b}] is {parent}, whose descendants ended before sequence "
                    f"{self.ends[parent]}; list the sequences in preorder, with each one's "
                    "descendants right after it"
                )
            path.append(b)

    def over_ancestors(self, values: Indices) -> Indices:
        """For each sequence, the sum of its ancestors' values."""
        own, sums = values.tolist(), [0] * len(values)
        for b, parent in enumerate(self.parents):
            if parent >= 0:
                sums[b] = sums[parent] + own[parent]
        return np.array(sums, dtype=np.int64)
