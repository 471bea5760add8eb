"""Attention over a table of sequences whose true size is known only when a compiled graph runs.

The number of sequences in a padded batch depends on its values, and a graph's shapes may not. So
the graph carries boundaries padded to the most that there could be, and these ops cut them. Two
more tensors follow a Call's fields:

    extent  (4,) on the host: the number of sequences, both hints, and whether there are holes
    real_k  (Tk,): false at padding. It matters only for a hole, which is padding inside a sequence.

This module does not import transformers, as `varattn.legacy` needs it.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from varattn import backends, ops
from varattn.backends import portable
from varattn.backends.call import BackwardPass, Call, ForwardPass, Upstream
from varattn.backends.launch import Launch, launch_for
from varattn.plan.describe import describe_batch, describe_call


def attend(
    table: Tensor,
    extent: Tensor,
    real_k: Tensor | None,
    window: tuple[int, int],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    **scoring: Any,
) -> Tensor:
    """With its first four arguments bound, this is called as a Plan is."""
    batch = describe_batch(table[0], 0, table[1], 0, table[2, :-1], table[3, :-1], False, window)
    return forward(*describe_call(batch, q, k, v, **scoring), extent, real_k)[0]


def _resolve(call: Call, extent: Tensor, real_k: Tensor | None) -> tuple[Call, Launch]:
    count, longest_q, longest_k, has_holes = extent.tolist()
    call = call.first_sequences(count)._replace(longest_q=longest_q, longest_k=longest_k)
    if real_k is None or not has_holes:
        return call, launch_for(call)
    if (name := call.backend or backends.default_name()) not in ("", "torch"):
        raise ValueError(
            f"{'backend' if call.backend else 'VARATTN_BACKEND'} is {name!r}, which cannot run "
            "this call: in a compiled model only 'torch' takes an attention_mask with holes. "
            "Leave the choice to varattn, or run this batch without torch.compile"
        )
    return call, Launch(call, _WithHoles(real_k))


class _WithHoles:
    """The "torch" backend, with the keys in holes hidden from every query."""

    def __init__(self, real_k: Tensor) -> None:
        self.make_bucket = functools.partial(_BucketWithHoles, real_k)

    def why_not(self, call: Call) -> str | None:
        return portable.why_not(call)

    def prepare_forward(self, call: Call) -> ForwardPass:
        return functools.partial(portable.forward, make_bucket=self.make_bucket)

    def prepare_backward(self, call: Call, upstream: Upstream) -> BackwardPass:
        return functools.partial(portable.backward, make_bucket=self.make_bucket)


class _BucketWithHoles(portable.Bucket):
    def __init__(self, real_k: Tensor, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.hidden = ~real_k[self.keys.rows[:, None, None]]

    def logits(self, rows: slice, keys: slice) -> tuple[Tensor, Tensor | None]:
        x, tanh = super().logits(rows, keys)
        return x.masked_fill_(self.hidden[..., keys], -torch.inf), tanh


forward, backward = ops.define("table_attention", ", Tensor extent, Tensor? real_k", _resolve)
