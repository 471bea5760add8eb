"""`generate` on left-padded prompts, beside `sdpa`. Exits with 1 if a token differs."""

import argparse
import copy
import functools
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import varattn  # noqa: F401  (registers the attention)
from varattn.cli.bench.measure import median_seconds
from varattn.cli.console import default_device, hardware, positive_int, table

_NEW_TOKENS = 16


def step(model: Any, cache: Any, mask: torch.Tensor) -> None:
    model(mask[:, -1:], attention_mask=mask, past_key_values=cache)
    cache.crop(-1)


def figures(jobs: dict[str, Any], device: torch.device) -> list[str]:
    peer, ours = median_seconds(jobs, device, seconds_each=2).values()
    return [f"{peer * 1e3:,.0f}", f"{ours * 1e3:,.0f}", f"{peer / ours:.2f}"]


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines with a prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=positive_int, default=8, help="(8)")
    parser.add_argument(
        "--cut", type=positive_int, nargs="+", default=[8, 32, 128, 512], help="(8 32 128 512)"
    )
    options, device = parser.parse_args(), default_device()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines = options.data.read_text(encoding="utf-8").splitlines()[: options.rows]
    prompts = [json.loads(line)["prompt"] for line in lines]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    models = {"sdpa": loaded.to(device), "varattn": copy.deepcopy(loaded)}
    for name, model in models.items():
        model.set_attn_implementation(name)

    columns = ["sdpa ms", "varattn ms", "ratio"]
    rows, agree = [["width", "padding", "generate: ", *columns, "one step: ", *columns]], True
    for cut in options.cut:
        how = {"padding": True, "truncation": True, "max_length": cut, "return_tensors": "pt"}
        batch = tokenizer(prompts, **how).to(device)
        how = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "do_sample": False}
        how["pad_token_id"] = tokenizer.pad_token_id
        whole = {n: functools.partial(x.generate, **batch, **how) for n, x in models.items()}
        agree &= torch.equal(*(job() for job in whole.values()))
        cache = models["varattn"](**batch, logits_to_keep=1).past_key_values
        mask = torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
        steps = {n: functools.partial(step, x, cache, mask) for n, x in models.items()}
        sizes = [str(mask.shape[1] - 1), f"{1 - batch['attention_mask'].float().mean():.0%}"]
        rows.append([*sizes, "", *figures(whole, device), "", *figures(steps, device)])
    print(f"{hardware(device)}; float32, {_NEW_TOKENS} new tokens\n\n{table(rows, left=0)}")
    print("The tokens agree." if agree else "The tokens differ.")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
