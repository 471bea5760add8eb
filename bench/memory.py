"""Memory beyond inputs and outputs at 8k and 80k tokens, forward plus backward, on every backend.

With no GPU the Triton and CUDA backends run behind stand-in drivers: their allocations are real,
and their kernels, which allocate nothing, do not run.
"""

import argparse
import contextlib
import os
from unittest import mock

import torch

from tools.gpusim.cuda_driver import CudaDriver, attached
from tools.gpusim.driver import StandInDriver, active
from varattn.backends.cuda.variants import MAX_HEAD_SIZE
from varattn.cli.bench.measure import peak_bytes
from varattn.cli.bench.peers import OURS, PEERS
from varattn.cli.bench.problem import Problem, Shape
from varattn.cli.bench.race import Runner
from varattn.cli.console import default_device, hardware, positive_int, table
from varattn.cli.workloads import draw_lengths

TOKENS = (8_000, 80_000)
PACKS = ("p3", "one-sequence")
PEER = "sdpa-each"


def lengths_of(pack: str, tokens: int) -> list[int]:
    if pack == "one-sequence":
        return [tokens]
    ends = torch.tensor([0, *draw_lengths("p3", tokens // 100)]).cumsum(0)
    return ends.clamp(max=tokens).unique().diff().tolist()


def extra_bytes(name: str, lengths: list[int], shape: Shape) -> int:
    shape = shape._replace(device=torch.device("cpu")) if name == "cpu" else shape
    shape = shape._replace(dtype=torch.float16) if name == "cuda" else shape
    problem = Problem(lengths, shape)
    runner = Runner(PEERS[PEER if name == PEER else OURS](problem), problem)
    with mock.patch.dict(os.environ, VARATTN_BACKEND=name):
        peak = peak_bytes(runner.both, shape.device)
    return peak - sum(x.nbytes for x in (*runner.inputs, runner.dout))  # dq, dk, dv and out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head-size", type=positive_int, default=64)
    parser.add_argument("--packs", nargs="+", choices=PACKS, default=PACKS)
    options = parser.parse_args()
    size = options.head_size
    shape = Shape(2, 1, size, torch.float32, default_device())
    names = ["triton", *["cuda"] * (size <= MAX_HEAD_SIZE), "cpu", "torch", PEER]
    print(f"{hardware(shape.device)}; causal, 2 heads on 1, head size {size}, float32")
    print("cuda runs in float16\n", flush=True)
    rows = [["pack", "backend", "MB at 8k", "MB at 80k", "growth", f"of {PEER} at 80k"]]
    on_gpu = shape.device.type == "cuda"
    with contextlib.ExitStack() as stack:
        if not on_gpu:
            stack.enter_context(active(StandInDriver("sm_80")))
            stack.enter_context(attached(CudaDriver("sm_75"), runs=False))
        for pack in options.packs:
            used = {
                name: [extra_bytes(name, lengths_of(pack, tokens), shape) for tokens in TOKENS]
                for name in names
            }
            for name, (small, large) in used.items():
                figures = f"{small / 1e6:.2f}", f"{large / 1e6:.2f}", f"{large / small:.1f}x"
                rows.append([pack, name, *figures, f"{large / used[PEER][1]:.2f}"])
    print(table(rows, left=2))


if __name__ == "__main__":
    main()
