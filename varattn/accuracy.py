"""The accuracy rule.

For each result, the largest error against the float64 reference is at most twice a baseline's
(three times for a gradient), plus a floor. The baseline is the worse of plain attention in the same
dtype and a twin that takes delta from the rounded output, as every flash backward does. The floor
is FLOOR x epsilon x the sum of the magnitudes of the result's terms. It covers cancellation: with
one key dQ is exactly 0, and plain attention makes no error at all.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from varattn import reference

# A result's terms each pass through about this many roundings: exponent, exp2, product and sum.
FLOOR = 4
Results = dict[str, Tensor]  # "out", "lse", "dq", "dk", "dv", and with sinks "dsinks"


class WrongResult(AssertionError):
    pass


@dataclasses.dataclass
class Inputs:
    """Of both passes."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    dout: Tensor
    dlse: Tensor | None
    options: dict[str, Any]  # those that the reference shares with varlen_attention


class Rule:
    """What the results for these inputs must be. `seed` is dropout's."""

    def __init__(self, problem: Inputs, seed: Tensor | None = None) -> None:
        options, self._dtype = {**problem.options, "seed": seed}, problem.q.dtype
        self._truth = _plain(problem, options, torch.float64)
        self._baselines = [_plain(problem, options, self._dtype), _twin(problem, options)]
        self._magnitudes = _magnitudes(problem, options)

    def judge(self, results: Results, names: Iterable[str] | None = None) -> None:
        """Raise unless it has every result, or else those that `names` lists, and all are right."""
        wanted = set(self._truth if names is None else names)
        if results.keys() != wanted:
            raise WrongResult(f"the results are {sorted(results)}, and not {sorted(wanted)}")
        for name, got in results.items():
            self._judge(name, got)

    def _judge(self, name: str, got: Tensor) -> None:
        want, magnitude = self._truth[name], self._magnitudes[name]
        wide = torch.promote_types(self._dtype, torch.float32)
        dtype = wide if name in ("lse", "dsinks") else self._dtype
        if (got.shape, got.dtype) != (want.shape, dtype):
            raise WrongResult(f"{name} is {got.dtype} of shape {tuple(got.shape)}")
        exact = magnitude == 0  # with no terms, a result is exactly 0, or -inf for the LSE
        if not torch.equal(got[exact].double(), want[exact]):
            raise WrongResult(f"{name} is not exact where it is empty")
        baseline = max(_largest((b[name] - want)[~exact]) for b in self._baselines if name in b)
        floor = FLOOR * torch.finfo(wide).eps * _largest(magnitude)
        allowed = (2 if name in ("out", "lse") else 3) * baseline + floor
        if not allowed < torch.inf:
            raise WrongResult(f"the baseline's {name} is not finite")
        if (error := _largest((got - want)[~exact])) > allowed:
            raise WrongResult(f"{name} is off by {error:.3g}; {allowed:.3g} is allowed")


