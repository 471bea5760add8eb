"""TRL's SFTTrainer on a pretrained model: padding-free with varattn against padded with `sdpa`.

Exits with 1 if a training loss or the evaluation loss differs.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from varattn.cli.console import positive_int, table

TOLERANCE = 1e-4  # float32 rounding, through some steps of AdamW


def losses(options: argparse.Namespace, data: Any, attention: str) -> list[float]:
    """Each step's, and then the evaluation's."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, attn_implementation=attention, dtype=torch.float32
    )
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder,
            padding_free=attention == "varattn",
            max_length=None,
            max_steps=options.steps,
            per_device_train_batch_size=4,
            logging_steps=1,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
        )
        trainer = trl.SFTTrainer(model, settings, None, data["train"], data["test"])
        trainer.train()
        steps = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return [*steps, trainer.evaluate()["eval_loss"]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines with prompt and completion")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=positive_int, default=8, help="of 4 examples each (8)")
    options = parser.parse_args()
    data = datasets.Dataset.from_json(str(options.data)).select_columns(["prompt", "completion"])
    data = data.train_test_split(test_size=16, train_size=4 * options.steps, shuffle=False)

    pairs = list(zip(*(losses(options, data, name) for name in ("sdpa", "varattn")), strict=True))
    names = [*(f"step {i + 1}" for i in range(options.steps)), "evaluation"]
    rows = [
        [n, f"{a:.6f}", f"{b:.6f}", f"{abs(a - b):.0e}"]
        for n, (a, b) in zip(names, pairs, strict=True)
    ]
    print(table([["loss", "sdpa, padded", "varattn, padding-free", "difference"], *rows]))
    return int(not all(abs(a - b) <= TOLERANCE for a, b in pairs))


if __name__ == "__main__":
    sys.exit(main())
