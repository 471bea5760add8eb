"""Fine-tunes a Llama of random weights: padded, packed with two attention kernels, and autopacked.

Exits with 1 if a run fails, or its losses are not the padded run's.

The model has 1.1 billion weights, with fewer layers on a card of under 64 GB. Each step's loss must
be within 1% of the padded run's, and the first batch's token losses must differ by under a fifth of
what leaking documents cause.
"""

import argparse
import functools
import gc
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from varattn import internals
from varattn.cli.bench.peers import causal_sdpa_each, lacks_flash
from varattn.cli.compare import training
from varattn.cli.compare.arms import ARMS, BASELINE, OURS, Arm, Batch, Job
from varattn.cli.console import (
    default_device,
    first_line,
    hardware,
    positive_int,
    table,
    usual_half_type,
    versions,
)
from varattn.cli.workloads import FITS, draw_lengths

FLASH = "flash-attn-2"
# transformers takes any attention with "flash" in its name for a package to import.
RUNS = {BASELINE: ARMS[BASELINE], FLASH: Arm("torch_varlen", True), OURS: ARMS[OURS]}
RUNS["autopack"] = ARMS["autopack"]
_LONGEST, _LEARNING_RATE = 1024, 2e-5
# TinyLlama's shape, of 1.1 billion weights. With AdamW and a padded batch it needs about 45 GB.
_LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32}
_LLAMA |= {"num_key_value_heads": 4, "num_hidden_layers": 22, "vocab_size": 32000}
_TINY = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
_TINY |= {"num_key_value_heads": 2, "num_hidden_layers": 2, "vocab_size": 256}
_MEMORY_FOR_ALL_LAYERS = 64e9
# On random text the mean loss hardly notices documents that leak, so each token's loss is compared
# too. Its error must be under this share of what a leak causes.
_SHARE_OF_A_LEAK, _SAME_LOSS = 0.2, 0.01


