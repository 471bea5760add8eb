"""The ops' rules for `torch.vmap`.

Heads do not interact, so the mapped examples run in one call, side by side as more heads. Examples
with boundaries of their own run one after another. So do those with dropout, whose pattern
depends on the head's number.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Where the heads are in each tensor that has them, by the names of Call's and Upstream's fields.
_HEADS_AT = {"q": 1, "k": 1, "v": 1, "dout": 1, "out": 1, "stats": 1}
_HEADS_AT |= {"dlse": 0, "sinks": 0, "slopes": -1}


def rule(op: Any, names: tuple[str, ...], results_like: tuple[str, ...]) -> Callable[..., Any]:
    """For an op whose arguments start with `names`. Each result has its heads where the argument
    named in `results_like` does."""

    def run(info: Any, in_dims: tuple[int | None, ...], *fields: Any) -> Any:
        count, labels = info.batch_size, [*names, *[""] * (len(fields) - len(names))]
        if count == 0:
            raise ValueError("vmap maps over no examples; varattn needs at least one")
        given = list(zip(labels, fields, in_dims, strict=True))
        mapped = {name for name, _, dim in given if dim is not None}
        if mapped - _HEADS_AT.keys() or fields[names.index("seed")] is not None:
            each = (
                op(*(x if dim is None else x.select(dim, i) for _, x, dim in given))
                for i in range(count)
            )
            results = tuple(map(torch.stack, zip(*each, strict=True)))
            return results, (0,) * len(results)

        axes = tuple(_HEADS_AT[name] for name in results_like)
        whole = op(*(_as_heads(name, x, dim, count) for name, x, dim in given))
        split = (
            x.unflatten(at, (count, x.shape[at] // count))
            for x, at in zip(whole, axes, strict=True)
        )
        return tuple(split), axes

    return run


def _as_heads(name: str, x: Tensor | None, dim: int | None, count: int) -> Tensor | None:
    """Head h of example n becomes head n * H + h, which keeps each query head with its key head."""
    if x is None or name not in _HEADS_AT:
        return x
    x = x.expand(count, *x.shape) if dim is None else x.movedim(dim, 0)
    at = (-2 if name in ("k", "v") else _HEADS_AT[name]) % (x.ndim - 1)  # they may be pages
    return x.movedim(0, at).flatten(at, at + 1)
