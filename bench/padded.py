"""A training step on padded rows that are not packed, beside `sdpa`. Exits with 1 if losses differ.

Every slot is computed in both runs, so only the attention differs.
"""

import argparse
import copy
import functools
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.decode import figures
from varattn.cli.console import default_device, hardware, positive_int, table

_ROWS, _SAME_LOSS = 4, 1e-5


def step(model: Any, batch: Any) -> float:
    mask = batch["attention_mask"]
    # A token is scored only if the one that predicts it is real too.
    labels = batch["input_ids"].masked_fill(mask * mask.roll(1, 1) == 0, -100)
    loss = model(**batch, labels=labels, use_cache=False).loss
    torch.autograd.grad(loss, list(model.parameters()))
    return loss.item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines with prompt and completion")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--cut", type=positive_int, nargs="+", default=[128, 512], help="(128 512)")
    options, device = parser.parse_args(), default_device()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines = options.data.read_text(encoding="utf-8").splitlines()[:_ROWS]
    texts = [row["prompt"] + row["completion"] for row in map(json.loads, lines)]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    models = {"sdpa": loaded.to(device), "varattn": copy.deepcopy(loaded)}
    for name, model in models.items():
        model.set_attn_implementation(name)

    rows, gaps = [["side", "width", "padding", "sdpa ms", "varattn ms", "ratio", "loss gap"]], []
    for cut in options.cut:
        for side in ("right", "left"):
            how = {"padding": True, "padding_side": side, "truncation": True, "max_length": cut}
            batch = tokenizer(texts, return_tensors="pt", **how).to(device)
            jobs = {name: functools.partial(step, x, batch) for name, x in models.items()}
            gaps.append(abs(jobs["sdpa"]() - jobs["varattn"]()))
            mask = batch["attention_mask"]
            sizes = [side, str(mask.shape[1]), f"{1 - mask.float().mean():.0%}"]
            rows.append([*sizes, *figures(jobs, device), f"{gaps[-1]:.1e}"])
    print(f"{hardware(device)}; float32, {_ROWS} rows\n\n{table(rows)}")
    return int(not all(gap <= _SAME_LOSS for gap in gaps))


if __name__ == "__main__":
    sys.exit(main())
