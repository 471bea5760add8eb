"""A single-token step of a model shaped like SmolLM2-135M, beside `sdpa`'s."""

import copy
import functools
from typing import Any

import torch
import transformers

import varattn  # noqa: F401  (registers the attention)
from varattn.cli.bench.measure import median_seconds
from varattn.cli.console import default_device, hardware, table

CONFIG = transformers.LlamaConfig(
    vocab_size=1024,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
)
CASES = [(1, 128, 0), (1, 1024, 0), (4, 128, 40), (4, 1024, 40)]  # rows, cached tokens, pads


def step(model: Any, cache: Any, mask: torch.Tensor) -> None:
    model(mask[:, -1:], attention_mask=mask, past_key_values=cache)
    cache.crop(-1)


@torch.no_grad()
def main() -> None:
    device = default_device()
    models = {"sdpa": transformers.LlamaForCausalLM(CONFIG).to(device).eval()}
    models["varattn"] = copy.deepcopy(models["sdpa"])
    models["varattn"].set_attn_implementation("varattn")
    rows = [["rows", "cached", "padded", "sdpa ms", "varattn ms", "sdpa over varattn"]]
    for batch, cached, pads in CASES:
        mask = torch.ones(batch, cached + 1, dtype=torch.int64, device=device)
        mask[0, :pads] = 0
        cache = transformers.DynamicCache(config=CONFIG)
        models["varattn"](mask[:, :-1], attention_mask=mask[:, :-1], past_key_values=cache)
        jobs: dict[str, Any] = {
            n: functools.partial(step, x, cache, mask) for n, x in models.items()
        }
        peer, ours = median_seconds(jobs, device, seconds_each=4).values()
        figures = f"{peer * 1e3:.1f}", f"{ours * 1e3:.1f}", f"{peer / ours:.2f}"
        rows.append([str(batch), str(cached), "yes" if pads else "no", *figures])
    print(f"{hardware(device)}; float32\n\n{table(rows, left=0)}")


if __name__ == "__main__":
    main()
