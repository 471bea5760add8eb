"""The groups of arguments that the launcher passes to the kernels."""

from typing import Any, NamedTuple

# A tile of rows, as one tensor for each chunk of columns. Kernels quote this name in signatures,
# where Triton refuses other globals.
Chunks = tuple[Any, ...]


class Rows(NamedTuple):
    """A (tokens, heads, size) tensor whose last dimension is dense."""

    data: Any
    token_stride: Any
    head_stride: Any


class Pack(NamedTuple):
    """Where the sequences lie.

    `used_q` is read only if `has_used_q` is 1. That is a run-time flag because a training run may
    meet its first batch with padding, or without, after hundreds of steps. `parents` and
    `bidirectional` may each be None.
    """

    cu_q: Any
    cu_k: Any
    used_q: Any
    used_k: Any
    has_used_q: Any
    has_used_k: Any
    parents: Any
    bidirectional: Any


class Cache(NamedTuple):
    """The struct of csrc/params.h. `slots` may be None."""

    table: Any
    slots: Any
    columns: Any
    page_size: Any
    pages: Any
    k_page_stride: Any
    v_page_stride: Any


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
    """How heads are loaded: in chunks whose widths are powers of two, all equal but the last.

    A large head does not fit a program. Its results are cut into `parts` for as many programs, and
    `widths` are those of one part. Each program forms the scores by itself, in a loop that loads
    `streamed` columns of both sides at a time.
    """

    size: int
    widths: tuple[int, ...]
    far_apart: bool  # offsets within a tile need 64 bits
    parts: int
    part_size: int
    streamed: int  # 0 where a program holds whole heads


class Variant(NamedTuple):
    """What is fixed when a kernel is compiled."""

    group: int
    kv_heads: int
    windowed: bool  # the window has a left side
    forest: bool
    cached: bool  # Triton 3.6 cannot compile `cache is None` for a tuple that holds a None
    one_page: bool  # a cache's table has one column
    slopes_stride: int  # from one sequence to the next
    tf32: bool
    rdna3: bool
    stats_together: bool  # see load_stats
    block_m: int  # rows of a tile; row r is token r // group, head r % group
    block_n: int  # keys of a tile
    parts: int  # see Columns
    qk: Columns  # of q and k
    vo: Columns  # of v and the output
