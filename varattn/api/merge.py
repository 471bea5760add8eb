"""`merge`: attention over a union of keys, from attention over each part."""

from collections.abc import Sequence

import torch
from torch import Tensor

from varattn.plan.checks import require_device, require_tensor


def merge(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` of the same queries over all the parts' keys. It is differentiable.

    Args:
        outs: Each part's output, (Tq, H, Dv) or (B, S, H, Dv). They may come stacked.
        lses: Each part's LSE, (H, Tq) or (B, H, S). Where it is -inf, that part has no keys, and
            what its output holds reaches nothing.
    """
    outs, lses = list(outs), list(lses)
    _check(outs, lses)
    wide = torch.promote_types(torch.promote_types(outs[0].dtype, lses[0].dtype), torch.float32)
    logits = [lse.to(wide) for lse in lses]
    row_max = torch.stack(logits).detach().amax(0)
    empty = row_max == -torch.inf
    row_max = row_max.masked_fill(empty, 0)
    # One part after another: a reduction's order could depend on the number of rows.
    weights = [(x - row_max).exp() for x in logits]
    row_sum = sum(weights[1:], weights[0]).masked_fill(empty, 1)
    terms = (
        out.masked_fill(_by_token(x == -torch.inf), 0) * _by_token(weight / row_sum)
        for out, x, weight in zip(outs, logits, weights, strict=True)
    )
    merged = sum(terms, next(terms))
    return merged.to(outs[0].dtype), (row_max + row_sum.log()).masked_fill(empty, -torch.inf)


def _by_token(x: Tensor) -> Tensor:
    """From the LSE's layout to one that broadcasts over the output."""
    return x.mT[..., None]


def _check(outs: list[Tensor], lses: list[Tensor]) -> None:
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs has {len(outs)} parts and lses has {len(lses)}; they must have as many, and at "
            "least one"
        )
    for n, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        for name, x, first in ((f"outs[{n}]", out, outs[0]), (f"lses[{n}]", lse, lses[0])):
            require_tensor(name, x)
            require_device(name, x, "outs[0]", outs[0].device)
            if not x.is_floating_point() or x.dtype != first.dtype:
                raise TypeError(
                    f"{name} is {x.dtype}; all parts must have one floating-point dtype"
                )
        if out.ndim not in (3, 4) or out.shape != outs[0].shape:
            raise ValueError(
                f"outs[{n}] has shape {tuple(out.shape)}; all parts must have one shape, "
                "(tokens, heads, head size) or (batch, tokens, heads, head size)"
            )
        *batch, tokens, heads, _ = out.shape
        if lse.shape != (*batch, heads, tokens):
            raise ValueError(
                f"lses[{n}] has shape {tuple(lse.shape)}; it must be {(*batch, heads, tokens)}, "
                "with the heads before the tokens"
            )
