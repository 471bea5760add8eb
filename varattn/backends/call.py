"""The description of one attention call: all that passes between the ops and a backend."""

from typing import NamedTuple

import torch
from torch import Tensor

UNBOUNDED = 2**31 - 1  # a window side that reaches every key
MAX_ROWS = 2**31 - 1024  # tokens x group size; the margin keeps a tile's overhang inside int32
MAX_KERNEL_HEAD_SIZE = 256
KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
LOG2_E = 1.4426950408889634


class Call(NamedTuple):
    """Checked arguments, in the order of the ops' schema, with the tensors first.

    By the time that a backend sees a call, its scale is positive, its slopes are (B, H), and its
    slopes and sinks have been divided by the scale.
    """

    q: Tensor  # (Tq, H, D)
    k: Tensor  # (Tk, Hkv, D)
    v: Tensor  # (Tk, Hkv, Dv)
    cu_q: Tensor  # (B + 1,)
    cu_k: Tensor  # (B + 1,)
    used_q: Tensor | None  # (B,)
    used_k: Tensor | None  # (B,)
    slopes: Tensor | None  # (H,) or (B, H)
    sinks: Tensor | None  # (H,)
    seed: Tensor | None  # (1,) int64, present when dropout_p > 0
    # For boundaries that torch.compile knows only an upper bound on. The ops apply them.
    extent: Tensor | None  # (4,) on the host: the true B, both hints, and whether real_k matters
    real_k: Tensor | None  # (Tk,): false at keys that no query sees. Only "torch" takes it.
    longest_q: int  # hints; 0 when unknown
    longest_k: int
    left: int  # 0 to UNBOUNDED
    right: int
    scale: float
    softcap: float
    dropout_p: float
    backend: str | None

    @property
    def group(self) -> int:
        """Query heads for each key head."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def sum_dtype(self) -> torch.dtype:
        """The dtype of every sum and statistic."""
        return torch.float64 if self.q.dtype == torch.float64 else torch.float32


TENSOR_FIELDS = Call._fields.index("longest_q")


class Outputs(NamedTuple):
    """What a forward pass writes. Every backend gives `stats` the same meaning.

    Logits are kept in the units of q.k, as x = score / scale. A probability is then
    exp2((x - stats[0]) * scale * log2(e) - stats[1]). The row's maximum and its log-sum stay apart
    because their sum would lose the second to rounding when logits are huge. A row whose softmax
    has no terms holds (0, +inf), which makes every probability 0.
    """

    out: Tensor  # (Tq, H, Dv)
    lse: Tensor  # (H, Tq)
    stats: Tensor  # (2, Hkv, Tq, G): the heads of a group are adjacent, as they are in a tile

    @staticmethod
    def empty(call: Call) -> "Outputs":
        q, dtype = call.q, call.sum_dtype
        tokens, heads, _ = q.shape
        _, kv_heads, value_size = call.v.shape
        return Outputs(
            q.new_empty(tokens, heads, value_size),
            q.new_empty(heads, tokens, dtype=dtype),
            q.new_empty(2, kv_heads, tokens, heads // kv_heads, dtype=dtype),
        )


class Upstream(NamedTuple):
    """What a backward pass reads, besides the call."""

    dout: Tensor  # (Tq, H, Dv), any strides
    dlse: Tensor | None  # (H, Tq), contiguous
    out: Tensor
    stats: Tensor


class Gradients(NamedTuple):
    """What a backward pass writes."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    delta: Tensor  # (Hkv, Tq, G): dout.out - dlse, and 0 where the softmax has no terms

    @staticmethod
    def empty(call: Call) -> "Gradients":
        q, k, v = call.q, call.k, call.v
        delta = q.new_empty(k.shape[1], q.shape[0], call.group, dtype=call.sum_dtype)
        return Gradients(q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), delta)


def check_sizes(call: Call) -> None:
    """The checks left for the op: while torch.compile traces, these numbers may be unknown."""
    (tokens, heads, _), (keys, kv_heads, _) = call.q.shape, call.k.shape
    entries = call.cu_q.numel()
    if tokens * (heads // kv_heads) > MAX_ROWS or keys > MAX_ROWS:
        raise ValueError(
            f"q has {tokens} tokens x {call.group} heads a group and k has {keys} tokens; "
            f"each must be at most {MAX_ROWS}. Split the pack"
        )
    if not 1 <= entries <= MAX_ROWS:
        raise ValueError(
            f"cu_seqlens has {entries} entries; it must have one more than there are sequences, "
            f"and at most {MAX_ROWS}"
        )
    if call.longest_q < 0 or call.longest_k < 0:
        name = "max_seqlen" if call.longest_q < 0 else "max_seqlen_k"
        raise ValueError(
            f"{name} is {min(call.longest_q, call.longest_k)}; it must not be negative"
        )


def past_kernel_limits(call: Call) -> str | None:
    """Why no hand-written kernel takes this call, and the cure; None if they do."""
    if call.q.dtype not in KERNEL_DTYPES:
        return f"it has no {call.q.dtype} kernel; use float32, bfloat16 or float16"
    size = max(call.q.shape[2], call.v.shape[2])
    if size > MAX_KERNEL_HEAD_SIZE:
        return f"the head size is {size}; use heads of at most {MAX_KERNEL_HEAD_SIZE}"
    return None