@contextlib.contextmanager
def poisoned() -> Iterator[None]:
    """Fill every new output and workspace with NaN, so that an unwritten element shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _largest(x: Tensor) -> float:
    return float(x.abs().nan_to_num(torch.inf, torch.inf).max()) if x.numel() else 0.0


def _leaves(problem: Inputs, dtype: torch.dtype) -> Results:
    leaves = {"dq": problem.q, "dk": problem.k, "dv": problem.v}
    leaves = {name: x.to(dtype, copy=True).requires_grad_() for name, x in leaves.items()}
    if problem.sinks is not None:
        wide = torch.promote_types(dtype, torch.float32)
        leaves["dsinks"] = problem.sinks.to(wide, copy=True).requires_grad_()
    return leaves


def _gradients(leaves: Results, pairs: list[tuple[Tensor, Any]]) -> Results:
    pairs = [(x, grad.to(x.dtype)) for x, grad in pairs if grad is not None and x.requires_grad]
    if pairs:
        outputs, grads = zip(*pairs, strict=True)
        torch.autograd.backward(outputs, grads)
    return {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in leaves.items()}


def _plain(problem: Inputs, options: dict[str, Any], dtype: torch.dtype) -> Results:
    leaves = _leaves(problem, dtype)
    q, k, v = leaves["dq"], leaves["dk"], leaves["dv"]
    out, lse = reference.attention(q, k, v, sinks=leaves.get("dsinks"), **options)
    grads = _gradients(leaves, [(out, problem.dout), (lse, problem.dlse)])
    return {"out": out.detach(), "lse": lse.detach(), **grads}


def _pieces(problem: Inputs, leaves: Results, options: dict[str, Any]) -> Iterator[Any]:
    """For each sequence: its block, and P, LSE, V, dO and dLSE by query head."""
    dtype, heads = leaves["dq"].dtype, problem.q.shape[1]
    for block in reference.blocks(leaves["dq"], leaves["dk"], **options):
        with torch.no_grad():
            p, lse = reference.softmax(block.scores, leaves.get("dsinks"))
        v = reference.by_query_head(leaves["dv"][block.keys], heads)
        dout = problem.dout[block.queries].transpose(0, 1).to(dtype)
        dlse = torch.zeros_like(lse) if problem.dlse is None else problem.dlse[:, block.queries]
        yield block, p, lse, v, dout, dlse


def _twin(problem: Inputs, options: dict[str, Any]) -> Results:
    leaves, pairs = _leaves(problem, problem.q.dtype), []
    wide = torch.promote_types(problem.q.dtype, torch.float32)
    for block, p, lse, v, dout, dlse in _pieces(problem, leaves, options):
        out = (p * block.kept) @ v
        with torch.no_grad():
            delta = (dout.to(wide) * out).sum(2) - dlse
            ds = p * (dout.to(wide) @ v.to(wide).mT * block.kept - delta[..., None])
        pairs += [(out, dout), (block.scores, ds)]
        if problem.sinks is not None:
            p_sink = (problem.sinks[:, None] - lse).exp().nan_to_num()
            pairs.append((leaves["dsinks"], -(p_sink * delta).sum(1)))
    return _gradients(leaves, pairs)


@torch.no_grad()
def _magnitudes(problem: Inputs, options: dict[str, Any]) -> Results:
    """Each result with every one of its terms made positive."""
    leaves = _leaves(problem, torch.float64)
    tokens, heads, size = problem.q.shape
    scale = options.get("softmax_scale")
    scale = size**-0.5 if scale is None else abs(scale)
    sums = {name: torch.zeros_like(x) for name, x in leaves.items()}
    sums["out"] = leaves["dq"].new_zeros(problem.dout.shape)
    sums["lse"] = leaves["dq"].new_zeros(heads, tokens)

    def by_key_head(x: Tensor) -> Tensor:
        return x.unflatten(0, (problem.k.shape[1], -1)).sum(1).transpose(0, 1)

    for block, p, lse, v, dout, dlse in _pieces(problem, leaves, options):
        q = leaves["dq"][block.queries].transpose(0, 1).abs()
        k = reference.by_query_head(leaves["dk"][block.keys], heads).abs()
        out = (p * block.kept) @ v.abs()
        delta = (dout.abs() * out).sum(2) + dlse.abs()
        ds = p * (dout.abs() @ v.abs().mT * block.kept + delta[..., None])
        sums["out"][block.queries] = out.transpose(0, 1)
        lse_terms = 1 + lse.abs() + (p * scale * (q @ k.mT)).sum(2)
        sums["lse"][:, block.queries] = lse_terms.nan_to_num(posinf=0)
        sums["dq"][block.queries] = scale * (ds @ k).transpose(0, 1)
        sums["dk"][block.keys] += scale * by_key_head(ds.mT @ q)
        sums["dv"][block.keys] += by_key_head((p * block.kept).mT @ dout.abs())
        if problem.sinks is not None:
            sums["dsinks"] += ((problem.sinks[:, None] - lse).exp().nan_to_num() * delta).sum(1)
    return sums
