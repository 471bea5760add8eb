"""One step of decoding, with one query a sequence, beside its peers and a plain read."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from varattn import backends, internals
from varattn.api.attention import varlen_attention
from varattn.api.kvcache import flash_attn_with_kvcache
from varattn.cli.bench.peers import OURS, Unavailable, require_kernel
from varattn.cli.bench.problem import Shape, drawn, require_close
from varattn.cli.bench.race import add_times, not_timed
from varattn.plan import Plan
from varattn.plan.describe import describe_batch, describe_call

READ = "plain read"
_PAGE_SIZE = 16
Job = Callable[[], Tensor]  # its result has the elements of (B, H, D), in that order


class Step:
    """The keys and values are packed. Each peer has them in its own layout before it is timed."""

    def __init__(self, lengths: Sequence[int], shape: Shape) -> None:
        self.lengths, self.shape, keys = list(lengths), shape, (sum(lengths), shape.kv_heads)
        self.q, self.k, self.v = drawn(shape, (len(lengths), shape.heads), keys, keys)
        self.used = torch.tensor(lengths, dtype=torch.int32, device=shape.device)
        self.cu_q = torch.arange(len(lengths) + 1, dtype=torch.int32, device=shape.device)
        self.cu_k = torch.cat([self.cu_q[:1], self.used.cumsum(0).int()])
        self.cache_bytes = self.k.nbytes + self.v.nbytes

    @functools.cached_property
    def padded(self) -> tuple[Tensor, ...]:
        """The keys and the values, (B, longest, Hkv, D)."""
        return tuple(pad_sequence([*x.split(self.lengths)], True) for x in (self.k, self.v))

    @functools.cached_property
    def heads_first(self) -> tuple[Tensor, ...]:
        return tuple(x.transpose(1, 2).contiguous() for x in self.padded)

    def check(self, out: Tensor) -> None:
        group = self.shape.heads // self.shape.kv_heads
        q, k, v = self.q[:, -group:].double(), self.k[:, -1:].double(), self.v[:, -1:].double()
        want = varlen_attention(q, k, v, self.cu_q, cu_seqlens_k=self.cu_k, backend="torch")
        require_close("output", out.reshape(self.q.shape), want, self.shape)


def _with_kvcache(function: Callable[..., Tensor], step: Step) -> Job:
    return functools.partial(function, step.q[:, None], *step.padded, cache_seqlens=step.used)


def _flash_attn(module: str, step: Step) -> Job:
    try:
        function = importlib.import_module(module).flash_attn_with_kvcache
    except (ModuleNotFoundError, AttributeError) as error:
        raise Unavailable(f"not installed ({error})") from error
    return _with_kvcache(function, step)


def _paged(step: Step, backend: str | None = None) -> Job:
    """Small pages in a random order, through a plan that is made once, as a server's is."""
    counts = (step.used + _PAGE_SIZE - 1) // _PAGE_SIZE
    order = torch.randperm(int(counts.sum()), generator=torch.Generator().manual_seed(0))
    table = pad_sequence([*order.split(counts.tolist())], True).to(step.used)
    row = torch.repeat_interleave(step.used)
    slot = torch.arange(len(row), device=row.device) - step.cu_k[row]
    k, v = step.k.new_empty(2, len(order), _PAGE_SIZE, *step.k.shape[1:])
    for pages, packed in ((k, step.k), (v, step.v)):
        pages[table[row, slot // _PAGE_SIZE], slot % _PAGE_SIZE] = packed
    if backend is not None:
        call = describe_call(describe_batch(step.cu_q, block_table=table), step.q, k, v)
        if reason := backends.BACKENDS[backend].why_not(call):
            raise Unavailable(reason)
    plan = Plan(step.cu_q, seqused_k=step.used, block_table=table, backend=backend)
    return functools.partial(plan, step.q, k, v)


def _torch_varlen(step: Step) -> Job:
    """PyTorch's own copy of flash-attn 2, on the packed keys."""
    require_kernel("flash_attention_forward", step.shape.device)
    sizes = (step.cu_q, step.cu_k, 1, max(step.lengths))
    kernel = internals.aten_op("flash_attention_forward")
    return lambda: kernel(step.q, step.k, step.v, *sizes, 0.0, False, False)[0]


def _sdpa(step: Step, folded: bool = False) -> Job:
    """Folded, a group's heads pass as one head's queries, so that SDPA reads each key once."""
    (k, v), seen = step.heads_first, None
    if min(step.lengths) < max(step.lengths):
        seen = torch.arange(k.shape[2], device=k.device) < step.used[:, None, None, None]
    q = step.q.unflatten(1, (step.shape.kv_heads, -1)) if folded else step.q[:, :, None]
    return functools.partial(scaled_dot_product_attention, q, k, v, seen, enable_gqa=not folded)


def _plain_read(step: Step) -> Callable[[], object]:
    """Sums the same bytes as float32, which torch does at the speed of memory."""
    flat = (x.flatten() for x in (step.k, step.v))
    k, v = (x[: len(x) // 2 * 2].view(torch.float32) for x in flat)
    return lambda: (k.sum(), v.sum())


# By the name in `PEERS` that asks for them.
_ROWS: dict[str, dict[str, Callable[[Step], Job]]] = {
    OURS: {
        OURS: functools.partial(_with_kvcache, flash_attn_with_kvcache),
        f"{OURS}-paged": _paged,
    },
    f"{OURS}-cuda": {f"{OURS}-cuda": functools.partial(_paged, backend="cuda")},
    "flash-attn-2": {"flash-attn-2": functools.partial(_flash_attn, "flash_attn")},
    "flash-attn-3": {"flash-attn-3": functools.partial(_flash_attn, "flash_attn_interface")},
    "torch-varlen": {"torch-varlen": _torch_varlen},
    "sdpa-padded": {"sdpa-padded": _sdpa, "sdpa-folded": functools.partial(_sdpa, folded=True)},
}


def _not_raced(step: Step) -> Job:
    raise Unavailable("it is not raced at decoding")


@torch.no_grad()
def race_step(step: Step, names: Sequence[str], seconds_each: float) -> dict[str, dict[str, Any]]:
    """As `race`, with "forward_seconds" alone."""
    results: dict[str, dict[str, Any]] = {}
    jobs: dict[tuple[str, str], Callable[[], object]] = {}
    for name in names:
        for row, prepare in _ROWS.get(name, {name: _not_raced}).items():
            try:
                job = prepare(step)
                step.check(job())
            except Exception as error:  # a peer may fail in any way, and the others still run
                results[row] = not_timed(error)
            else:
                results[row], jobs[row, "forward_seconds"] = {}, job
    results[READ], jobs[READ, "forward_seconds"] = {}, _plain_read(step)
    add_times(results, jobs, step.shape.device, seconds_each)
    return results
