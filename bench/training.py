"""Fine-tuning speed, with the runs of `varattn compare` taking turns at each step.

Drift in the machine's speed then touches all runs alike. Each has a process of its own: in a
shared one, a run would reuse memory that the last had just freed. Exits with 1 if losses differ.
"""

import argparse
import contextlib
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from varattn.cli.compare.arms import BASELINE, OURS, Batch, Job
from varattn.cli.compare.training import Run, peak_bytes
from varattn.cli.console import default_device, hardware, progress, table
from varattn.cli.data import Data
from varattn.cli.pretrained import load_tokenizer

NAMES = (BASELINE, "packed-sdpa", OURS)
EXAMPLES, BATCH, LONGEST = 64, 4, 1024
_SAME_LOSS = 1e-4

_run: Run  # of this process


def _start(name: str, job: Job) -> None:
    global _run
    _run = Run(name, job)
    _run.step([ids[:16] for ids in job.batches[0]])  # pays for imports and the optimizer's state
    _run.slots = 0


def _step(batch: Batch) -> tuple[float, float]:
    start = time.perf_counter()
    return _run.step(batch), time.perf_counter() - start


def _totals() -> tuple[int, int]:
    return _run.slots, peak_bytes(_run.device) or 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a file of examples, as for varattn compare")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    options = parser.parse_args()
    whole = Data(options.data).token_ids(load_tokenizer(options.model), EXAMPLES)
    examples = [ids[:LONGEST] for ids in whole]
    batches = [examples[start : start + BATCH] for start in range(0, len(examples), BATCH)]
    job = Job(options.model, "float32", None, 2e-5, 0, batches, [])

    seconds, worst = dict.fromkeys(NAMES, 0.0), 0.0
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in NAMES}
        for name, worker in workers.items():
            worker.submit(_start, name, job).result()
        for done, batch in enumerate(batches, start=1):
            losses = []
            for name in NAMES if done % 2 else reversed(NAMES):
                loss, taken = workers[name].submit(_step, batch).result()
                losses.append(loss)
                seconds[name] += taken
            worst = max(worst, max(losses) - min(losses))
            progress(done, len(batches), "steps")
        totals = {name: worker.submit(_totals).result() for name, worker in workers.items()}

    tokens = sum(map(len, examples))
    rows = [["run", "tokens processed", "real tokens a second", "speed", "peak GB"]]
    for name, (slots, peak) in totals.items():
        rate, speed = tokens / seconds[name], seconds[BASELINE] / seconds[name]
        rows.append([name, f"{slots:,}", f"{rate:,.0f}", f"{speed:.2f}", f"{peak / 1e9:.1f}"])
    print(f"{hardware(default_device())}\n\n{table(rows)}\n\nLosses differ by at most {worst:.1e}.")
    return int(not worst <= _SAME_LOSS)


if __name__ == "__main__":
    sys.exit(main())
