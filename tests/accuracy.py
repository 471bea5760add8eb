"""Holds a target's results to the accuracy rule."""

import torch

from tests.problem import DROPOUT_SEED, Case, draw, solve
from varattn.accuracy import Rule


def check(problem, target, **how):
    """Solve a problem on a target, and hold every result to the rule."""
    results = solve(problem, target, **how)
    judge(results, problem, target.device)
    return results


def judge(results, problem, device="cpu", names=None):
    """`results` must have every result, or else those that `names` lists."""
    torch.manual_seed(DROPOUT_SEED)
    Rule(problem, seed=torch.randint(2**62, (1,), device=device).cpu()).judge(results, names)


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
