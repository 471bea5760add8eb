"""A pretrained model's packed loss and gradients against those of its examples run one by one.

Exits with 1 if they differ, or if the control, which lets documents leak, does not.
"""

import argparse
import contextlib
import os
import sys
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tools.gpusim.interpreter import interpreted
from varattn.cli.compare import training
from varattn.cli.compare.arms import Batch
from varattn.cli.console import default_device, positive_int, table
from varattn.cli.data import Data
from varattn.cli.pretrained import load_model, load_tokenizer
from varattn.cli.workloads import built_in_texts

# Float32 rounding through some tens of layers. Gradients are relative to each tensor's largest.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-5, 1e-3


def run(model: Any, attention: str, batches: list[Batch]) -> tuple[float, list[Tensor]]:
    """The mean loss over all predicted tokens, and its gradients."""
    model.set_attn_implementation(attention)
    model.zero_grad()
    predicted = sum(len(ids) - 1 for batch in batches for ids in batch)
    total = 0.0
    for batch in batches:
        inputs = {name: x.to(model.device) for name, x in training.packed(batch).items()}
        loss = model(**inputs, num_items_in_batch=predicted).loss
        loss.backward()
        total += loss.item()
    return total, [p.grad for p in model.parameters()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", help="as for varattn compare")
    parser.add_argument("--backend", choices=("triton", "cpu", "torch"), default="cpu")
    parser.add_argument("--examples", type=positive_int, default=8)
    parser.add_argument("--max-length", type=positive_int, default=1024)
    options = parser.parse_args()

    data = (
        Data(options.data)
        if options.data
        else Data.of_texts("built in", built_in_texts(options.examples))
    )
    model = load_model(options.model, "eager")
    whole = data.token_ids(load_tokenizer(options.model), options.examples)
    examples = [ids[: options.max_length] for ids in whole]
    device = torch.device("cpu") if options.backend == "cpu" else default_device()
    stands_in = options.backend == "triton" and device.type == "cpu"
    with (
        interpreted() if stands_in else contextlib.nullcontext(),
        mock.patch.dict(os.environ, VARATTN_BACKEND=options.backend),
    ):
        model.to(device)
        want_loss, want = run(model, "eager", [[ids] for ids in examples])
        rows, agrees = [["run", "loss", "worst gradient error", "matches"]], []
        rows.append(["eager, one by one", f"{want_loss:.6f}", "", ""])
        ours = f"varattn on {options.backend}{' (interpreted)' * stands_in}, packed"
        for name, attention in ((ours, "varattn"), ("control: sdpa, packed", "sdpa")):
            loss, got = run(model, attention, [examples])
            errors = [(a - b).abs().max() / b.abs().max() for a, b in zip(got, want, strict=True)]
            error = float(torch.stack(errors).max())
            agrees.append(abs(loss - want_loss) < LOSS_TOLERANCE and error < GRADIENT_TOLERANCE)
            rows.append([name, f"{loss:.6f}", f"{error:.1e}", "yes" if agrees[-1] else "no"])
    print(f"{options.model}, lengths {[len(ids) for ids in examples]}\n\n{table(rows)}")
    return 0 if agrees == [True, False] else 1


if __name__ == "__main__":
    sys.exit(main())
