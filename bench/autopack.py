"""`varattn.autopack` under Trainer and TRL's trainers, beside the same script with `sdpa`.

Each run has a process of its own, and they take turns at each step. Exits with 1 if a loss differs.

Examples are cut to what the padded run can hold: 1,024 tokens, or 768 in `dpo`, whose rejected
answer is the next row's. `lora` has an adapter on every linear layer, and checkpointing. `grpo` has
completions of 64 tokens.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from typing import Any
from unittest import mock

import transformers

from bench import jobs
from bench.jobs import AUTOPACK, FLATTENED, SDPA
from varattn.cli.compare.training import peak_bytes
from varattn.cli.console import default_device, hardware, progress, table
from varattn.hf.autopack import stage

_SAME_LOSS = 1e-5


class _Turns(transformers.TrainerCallback):
    """Waits for its turn before each step, and then sends the step's figures."""

    def __init__(self, trainer: Any, pipe: Any) -> None:
        self.pipe, self.start, self.tokens, self.packing = pipe, 0.0, 0, 0.0
        prepare, pack = trainer._prepare_inputs, stage.plan

        def pack_timed(*arguments: Any) -> Any:
            before = time.perf_counter()
            packing = pack(*arguments)
            self.packing += time.perf_counter() - before
            return packing

        def prepare_untimed(inputs: Any) -> Any:
            """GRPO generates here, which is no part of its training step."""
            before = time.perf_counter()
            inputs = prepare(inputs)
            self.start += time.perf_counter() - before
            self.packing = 0.0
            masks = [inputs.get(f"{x}_mask") for x in ("attention", "prompt", "completion")]
            self.tokens = sum(int(x.sum()) for x in masks if x is not None)
            return inputs

        trainer._prepare_inputs = prepare_untimed
        mock.patch.object(stage, "plan", pack_timed).start()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.pipe.recv()
        self.start = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            seconds, peak = time.perf_counter() - self.start, peak_bytes(default_device())
            figures = {"seconds": seconds, "tokens": self.tokens, "packing": self.packing}
            self.pipe.send({**logs, **figures, "peak": peak})


def _train(options: argparse.Namespace, run: str, pipe: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trainer = jobs.trainer_of(options, run, 1, output_dir=folder)
        trainer.add_callback(_Turns(trainer, pipe))
        trainer.train()


def main() -> int:
    options = jobs.parser(__doc__, steps=16).parse_args()
    spawn, pipes = multiprocessing.get_context("spawn"), {}
    for run in [SDPA, AUTOPACK, *[FLATTENED] * (options.job in ("sft", "lora"))]:
        pipes[run], theirs = spawn.Pipe()
        spawn.Process(target=_train, args=(options, run, theirs), daemon=True).start()
        theirs.close()
    steps: dict[str, list[dict[str, float]]] = {run: [] for run in pipes}
    for done in range(1, options.steps + 1):
        for run in pipes if done % 2 else reversed(pipes):
            pipes[run].send("go")
            steps[run].append(pipes[run].recv())
        progress(done, options.steps, "steps")

    def gap(run: str, name: str) -> float:
        return max(abs(a[name] - b[name]) for a, b in zip(steps[run], steps[SDPA], strict=True))

    tokens = sum(step["tokens"] for step in steps[SDPA])
    rates = {run: tokens / sum(step["seconds"] for step in each) for run, each in steps.items()}
    rows = [["run", "real tokens a second", "speed", "peak GB", "loss gap", "gradient norm gap"]]
    for run, rate in rates.items():
        peak = (steps[run][-1]["peak"] or 0) / 1e9
        figures = (f"{rate:,.0f}", f"{rate / rates[SDPA]:.2f}", f"{peak:.1f}")
        rows.append([run, *figures, f"{gap(run, 'loss'):.1e}", f"{gap(run, 'grad_norm'):.1e}"])
    print(f"{hardware(default_device())}; {tokens:,} real tokens\n\n{table(rows)}")
    share = max(step["packing"] / step["seconds"] for step in steps[AUTOPACK])
    print(f"Looking for hooks and finding prefixes took at most {share:.2%} of a step.")
    return int(not all(gap(run, "loss") <= _SAME_LOSS for run in steps))


if __name__ == "__main__":
    sys.exit(main())
