"""The description of one attention call: all that passes between the ops and a backend."""

from collections.abc import Callable, Hashable
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

UNBOUNDED = 2**31 - 1  # a window side that reaches every key
MAX_ROWS = 2**31 - 1024  # tokens x group size; the margin keeps a tile's overhang inside int32
MAX_KERNEL_HEAD_SIZE, MAX_KERNEL_VALUE_SIZE = 576, 512  # as absorbed latent attention has
KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
NO_GRADIENT_OVER_A_CACHE = (
    "varattn has no gradient over a cache (block_table or flash_attn_with_kvcache); call it under "
    "torch.no_grad(), or pass packed keys and values to varlen_attention"
)
LOG2_E = 1.4426950408889634
LENGTH_CLASSES = ("short", "long")
_LONG = 1024  # tokens


class Batch(NamedTuple):
    """The checked arguments that are the same for every layer."""

    cu_q: Tensor  # (B + 1,)
    cu_k: Tensor  # (B + 1,)
    used_q: Tensor | None  # (B,)
    used_k: Tensor | None  # (B,)
    # Either of these makes the pack a forest. Its queries' slots end where its keys' do.
    parents: Tensor | None  # (B,)
    bidirectional: Tensor | None  # (B,) bool: no right side bounds this sequence's queries
    # With a table, k and v are pages. Sequence b then has used_k[b] keys, or else as many as cu_k
    # gives it. Key j is in its slot slots[b, j], or else in slot j, and slot s is on the page
    # block_table[b, s // page size].
    block_table: Tensor | None  # (B, columns)
    slots: Tensor | None  # (B, most keys), rising
    longest_q: int  # hints; 0 when unknown
    longest_k: int
    left: int  # the window's sides, from 0 to UNBOUNDED
    right: int
    backend: str | None
    splits: int  # the most that decoding makes of one sequence's keys; 0 for the default


class Call(NamedTuple):
    """A Batch with one layer's checked arguments, in the order of the ops' schema.

    By the time that a backend sees a call, its scale is positive, and its slopes and sinks are
    contiguous and have been divided by the scale.
    """

    q: Tensor  # (Tq, H, D)
    k: Tensor  # (Tk, Hkv, D), or with a block table (pages, page size, Hkv, D)
    v: Tensor  # the same with Dv
    cu_q: Tensor
    cu_k: Tensor
    used_q: Tensor | None
    used_k: Tensor | None
    parents: Tensor | None
    bidirectional: Tensor | None
    block_table: Tensor | None
    slots: Tensor | None
    slopes: Tensor | None  # (H,) or (B, H)
    sinks: Tensor | None  # (H,)
    seed: Tensor | None  # (1,) int64, present when dropout_p > 0
    longest_q: int
    longest_k: int
    left: int
    right: int
    scale: float
    softcap: float
    dropout_p: float
    backend: str | None
    splits: int

    @property
    def kv_heads(self) -> int:
        return self.k.shape[-2]

    @property
    def key_slots(self) -> int:
        """The rows of a pack's keys, or the most keys that a sequence can have in a cache."""
        if self.block_table is None:
            return self.k.shape[0]
        pages, page_size = self.k.shape[:2]
        room = self.block_table.shape[1] * page_size if pages else 0
        return room if self.slots is None or not room else self.slots.shape[1]

    @property
    def is_forest(self) -> bool:
        return self.parents is not None or self.bidirectional is not None

    @property
    def slopes_stride(self) -> int:
        """Elements from one sequence's slopes to the next one's."""
        return 0 if self.slopes is None or self.slopes.ndim == 1 else self.slopes.shape[1]

    @property
    def group(self) -> int:
        """Query heads for each key head."""
        return self.q.shape[1] // self.k.shape[-2]

    @property
    def sum_dtype(self) -> torch.dtype:
        """The dtype of every sum and statistic."""
        return torch.float64 if self.q.dtype == torch.float64 else torch.float32

    def with_indices(self, change: Callable[[Tensor], Tensor]) -> "Call":
        """The call with `change` applied to its boundaries, and to what each sequence has."""
        cu_q = change(self.cu_q)
        cu_k = cu_q if self.cu_k is self.cu_q else change(self.cu_k)
        changed: dict[str, Any] = {"cu_q": cu_q, "cu_k": cu_k}
        for name in ("used_q", "used_k", "parents", "bidirectional", "block_table", "slots"):
            if getattr(self, name) is not None:
                changed[name] = change(getattr(self, name))
        return self._replace(**changed)


