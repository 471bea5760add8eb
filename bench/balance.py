"""`varattn.balance` beside the same script without it, and beside transformers' `batch_rebalance`.

The runs follow each other, and a run's ranks share out the cores. Exits with 1 if a loss differs.
"""

import argparse
import os
import sys
import tempfile
import time
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

import varattn
from bench import jobs
from varattn.cli.compare.training import peak_bytes
from varattn.cli.console import default_device, hardware, positive_int, table

PADDED, REBALANCED, PACKED, BALANCED = "padded", "batch_rebalance", "packed", "balanced"
_SAME_LOSS = 1e-4


class _Steps(transformers.TrainerCallback):
    """Notes each step's time, its loss, and the tokens that this rank computed with gradients."""

    def __init__(self) -> None:
        self.steps, self.start, self.tokens = list[tuple[float, float, int]](), 0.0, 0
        embed = torch.nn.functional.embedding

        def counted(ids: torch.Tensor, *arguments: Any) -> torch.Tensor:
            self.tokens += ids.numel() * torch.is_grad_enabled()
            return embed(ids, *arguments)

        mock.patch.object(torch.nn.functional, "embedding", counted).start()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start, self.tokens = time.perf_counter(), 0

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.steps.append((time.perf_counter() - self.start, logs["loss"], self.tokens))


def _train(options: argparse.Namespace, run: str) -> tuple[list[Any], int]:
    packed = jobs.FLATTENED if options.job in ("sft", "lora") else jobs.AUTOPACK
    settings = {"gradient_accumulation_steps": options.accumulation}
    settings |= {"use_cpu": default_device().type == "cpu", "ddp_find_unused_parameters": False}
    settings |= {"train_sampling_strategy": REBALANCED} if run == REBALANCED else {}
    with tempfile.TemporaryDirectory() as folder:
        how, batches = (
            packed if run in (PACKED, BALANCED) else jobs.SDPA,
            options.ranks * options.accumulation,
        )
        trainer = jobs.trainer_of(options, how, batches, output_dir=folder, **settings)
        trainer.add_callback(noted := _Steps())
        (varattn.balance(trainer) if run == BALANCED else trainer).train()
    return noted.steps, peak_bytes(trainer.args.device) or 0


def main() -> int:
    parser = jobs.parser(__doc__, steps=8)
    parser.add_argument("--ranks", type=positive_int, default=2, help="(2)")
    parser.add_argument("--accumulation", type=positive_int, default=4, help="(4)")
    parser.add_argument("--padded", action="store_true", help="also time plain padding")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(max(torch.get_num_threads() // options.ranks, 1))
    how: dict[str, Any] = {
        "rdzv_backend": "c10d",
        "rdzv_endpoint": "127.0.0.1:0",
        "max_restarts": 0,
    }
    launch = LaunchConfig(1, 1, options.ranks, local_addr="127.0.0.1", **how)

    # The peer needs input_ids in the data, which DPO's and GRPO's lack.
    runs = [PACKED, BALANCED] + [REBALANCED] * (options.job in ("sft", "lora"))
    rows, seconds, losses = (
        [["run", "seconds", "speed", "tokens", "busiest rank", "peak GB"]],
        {},
        {},
    )
    for run in runs + [PADDED] * options.padded:
        steps, peaks = zip(*elastic_launch(launch, _train)(options, run).values(), strict=True)
        times, each_loss, tokens = np.moveaxis(np.array(steps), 2, 0)  # each [rank][step]
        seconds[run], losses[run] = times.max(0).sum(), each_loss[0]
        rows.append([
            run, f"{seconds[run]:.1f}", f"{seconds[PACKED] / seconds[run]:.2f}",
            f"{tokens.sum():,.0f}", f"{tokens.max(0).sum() / tokens.mean(0).sum():.3f}",
            f"{max(peaks) / 1e9:.2f}",
        ])  # fmt: skip
    gap = np.abs(losses[BALANCED] - losses[PACKED]).max()
    print(f"{hardware(default_device())}\n\n{table(rows)}\nThe losses differ by {gap:.1e}.")
    return int(not gap <= _SAME_LOSS)


if __name__ == "__main__":
    sys.exit(main())
