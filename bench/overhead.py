"""The microseconds that our Python adds to Triton's own launch, behind the stand-in driver."""

import collections
import functools
from collections.abc import Callable
from unittest import mock

import torch
import triton

import varattn
from tools.gpusim.driver import StandInDriver, active
from varattn import backends, ops
from varattn.cli.bench.measure import median_seconds
from varattn.cli.console import hardware, table

CPU = torch.device("cpu")


def main() -> None:
    q, k, v = (
        torch.zeros(64, h, 128, dtype=torch.bfloat16, requires_grad=True) for h in (32, 8, 8)
    )
    cu = torch.tensor([0, 20, 64], dtype=torch.int32)
    call = functools.partial(varattn.varlen_attention, q, k, v, cu, 44, causal=True)

    with (
        active(StandInDriver("sm_90")) as driver,
        # As on a GPU: Triton is the automatic choice, and nobody reads the boundaries.
        mock.patch.multiple(backends, kernels_for=lambda _: ("triton", "cuda")),
        mock.patch.object(ops, "read_sequences", id),
    ):
        driver.launches = collections.deque(maxlen=1)
        run = triton.JITFunction.run
        with mock.patch.object(triton.JITFunction, "run", autospec=True, side_effect=run) as spy:
            call()
        jobs: dict[str, Callable[[], object]] = {
            "Triton's launch alone": functools.partial(
                run, *spy.call_args.args, **spy.call_args.kwargs
            ),
            "a whole forward call": call,
        }
        seconds = median_seconds(jobs, CPU, seconds_each=2)
    alone = seconds["Triton's launch alone"]
    rows = [
        [n, f"{s * 1e6:.1f}", f"{(s - alone) * 1e6:.1f}", f"{s / alone:.2f}"]
        for n, s in seconds.items()
    ]
    print(
        f"{hardware(CPU)}; torch {torch.__version__}, Triton {triton.__version__}; with autograd\n"
    )
    print(table([["", "microseconds", "ours", "ratio"], *rows]))


if __name__ == "__main__":
    main()
