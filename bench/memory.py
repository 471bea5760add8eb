"""Memory beyond inputs and outputs at 8k and 80k tokens, forward plus backward, on every backend.

With no GPU the Triton backend runs behind the stand-in driver: its allocations are real, and its
kernels, which allocate nothing, do not run.
"""

import contextlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import varattn
from tests.gpusim.driver import StandInDriver, active
from varattn.cli.console import default_device, hardware, table
from varattn.cli.memory import peak_bytes
from varattn.cli.workloads import draw_lengths

HEADS, KV_HEADS, SIZE, DTYPE = 2, 1, 64, torch.float32
TOKENS = (8_000, 80_000)


def boundaries(shape: str, tokens: int) -> Tensor:
    if shape == "one sequence":
        return torch.tensor([0, tokens])
    ends = torch.tensor([0, *draw_lengths("p3", tokens // 100)]).cumsum(0)
    return ends.clamp(max=tokens).unique()


def sdpa_once_a_sequence(q: Tensor, k: Tensor, v: Tensor, cu: Tensor) -> Tensor:
    parts = zip(
        *(x.transpose(0, 1)[None].split(cu.diff().tolist(), 2) for x in (q, k, v)), strict=True
    )
    outs = [scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True) for x in parts]
    return torch.cat(outs, 2)[0].transpose(0, 1)


def extra_bytes(attention: Callable[..., Tensor], cu: Tensor, device: torch.device) -> int:
    q, k, v, dout = (
        torch.randn(int(cu[-1]), heads, SIZE, dtype=DTYPE, device=device, requires_grad=True)
        for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
    )
    cu = cu.to(device)
    peak = peak_bytes(lambda: torch.autograd.grad(attention(q, k, v, cu), (q, k, v), dout), device)
    return peak - sum(x.nbytes for x in (q, k, v, dout))  # the sizes of dq, dk, dv and out


def main() -> None:
    device = default_device()
    ours = {
        name: partial(varattn.varlen_attention, causal=True, backend=name)
        for name in ("triton", "cpu", "torch")
    }
    rows = [["pack", "backend", "MB at 8k", "MB at 80k", "growth", "of SDPA's at 80k"]]
    with contextlib.nullcontext() if device.type == "cuda" else active(StandInDriver("sm_80")):
        for shape in ("p3 lengths", "one sequence"):
            packs = [boundaries(shape, tokens) for tokens in TOKENS]
            used = {
                name: [
                    extra_bytes(f, cu, torch.device("cpu") if name == "cpu" else device)
                    for cu in packs
                ]
                for name, f in {**ours, "SDPA once a sequence": sdpa_once_a_sequence}.items()
            }
            peer = used["SDPA once a sequence"][1]
            for name, (small, large) in used.items():
                figures = f"{small / 1e6:.2f}", f"{large / 1e6:.2f}", f"{large / small:.1f}x"
                rows.append([shape, name, *figures, f"{large / peer:.2f}"])
    print(f"{hardware(device)}; {HEADS} heads on {KV_HEADS}, D = {SIZE}, {DTYPE}, causal\n")
    print(table(rows, left=2))


if __name__ == "__main__":
    main()
