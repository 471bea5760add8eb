"""The groups of arguments that the launcher passes to the kernels."""

from typing import Any, NamedTuple

# Triton specialises an integer inside a tuple on being 1 or a multiple of 16. So these travel
# alone, and a new pack never compiles a new kernel.
LENGTHS = ["sequences", "queries", "keys", "left", "right"]

# A tile of rows, as one tensor for each chunk of columns. Kernels quote this name in signatures,
# where Triton refuses other globals.
Chunks = tuple[Any, ...]


class Rows(NamedTuple):
    """A (tokens, heads, size) tensor whose last dimension is dense."""

    data: Any
    token_stride: Any
    head_stride: Any
    far_apart: Any  # 1 if offsets within a tile need 64 bits, else None


class Pack(NamedTuple):
    """Where the sequences lie. `used_q` and `used_k` may be None."""

    cu_q: Any
    cu_k: Any
    used_q: Any
    used_k: Any


class Scoring(NamedTuple):
    """What turns q.k into a probability. A feature that is off has None."""

    scale: Any
    softcap: Any
    slopes: Any
    sinks: Any
    seed: Any
    drop_below: Any
    kept_scale: Any


class Columns(NamedTuple):
    """A head, cut into chunks. Their widths are powers of two, all equal but the last."""

    size: int
    widths: tuple[int, ...]


class Variant(NamedTuple):
    """What is fixed when a kernel is compiled."""

    group: int
    kv_heads: int
    windowed: bool  # the window has a left side
    slopes_stride: int  # from one sequence to the next
    tf32: bool
    rdna3: bool
    stats_together: bool  # see load_stats
    block_m: int  # rows of a tile; row r is token r // group, head r % group
    block_n: int  # keys of a tile
    qk: Columns  # of q and k
    vo: Columns  # of v and the output
