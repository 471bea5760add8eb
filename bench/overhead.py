"""The microseconds that our Python adds to Triton's own launch, behind the stand-in driver."""

import functools
from collections.abc import Callable
from unittest import mock

import torch
import triton

import varattn
from tests.gpusim.driver import StandInDriver, active
from varattn import ops
from varattn.cli.bench.measure import median_seconds
from varattn.cli.console import hardware, table

CPU = torch.device("cpu")


def main() -> None:
    q, k, v = (
        torch.zeros(64, h, 128, dtype=torch.bfloat16, requires_grad=True) for h in (32, 8, 8)
    )
    cu = torch.tensor([0, 20, 64], dtype=torch.int32)
    call = functools.partial(
        varattn.varlen_attention, q, k, v, cu, 44, causal=True, backend="triton"
    )

    def as_on_a_gpu() -> None:
        """There the boundaries are not read."""
        ops.read_sequences, reader = lambda call: None, ops.read_sequences  # type: ignore
        call()
        ops.read_sequences = reader

    with active(StandInDriver("sm_90")) as driver:
        driver.launches = mock.Mock(append=lambda launch: None)
        run = triton.JITFunction.run
        with mock.patch.object(triton.JITFunction, "run", autospec=True, side_effect=run) as spy:
            call()
        jobs: dict[str, Callable[[], object]] = {
            "Triton's launch alone": functools.partial(
                run, *spy.call_args.args, **spy.call_args.kwargs
            ),
            "a forward call, as on a GPU": as_on_a_gpu,
            "with the boundaries checked": call,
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
