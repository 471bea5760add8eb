"""Moves a problem's keys and values into shuffled pages, among NaN."""

import random

import torch

import varattn
from tests.problem import DROPOUT_SEED
from varattn.accuracy import poisoned

UNUSED_ENTRY = -(10**6)


def key_spans(options):
    cu = options.get("cu_seqlens_k", options["cu_seqlens"])
    return cu[:-1].tolist(), options.get("seqused_k", cu.diff()).tolist()


def paged(problem, page_size, heads_first=False):
    """The caches and their block table. There is a spare page, and a spare column."""
    starts, lengths = key_spans(problem.options)
    counts = [-(-length // page_size) for length in lengths]
    free = random.Random(0).sample(range(sum(counts) + 1), sum(counts))
    table = torch.full((len(counts), max(counts, default=0) + 1), UNUSED_ENTRY)
    caches = [
        x.new_full((sum(counts) + 1, page_size, *x.shape[1:]), torch.nan)
        for x in (problem.k, problem.v)
    ]
    for row, start, length, count in zip(table, starts, lengths, counts, strict=True):
        row[:count] = torch.tensor([free.pop() for _ in range(count)])
        key = torch.arange(length)
        for cache, x in zip(caches, (problem.k, problem.v), strict=True):
            cache[row[key // page_size], key % page_size] = x[start : start + length]
    if heads_first:
        caches = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in caches]
    return *caches, table.to(problem.options["cu_seqlens"].dtype)


def forward(problem, target, page_size=None, **how):
    """The output and the LSE, from pages of this size or else from the pack."""
    k, v, options = problem.k, problem.v, {**problem.options, "sinks": problem.sinks}
    if page_size is not None:
        k, v, options["block_table"] = paged(problem, page_size, **how)
    options = {n: x.to(target.device) if torch.is_tensor(x) else x for n, x in options.items()}
    q, k, v = (x.to(target.device) for x in (problem.q, k, v))
    torch.manual_seed(DROPOUT_SEED)
    with poisoned():
        out, lse = varattn.varlen_attention(
            q, k, v, return_lse=True, backend=target.backend, **options
        )
    return {"out": out.cpu(), "lse": lse.cpu()}
