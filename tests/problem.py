"""A case is a few numbers; a problem is the tensors drawn from it."""

import dataclasses
import itertools

import pytest
import torch

import varattn
from varattn.accuracy import Inputs, poisoned

DROPOUT_SEED = 7


@dataclasses.dataclass
class Case:
    lengths: list
    key_lengths: list | None = None
    heads: tuple = (4, 2)  # of q; of k and v
    size: int = 32
    value_size: int | None = None
    dtype: torch.dtype = torch.float32
    unused: tuple = (0, 0)  # rows before the first sequence; after the last
    used_q: list | None = None
    used_k: list | None = None
    alibi: str | None = None  # "head" or "sequence"
    sinks: list | bool = False
    spread: float = 1.0  # of the values of q, k and v
    loss: str = "out"  # "out", "lse" or "both"
    layout: str = "dense"
    index_dtype: torch.dtype = torch.int32
    max_seqlen: object = None
    options: dict = dataclasses.field(default_factory=dict)
    parents: list | None = None
    bidirectional: list | None = None


@dataclasses.dataclass
class Problem(Inputs):
    """On the CPU. Rows that no sequence uses hold NaN, in the upstream gradients too."""

    layout: str = "dense"
    max_seqlen: object = None


def boundaries(lengths, start=0, dtype=torch.int32):
    return torch.tensor([*itertools.accumulate(lengths, initial=start)], dtype=dtype)


def draw(case, seed=0):
    rng = torch.Generator().manual_seed(seed)
    heads, kv_heads = case.heads
    value_size = case.value_size or case.size
    key_lengths = case.lengths if case.key_lengths is None else case.key_lengths
    cu_q, cu_k = (
        boundaries(x, case.unused[0], case.index_dtype) for x in (case.lengths, key_lengths)
    )

    def rows(cu, used, *shape, spread=1.0, dtype=case.dtype):
        x = torch.full((int(cu[-1]) + case.unused[1], *shape), torch.nan)
        for start, count in zip(cu[:-1].tolist(), used or cu.diff().tolist(), strict=True):
            x[start : start + count] = torch.randn(count, *shape, generator=rng) * spread
        return x.to(dtype)

    q = rows(cu_q, case.used_q, heads, case.size, spread=case.spread)
    k = rows(cu_k, case.used_k, kv_heads, case.size, spread=case.spread)
    v = rows(cu_k, case.used_k, kv_heads, value_size, spread=case.spread)
    dout = rows(cu_q, case.used_q, heads, value_size, spread=float(case.loss != "lse"))
    dlse = None
    if case.loss != "out":
        wide = torch.promote_types(case.dtype, torch.float32)
        dlse = rows(cu_q, case.used_q, heads, dtype=wide).T
        dlse = torch.ones_like(dlse) if case.loss == "lse" else dlse
    if case.layout == "broadcast gradient":
        dout = torch.ones_like(dout)

    options = {"cu_seqlens": cu_q, **case.options}
    if case.key_lengths is not None:
        options["cu_seqlens_k"] = cu_k
    for name, values in (
        ("seqused_q", case.used_q),
        ("seqused_k", case.used_k),
        ("parents", case.parents),
    ):
        if values is not None:
            options[name] = torch.tensor(values, dtype=case.index_dtype)
    if case.bidirectional is not None:
        options["bidirectional"] = torch.tensor(case.bidirectional, dtype=torch.bool)
    if case.alibi:
        shape = (heads,) if case.alibi == "head" else (len(case.lengths), heads)
        options["alibi_slopes"] = torch.rand(shape, generator=rng) * 0.3
    sinks = None
    if case.sinks:
        sinks = (
            torch.randn(heads, generator=rng) if case.sinks is True else torch.tensor(case.sinks)
        )
        sinks = sinks.to(torch.promote_types(case.dtype, torch.float32))
    return Problem(q, k, v, sinks, dout, dlse, options, case.layout, case.max_seqlen)


def solve(problem, target, attention=varattn.varlen_attention):
    """The output, the LSE and every gradient, back on the CPU."""

    def moved(x):
        return x.to(target.device) if isinstance(x, torch.Tensor) else x

    tensors = (moved(x) for x in (problem.q, problem.k, problem.v, problem.dout))
    q, k, v, dout = LAYOUTS[problem.layout](*tensors)
    inputs = {"dq": q, "dk": k, "dv": v, "dsinks": moved(problem.sinks)}
    inputs = {name: x.detach().requires_grad_() for name, x in inputs.items() if x is not None}
    torch.manual_seed(DROPOUT_SEED)
    with poisoned():
        out, lse = attention(
            inputs["dq"],
            inputs["dk"],
            inputs["dv"],
            max_seqlen=moved(problem.max_seqlen),
            sinks=inputs.get("dsinks"),
            return_lse=True,
            backend=target.backend,
            **{name: moved(x) for name, x in problem.options.items()},
        )
        ends = (
            ([out], [dout]) if problem.dlse is None else ([out, lse], [dout, moved(problem.dlse)])
        )
        grads = torch.autograd.grad(ends[0], list(inputs.values()), ends[1])
    results = {"out": out, "lse": lse, **dict(zip(inputs, grads, strict=True))}
    return {name: x.detach().cpu() for name, x in results.items()}


def _each(change):
    return lambda *tensors: tuple(map(change, tensors))


def _fused(q, k, v, dout):
    return (*torch.cat([q, k, v], dim=1).split([q.shape[1], k.shape[1], v.shape[1]], dim=1), dout)


def _off_by_one_element(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def _far_apart(*tensors):
    """The last third of the rows start past element 2^31. Untouched host pages cost no memory."""
    first = tensors[0]
    stride = 2**31 // (len(first) * 2 // 3) // 16 * 16 + 16
    if first.is_cuda and torch.cuda.mem_get_info()[0] < 1.1 * stride * len(first) * first.itemsize:
        pytest.skip("needs a GPU with more memory")
    storage = first.new_empty(stride * len(first))
    return tuple(
        storage.as_strided(x.shape, (stride, x.shape[2], 1), i * 4096).copy_(x)
        for i, x in enumerate(tensors)
    )


LAYOUTS = {
    "dense": _each(lambda x: x),
    "fused": _fused,
    "heads first": _each(lambda x: x.transpose(0, 1).contiguous().transpose(0, 1)),
    "spaced elements": _each(lambda x: x.repeat_interleave(2, dim=2)[..., ::2]),
    "odd strides": _each(lambda x: torch.nn.functional.pad(x, (0, 3), value=torch.nan)[..., :-3]),
    "misaligned": _each(_off_by_one_element),
    "far apart": _far_apart,
    "broadcast gradient": lambda q, k, v, dout: (q, k, v, dout.new_ones(()).expand(dout.shape)),
}