def torch_flash(module: Any, *arguments: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """torch's copy of flash-attn 2, as a transformers attention function for one packed row."""
    q, k, v = (x[0].transpose(0, 1).to(arguments[2].dtype) for x in arguments[:3])
    cu, longest = kwargs["cu_seq_lens_q"], kwargs["max_length_q"]
    if q.is_cpu:  # a rehearsal, where that kernel does not exist
        return causal_sdpa_each(cu.diff().tolist(), q, k, v)[None], None
    attend = internals.aten_op("flash_attention_forward")
    return attend(q, k, v, cu, cu, longest, longest, 0.0, True, False)[0][None], None


def random_llama(shape: dict[str, int], attention: str | None) -> Any:
    config = transformers.LlamaConfig(**shape, max_position_embeddings=_LONGEST)
    with default_device():
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def random_batches(data: str, vocabulary: int, steps: int, size: int) -> list[Batch]:
    """Tokens follow Zipf's law, so that there is something to learn."""
    rng, lengths = np.random.RandomState(0), draw_lengths(data, steps * size)
    examples = [(rng.zipf(1.2, min(n, _LONGEST)) % vocabulary).tolist() for n in lengths]
    return [examples[start : start + size] for start in range(0, len(examples), size)]


@torch.no_grad()
def token_losses(run: training.Run, inputs: dict[str, Any]) -> Tensor:
    """The loss of each predicted token, in the examples' order."""
    labels = inputs.pop("labels")[:, 1:].to(run.device)
    scored = labels >= 0
    logits = run.forward(inputs).logits[:, :-1][scored].float()
    return torch.nn.functional.cross_entropy(logits, labels[scored], reduction="none").cpu()


def train(name: str, job: Job, shape: dict[str, int]) -> tuple[dict[str, Any], Tensor, float]:
    """A run's figures, its first batch's token losses, and how far a leak moves those."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    run = training.Run(name, job, RUNS[name], functools.partial(random_llama, shape))
    losses, leak = token_losses(run, run.collate(job.batches[0])), 0.0
    if name == BASELINE:  # the control: one row that has no boundaries at all
        row = training.packed(job.batches[0])
        row["attention_mask"] = torch.ones_like(row["input_ids"])
        leak = float((token_losses(run, row) - losses).abs().mean())
    return run.figures(), losses, leak


def compare(job: Job, shape: dict[str, int]) -> dict[str, dict[str, Any]]:
    """Each run's figures and whether it "agrees" with the padded one; or its "error"."""
    results: dict[str, dict[str, Any]] = {}
    want, leak = None, 0.0
    for name in RUNS:
        gc.collect()  # or the last run's model would count towards this one's memory
        try:
            figures, losses, its_leak = train(name, job, shape)
        except Exception as error:  # a T4 has no flash-attn, and the other runs still count
            results[name] = {"error": f"{type(error).__name__}: {first_line(error)}"}
            continue
        if name == BASELINE:
            want, leak = losses, its_leak
        results[name] = figures | {"agrees": False, "token_loss_error_of_a_leak": leak}
        if want is not None:
            token_error = float((losses - want).abs().mean())
            steps = np.array(figures["losses"]) / np.array(results[BASELINE]["losses"])
            same = token_error < _SHARE_OF_A_LEAK * leak and np.abs(steps - 1).max() < _SAME_LOSS
            results[name] |= {"token_loss_error": token_error, "agrees": bool(same)}
    return results


def as_text(data: str, results: dict[str, dict[str, Any]]) -> str:
    rows = [[data, "tokens a second", "speed", "peak GB", "first loss", "last loss", "token error"]]
    notes, baseline = [], results[BASELINE]
    for name, x in results.items():
        if "error" in x:
            notes.append(f"{name} did not run: {x['error']}")
            continue
        rate, nan = x["tokens_a_second"], float("nan")
        rows.append([
            name, f"{rate:,.0f}", f"{rate / baseline.get('tokens_a_second', nan):.2f}",
            f"{(x['peak_bytes'] or nan) / 1e9:.1f}", f"{x['losses'][0]:.4f}",
            f"{x['losses'][-1]:.4f}", f"{x.get('token_loss_error', nan):.1e}",
        ])  # fmt: skip
        if not x["agrees"]:
            notes.append(f"{name}'s losses are not the padded run's")
    if "error" not in baseline:
        leak, weights = baseline["token_loss_error_of_a_leak"], baseline["parameters"]
        notes.append(f"{weights:,} weights. Documents that leak give a token error of {leak:.1e}.")
    return "\n".join([table(rows), *notes, ""])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive_int, help="(20, or 3 with --tiny)")
    parser.add_argument("--batch-size", type=positive_int, default=8, help="examples a step (8)")
    parser.add_argument("--tiny", action="store_true", help="a model small enough for a CPU")
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()
    device, shape, dtype = default_device(), dict(_TINY if options.tiny else _LLAMA), "float32"
    if device.type == "cuda":
        dtype = usual_half_type()
        share = torch.cuda.get_device_properties(device).total_memory / _MEMORY_FOR_ALL_LAYERS
        shape["num_hidden_layers"] = max(1, int(shape["num_hidden_layers"] * min(share, 1)))
    elif not options.tiny:
        parser.error("torch finds no GPU; on a CPU, give --tiny")
    transformers.AttentionInterface.register(RUNS[FLASH].attention, torch_flash)

    steps = options.steps or (3 if options.tiny else 20)
    print(f"{hardware(device)}; {dtype}; {steps} steps of {options.batch_size} examples")
    if device.type == "cpu":
        print(f"SDPA stands in for {FLASH}, and the peak memory is the whole process's so far.")
    report = {"hardware": hardware(device), "versions": versions("torch", "triton", "transformers")}
    runs = {}
    for data in FITS:
        batches = random_batches(data, shape["vocab_size"], steps, options.batch_size)
        runs[data] = compare(Job(None, dtype, None, _LEARNING_RATE, 0, batches, []), shape)
        print(f"\n{as_text(data, runs[data])}", flush=True)
        if options.out:
            options.out.write_text(json.dumps({**report, "shape": shape, "runs": runs}) + "\n")
    excused = {FLASH} if device.type == "cuda" and lacks_flash(device) else set()
    right = all(one[name].get("agrees") for one in runs.values() for name in RUNS.keys() - excused)
    print("Every run agrees with the padded one." if right else "A run failed or disagrees.")
    return int(not right)


if __name__ == "__main__":
    sys.exit(main())
