"""Memory beyond inputs and outputs at 8k and 80k tokens, forward plus backward, on every backend.

With no GPU the Triton and CUDA backends run behind stand-in drivers: their allocations are real,
and their kernels, which allocate nothing, do not run.
"""

import contextlib
import os
from unittest import mock

import torch

from tools.gpusim.cuda_driver import CudaDriver, attached
from tools.gpusim.driver import StandInDriver, active
from varattn.cli.bench.measure import peak_bytes
from varattn.cli.bench.peers import OURS, PEERS
from varattn.cli.bench.problem import Problem, Shape
from varattn.cli.bench.race import Runner
from varattn.cli.console import default_device, hardware, table
from varattn.cli.workloads import draw_lengths

SHAPE = Shape(2, 1, 64, torch.float32, default_device())
TOKENS = (8_000, 80_000)
PEER = "sdpa-each"


def lengths_of(pack: str, tokens: int) -> list[int]:
    if pack == "one sequence":
        return [tokens]
    ends = torch.tensor([0, *draw_lengths("p3", tokens // 100)]).cumsum(0)
    return ends.clamp(max=tokens).unique().diff().tolist()


def extra_bytes(name: str, lengths: list[int]) -> int:
    shape = SHAPE._replace(device=torch.device("cpu")) if name == "cpu" else SHAPE
    shape = shape._replace(dtype=torch.float16) if name == "cuda" else shape
    problem = Problem(lengths, shape)
    runner = Runner(PEERS[PEER if name == PEER else OURS](problem), problem)
    with mock.patch.dict(os.environ, VARATTN_BACKEND=name):
        peak = peak_bytes(runner.both, shape.device)
    return peak - sum(x.nbytes for x in (*runner.inputs, runner.dout))  # dq, dk, dv and out


def main() -> None:
    print(f"{hardware(SHAPE.device)}; causal, 2 heads on 1, head size 64, float32")
    print("cuda runs in float16\n", flush=True)
    rows = [["pack", "backend", "MB at 8k", "MB at 80k", "growth", f"of {PEER} at 80k"]]
    on_gpu = SHAPE.device.type == "cuda"
    with contextlib.ExitStack() as stack:
        if not on_gpu:
            stack.enter_context(active(StandInDriver("sm_80")))
            stack.enter_context(attached(CudaDriver("sm_75"), runs=False))
        for pack in ("p3 lengths", "one sequence"):
            used = {
                name: [extra_bytes(name, lengths_of(pack, tokens)) for tokens in TOKENS]
                for name in ("triton", "cuda", "cpu", "torch", PEER)
            }
            for name, (small, large) in used.items():
                figures = f"{small / 1e6:.2f}", f"{large / 1e6:.2f}", f"{large / small:.1f}x"
                rows.append([pack, name, *figures, f"{large / used[PEER][1]:.2f}"])
    print(table(rows, left=2))


if __name__ == "__main__":
    main()
