"""The CPU kernel against its targets. Every figure is a ratio within one run, causal.

`varattn bench` checks the results. This exits with 1 if a target is missed.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import varattn
from varattn.backends.cpu import instruction_set
from varattn.cli.bench.measure import median_seconds
from varattn.cli.bench.peers import OURS, PEERS, Peer
from varattn.cli.bench.problem import Problem, Shape
from varattn.cli.bench.race import Runner
from varattn.cli.console import hardware, positive_float, table
from varattn.cli.workloads import lengths_of

CPU = torch.device("cpu")
SHAPES = (Shape(9, 3, 64, torch.float32, CPU), Shape(32, 8, 128, torch.float32, CPU))
PEER = "sdpa-each"
# The lengths, and the targets for both passes and for the forward alone.
AGAINST_PEER = {
    "p3": (lengths_of("p3", False), 2.0, 1.8),
    "gsm8k": (lengths_of("gsm8k", False), 2.0, 1.8),
    "128 x 24": ([24] * 128, 3.0, None),
    "2,048": ([2048], 1.15, None),
    "8,192": ([8192], 1.15, None),
}


class Figure(NamedTuple):
    what: str
    ratio: float
    target: float


def against_the_peer(shape: Shape, seconds: float) -> Iterator[Figure]:
    for name, (lengths, both, forward) in AGAINST_PEER.items():
        problem = Problem(lengths, shape)
        ours, peer = (Runner(PEERS[x](problem), problem) for x in (OURS, PEER))
        times = median_seconds({OURS: ours.both, PEER: peer.both}, CPU, seconds)
        rate = (problem.forward_flops + problem.backward_flops) / times[OURS] / 1e9
        yield Figure(f"{name}, at {rate:.0f} GFLOP/s", times[PEER] / times[OURS], both)
        if forward:
            yield Figure(
                f"{name}, forward alone", _speed(ours.forward, peer.forward, seconds), forward
            )


def _job(lengths: list[int], shape: Shape, **options: Any) -> Callable[[], object]:
    problem = Problem(lengths, shape)
    attend = functools.partial(
        varattn.varlen_attention, cu_seqlens=problem.cu_seqlens, causal=True, **options
    )
    return Runner(Peer(attend), problem).both


def _speed(job: Callable[[], object], base: Callable[[], object], seconds: float) -> float:
    times = median_seconds({"job": job, "base": base}, CPU, seconds)
    return times["base"] / times["job"]


def in_16_bits(shape: Shape, seconds: float) -> Iterator[Figure]:
    for name, with_pairs in (("p3", 1.3), ("gsm8k", 1.3), ("2,048", 1.5)):
        lengths = AGAINST_PEER[name][0]
        for dtype in (torch.bfloat16, torch.float16):
            jobs = _job(lengths, shape._replace(dtype=dtype)), _job(lengths, shape)
            has_pairs = dtype == torch.bfloat16 and instruction_set() == "avx512_bf16"
            target = with_pairs if has_pairs else 0.9
            yield Figure(f"{name}, {dtype} over float32", _speed(*jobs, seconds), target)


def at_head_size_512(shape: Shape, seconds: float) -> Iterator[Figure]:
    """With Gemma 4's heads, whatever the shape has."""
    if shape != SHAPES[-1]:
        return
    large = shape._replace(heads=8, kv_heads=2, head_size=512)
    for name in ("p3", "gsm8k"):
        problem = Problem(lengths := AGAINST_PEER[name][0], large)
        ours, peer = (Runner(PEERS[x](problem), problem).both for x in (OURS, PEER))
        yield Figure(f"{name}, 8 heads on 2 at D = 512", _speed(ours, peer, seconds), 1.5)
        share = 4 * _speed(ours, _job(lengths, large._replace(head_size=128)), seconds)
        yield Figure(f"{name}, their FLOP rate over that at D = 128", share, 0.8)


def on_two_threads(shape: Shape, seconds: float) -> Iterator[Figure]:
    def on(threads: int, job: Callable[[], object]) -> None:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        job()
        torch.set_num_threads(before)

    one_key_head = shape._replace(heads=shape.heads // shape.kv_heads, kv_heads=1)
    jobs = {
        "p3": _job(AGAINST_PEER["p3"][0], shape),
        "4,096, one key head": _job([4096], one_key_head),
    }
    for name, job in jobs.items():
        two, one = (functools.partial(on, threads, job) for threads in (2, 1))
        yield Figure(f"{name}, two threads over one", _speed(two, one, seconds), 1.8)


def in_proportion(shape: Shape, seconds: float) -> Iterator[Figure]:
    """1 is exactly in proportion. A tenth is allowed for."""
    band, whole = sum(min(i + 1, 256) for i in range(8192)), 512 * 513 // 2 * 8
    jobs = _job([8192], shape, window_size=(255, 0)), _job([512] * 8, shape)
    what = "a window of 256 on 8,192, scores a second over 8 x 512's"
    yield Figure(what, _speed(*jobs, seconds) * band / whole, 0.9)

    jobs = _job([24] * 1280, shape), _job([24] * 128, shape)
    yield Figure("1,280 x 24, sequences a second over 128's", _speed(*jobs, seconds) * 10, 0.9)

    long, short = [
        _job([1] * n, shape, window_size=(15, 0), parents=torch.arange(n) - 1) for n in (5000, 500)
    ]
    yield Figure(
        "a windowed chain of 5,000, links a second over 500's",
        _speed(long, short, seconds) * 10,
        0.9,
    )

    # Scores then spread over hundreds, so that many probabilities are denormal.
    jobs = _job([1024], shape, softmax_scale=30 * shape.head_size**-0.5), _job([1024], shape)
    yield Figure("very negative scores over ordinary ones", _speed(*jobs, seconds), 0.9)


PARTS = {
    "peer": against_the_peer,
    "dtypes": in_16_bits,
    "large": at_head_size_512,
    "threads": on_two_threads,
    "scaling": in_proportion,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=positive_float, default=1.5, help="for each figure (1.5)")
    options = parser.parse_args()
    print(f"{hardware(CPU)}, {instruction_set()}; torch {torch.__version__}; the peer is {PEER}")
    missed = False
    for shape in SHAPES:
        figures = [x for part in options.parts for x in PARTS[part](shape, options.seconds)]
        missed |= any(x.ratio < x.target for x in figures)
        rows = [
            [x.what, f"{x.ratio:.2f}", f"{x.target:g}", "missed" * (x.ratio < x.target)]
            for x in figures
        ]
        title = "{} heads on {}, D = {}".format(*shape)
        print(f"\n{table([[title, 'ratio', 'target', ''], *rows])}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