# The tensors come first in both.
INDEX_FIELDS: Final = 8  # written out, so that mypy knows the types in a slice
TENSOR_FIELDS = Call._fields.index("longest_q")
assert Batch._fields[INDEX_FIELDS] == "longest_q"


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
        return Allocator(call).outputs(call.q)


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
        return Allocator(call).gradients(call.q)


class Allocator:
    """Allocates the results of calls with one call's shapes, on the device of the q it is given."""

    def __init__(self, call: Call) -> None:
        (queries, heads, size), (keys, *_, kv_heads, value_size) = call.q.shape, call.v.shape
        self._sizes = (queries, keys, heads, kv_heads, heads // kv_heads, size, value_size)
        self._sum_dtype = call.sum_dtype

    def outputs(self, q: Tensor) -> Outputs:
        queries, _, heads, kv_heads, group, _, value_size = self._sizes
        lse = q.new_empty(heads, queries, dtype=self._sum_dtype)
        stats = lse.new_empty(2, kv_heads, queries, group)
        return Outputs(q.new_empty(queries, heads, value_size), lse, stats)

    def gradients(self, q: Tensor) -> Gradients:
        queries, keys, heads, kv_heads, group, size, value_size = self._sizes
        return Gradients(
            q.new_empty(queries, heads, size),
            q.new_empty(keys, kv_heads, size),
            q.new_empty(keys, kv_heads, value_size),
            q.new_empty(kv_heads, queries, group, dtype=self._sum_dtype),
        )


# Where a backend keeps what it works out once for all of a plan's calls.
Memo = dict[Hashable, Any]

# A backend's passes. Each writes every element of its last argument here. Those of a backend that
# sets `USES_A_MEMO` also take a plan's Memo after that.
ForwardPass = Callable[[Call, Outputs], None]
BackwardPass = Callable[[Call, Upstream, Gradients], None]


def length_class(call: Call) -> str:
    """Long when the average token is sure to be in a long sequence, and its window is wide."""
    tokens, sequences = call.k.shape[0], max(call.cu_q.numel() - 1, 1)
    long = tokens >= _LONG * sequences or min(call.longest_k, tokens) ** 2 > _LONG * tokens
    return "long" if long and call.left + call.right >= _LONG // 2 else "short"


def check_sizes(call: Call) -> None:
    """The checks left until a launch: while torch.compile traces, these numbers may be unknown."""
    (tokens, heads, _), (keys, *_, kv_heads, _) = call.q.shape, call.k.shape
    if call.block_table is not None:
        columns, page_size = call.block_table.shape[1], call.k.shape[1]
        if max(keys, max(columns, 1) * page_size) > MAX_ROWS:
            raise ValueError(
                f"k has {keys} pages, and block_table gives a sequence {columns} of {page_size} "
                f"slots; the pages, and a sequence's slots, must each be at most {MAX_ROWS}"
            )
    if tokens * (heads // kv_heads) > MAX_ROWS or keys > MAX_ROWS:
        raise ValueError(
            f"q has {tokens} tokens x {call.group} heads for each key head, and k has {keys} "
            f"tokens; each must be at most {MAX_ROWS}. Split the batch"
        )
    check_batch_sizes(call)


def check_batch_sizes(batch: Batch | Call) -> None:
    entries = batch.cu_q.numel()
    if not 1 <= entries <= MAX_ROWS:
        raise ValueError(
            f"cu_seqlens has {entries} entries; it must have one more than there are sequences, "
            f"and at most {MAX_ROWS}"
        )
    if batch.longest_q < 0 or batch.longest_k < 0:
        name = "max_seqlen" if batch.longest_q < 0 else "max_seqlen_k"
        raise ValueError(
            f"{name} is {min(batch.longest_q, batch.longest_k)}; it must not be negative"
        )


def past_kernel_limits(call: Call) -> str | None:
    """Why no hand-written kernel takes this call, and the cure; None if they do."""
    if call.q.dtype not in KERNEL_DTYPES:
        return f"it has no {call.q.dtype} kernel; use float32, bfloat16 or float16"
    size, value_size = call.q.shape[2], call.v.shape[-1]
    if size > MAX_KERNEL_HEAD_SIZE or value_size > MAX_KERNEL_VALUE_SIZE:
        return (
            f"the head size is {max(size, value_size)}; use heads of at most "
            f"{MAX_KERNEL_HEAD_SIZE} for q and k, and {MAX_KERNEL_VALUE_SIZE} for v"
        )
    return None
