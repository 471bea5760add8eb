"""The accuracy rule.

For each result, the largest error against the float64 reference is at most twice a baseline's
(three times for a gradient), plus a floor. The baseline is the worse of plain attention in the same
dtype and a twin that takes delta from the rounded output, as every flash backward does. The floor
is FLOOR x epsilon x the sum of the magnitudes of the result's terms. It covers cancellation: with
one key dQ is exactly 0, and plain attention makes no error at all.
"""

import torch

from tests.problem import DROPOUT_SEED, Case, draw, solve
from varattn import reference

# A result's terms each pass through about this many roundings: exponent, exp2, product and sum.
FLOOR = 4


def check(problem, target, **how):
    """Solve a problem on a target, and hold every result to the rule."""
    results = solve(problem, target, **how)
    judge(results, problem, target.device)
    return results


def judge(results, problem, device="cpu", names=None):
    """`results` must have every result, or else those that `names` lists."""
    torch.manual_seed(DROPOUT_SEED)
    options = {**problem.options, "seed": torch.randint(2**62, (1,), device=device).cpu()}
    dtype = problem.q.dtype
    truth = _plain(problem, options, torch.float64)
    baselines = [_plain(problem, options, dtype), _twin(problem, options)]
    magnitudes = _magnitudes(problem, options)
    wide = torch.promote_types(dtype, torch.float32)

    truth = truth if names is None else {name: truth[name] for name in names}
    assert results.keys() == truth.keys()
    for name, want in truth.items():
        got = results[name]
        assert got.shape == want.shape, name
        assert got.dtype == {"lse": wide, "dsinks": wide}.get(name, dtype), name
        # With no terms, a result is exactly 0, or -inf for the LSE.
        exact = magnitudes[name] == 0
        assert torch.equal(got[exact].double(), want[exact]), (
            f"{name} is not exact where it is empty"
        )
        baseline = max(_largest((b[name] - want)[~exact]) for b in baselines if name in b)
        floor = FLOOR * torch.finfo(wide).eps * _largest(magnitudes[name])
        allowed = (2 if name in ("out", "lse") else 3) * baseline + floor
        assert allowed < torch.inf, f"the baseline's {name} is not finite"
        error = _largest((got - want)[~exact])
        assert error <= allowed, f"{name} is off by {error:.3g}; {allowed:.3g} is allowed"


def check_huge_logits(tokens, size, target):
    """Logits of 2^40, which have a known answer. In float16 they are 2^32, from q and k alone."""
    dtype = target.dtype(torch.bfloat16)
    problem = draw(Case([tokens], heads=(1, 1), size=size, dtype=dtype))
    for x in (problem.q, problem.k, problem.v):
        x.fill_(133120 if dtype == torch.bfloat16 else 1 if x is problem.v else 8320)
    results = solve(problem, target)
    assert torch.equal(results["out"], problem.v)
    mean_dout = problem.dout.float().mean(0, keepdim=True).expand(tokens, -1, -1)
    assert torch.equal(results["dv"], mean_dout.to(dtype))
    assert all(x.isfinite().all() for x in results.values())


def _largest(x):
    return float(x.abs().nan_to_num(torch.inf, torch.inf).max()) if x.numel() else 0.0


def _leaves(problem, dtype):
    leaves = {"dq": problem.q, "dk": problem.k, "dv": problem.v}
    leaves = {name: x.to(dtype, copy=True).requires_grad_() for name, x in leaves.items()}
    if problem.sinks is not None:
        wide = torch.promote_types(dtype, torch.float32)
        leaves["dsinks"] = problem.sinks.to(wide, copy=True).requires_grad_()
    return leaves


def _gradients(leaves, pairs):
    pairs = [(x, grad.to(x.dtype)) for x, grad in pairs if grad is not None and x.requires_grad]
    if pairs:
        torch.autograd.backward(*zip(*pairs, strict=True))
    return {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in leaves.items()}


def _plain(problem, options, dtype):
    leaves = _leaves(problem, dtype)
    q, k, v = leaves["dq"], leaves["dk"], leaves["dv"]
    out, lse = reference.attention(q, k, v, sinks=leaves.get("dsinks"), **options)
    grads = _gradients(leaves, [(out, problem.dout), (lse, problem.dlse)])
    return {"out": out.detach(), "lse": lse.detach(), **grads}


def _pieces(problem, leaves, options):
    """For each sequence: its block, and P, LSE, V, dO and dLSE by query head."""
    dtype, heads = leaves["dq"].dtype, problem.q.shape[1]
    for block in reference.blocks(leaves["dq"], leaves["dk"], **options):
        with torch.no_grad():
            p, lse = reference.softmax(block.scores, leaves.get("dsinks"))
        v = reference.by_query_head(leaves["dv"][block.keys], heads)
        dout = problem.dout[block.queries].transpose(0, 1).to(dtype)
        dlse = torch.zeros_like(lse) if problem.dlse is None else problem.dlse[:, block.queries]
        yield block, p, lse, v, dout, dlse


def _twin(problem, options):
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
def _magnitudes(problem, options):
    """Each result with every one of its terms made positive."""
    leaves = _leaves(problem, torch.float64)
    tokens, heads, size = problem.q.shape
    scale = options.get("softmax_scale")
    scale = size**-0.5 if scale is None else abs(scale)
    sums = {name: torch.zeros_like(x) for name, x in leaves.items()}
    sums["out"] = torch.zeros(problem.dout.shape, dtype=torch.float64)
    sums["lse"] = torch.zeros(heads, tokens, dtype=torch.float64)

    def by_key_head(x):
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
