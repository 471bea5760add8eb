"""`autopack` beside padded `sdpa` on hybrids, images, encoders with decoders, and `generate`.

The two models take turns at each step. Exits with 1 if their losses, gradients or tokens differ.

Both start each step from the same weights, with dropout off, and the first step is not timed.
`images` has a frozen vision tower. The hybrid's recurrence is transformers' PyTorch code.
"""

import argparse
import copy
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import varattn
from tools.model_matrix import tiny
from varattn.cli.console import default_device, hardware, positive_int, progress, table

Rows = list[dict[str, str]]
Batch = dict[str, Any]
# A padded model, its batches, how to get a loss from the two, and its parts that are not packed.
Job = tuple[Any, list[Batch], Callable[[Any, Batch], Tensor], list[str]]
_TEXT_MODEL, _BATCH, _LONGEST = "HuggingFaceTB/SmolLM2-135M", 8, 1024
_SAME = 1e-3  # of the gradient's norm


def _in_batches(items: list[Any], size: int, steps: int) -> Iterator[list[Any]]:
    return (items[n * size : (n + 1) * size] for n in range(steps))


def _own_loss(model: Any, batch: Batch) -> Tensor:
    return model(**batch).loss


def _text_batches(rows: Rows, steps: int, vocabulary: int | None = None) -> list[Batch]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(_TEXT_MODEL, pad_token="<|endoftext|>")
    texts, batches = [x["prompt"] + x["completion"] for x in rows], []
    for some in _in_batches(texts, _BATCH, steps):
        batch = tokenizer(
            some, padding=True, truncation=True, max_length=_LONGEST, return_tensors="pt"
        )
        ids, mask = batch["input_ids"] % (vocabulary or len(tokenizer)), batch["attention_mask"]
        batches.append(
            {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}
        )
    return batches


def _hybrid(rows: Rows, steps: int) -> Job:
    """A Qwen3.5 of 98M random parameters, with three recurrent layers in four."""
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 8, "head_dim": 128}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    recurrent = {"linear_num_key_heads": 6, "linear_num_value_heads": 6}
    config = transformers.Qwen3_5TextConfig(
        vocab_size=49152, tie_word_embeddings=True, **sizes, **heads, **recurrent
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    return model, _text_batches(rows, steps), _own_loss, []


def _t5(rows: Rows, steps: int) -> Job:
    name, batches = "google-t5/t5-small", []
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    for some in _in_batches(rows, _BATCH, steps):
        each = (tokenizer(x["prompt"], text_target=x["completion"], truncation=True) for x in some)
        batches.append(dict(collate(list(each))))
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name), batches, _own_loss, []


def _images(rows: Rows, steps: int) -> Job:
    """Each example gets a picture of noise, which is not cut into tiles."""
    name, rng, batches = "HuggingFaceTB/SmolVLM-256M-Instruct", np.random.default_rng(0), []
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    for some in _in_batches(rows, _BATCH // 2, steps):
        texts = [f"<image>{x['prompt'][-4000:]}{x['completion']}" for x in some]
        images = [[rng.integers(256, size=(512, 512, 3), dtype=np.uint8)] for _ in some]
        batch = dict(processor(text=texts, images=images, padding=True, return_tensors="pt"))
        is_text = (batch["attention_mask"] > 0) & (batch["input_ids"] != processor.image_token_id)
        batches.append(batch | {"labels": batch["input_ids"].where(is_text, -100)})
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
    return model, batches, _own_loss, ["model.vision_model"]


def _sentences(rows: Rows, steps: int) -> Job:
    """Prompts and their completions as pairs, with the others of the batch as negatives."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses

    def loss(model: Any, batch: Batch) -> Tensor:
        return losses.MultipleNegativesRankingLoss(model)([dict(x) for x in batch.values()], None)

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    batches = [
        {name: model.preprocess([x[name] for x in some]) for name in ("prompt", "completion")}
        for some in _in_batches(rows, 4 * _BATCH, steps)
    ]
    return model, batches, loss, []


JOBS = {"hybrid": _hybrid, "t5": _t5, "images": _images, "sentences": _sentences}


def _on_device(batch: Any) -> Any:
    if hasattr(batch, "items"):
        return {name: _on_device(x) for name, x in batch.items()}
    return batch.to(default_device()) if isinstance(batch, Tensor) else batch


def _now() -> float:
    if default_device().type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class _Run:
    """One model's training, and the time of it that went to parts which are not packed."""

    def __init__(self, model: Any, towers: list[str]) -> None:
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), 2e-5)
        self.whole = self.elsewhere = 0.0
        for name in towers:  # they are frozen, so they have no backward pass
            model.get_submodule(name).register_forward_pre_hook(lambda *_: self._add(-_now()))
            model.get_submodule(name).register_forward_hook(lambda *_: self._add(_now()))

    def _add(self, seconds: float) -> None:
        self.elsewhere += seconds

    def step(self, loss_of: Any, batch: Batch) -> tuple[float, Tensor]:
        start = _now()
        (loss := loss_of(self.model, batch)).backward()
        self._add(-_now())
        self.optimizer.step()
        self._add(_now())
        self.whole += _now() - start
        gradient = torch.cat(
            [x.grad.flatten() for x in self.model.parameters() if x.grad is not None]
        )
        self.optimizer.zero_grad()
        return loss.item(), gradient


def _train(job: Job, dropout: bool) -> bool:
    theirs, batches, loss_of, towers = job
    ours = varattn.autopack(copy.deepcopy(theirs.to(default_device()).train(dropout)))
    runs, gaps = [_Run(model, towers) for model in (theirs, ours)], []
    for done, batch in enumerate(map(_on_device, batches)):
        ours.load_state_dict(theirs.state_dict())  # so that rounding does not add up
        results = {run: run.step(loss_of, batch) for run in runs[:: 1 - done % 2 * 2]}
        (loss, want), (our_loss, got) = map(results.__getitem__, runs)
        gaps.append((abs(our_loss - loss), float((got - want).norm() / want.norm())))
        if done == 0:  # it pays for the optimizer's state
            for run in runs:
                run.whole = run.elsewhere = 0.0
            varattn.stats(ours, reset=True)
        progress(done + 1, len(batches), "steps")
    counts, (loss_gap, gradient_gap) = varattn.stats(ours), np.max(gaps, 0)
    ratio, inside = counts.slots / counts.tokens, [run.whole - run.elsewhere for run in runs]
    figures = {
        "parameters": f"{sum(x.numel() for x in theirs.parameters()) / 1e6:.0f}M",
        "slots over tokens": f"{ratio:.2f}",
        "speed of a step": f"{runs[0].whole / runs[1].whole:.2f}",
        "speed without the optimizer and the towers": f"{inside[0] / inside[1]:.2f}",
        "that over the ratio": f"{inside[0] / inside[1] / ratio:.0%}",
        "loss gap": "dropout" if dropout else f"{loss_gap:.1e}",
        "gradient gap": "dropout" if dropout else f"{gradient_gap:.1e}",
    }
    print(table([["figure", "autopack"], *map(list, figures.items())]))
    return dropout or gradient_gap < _SAME


def _work(rows: Rows, steps: int) -> bool:
    """The matmul FLOPs of tiny models' forward passes, over those of each example alone."""

    def flops(model: Any, batches: list[Batch]) -> int:
        # The counter has no formula for the CPU's fused SDPA.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            for batch in batches:
                model(**batch)
        return counter.get_total_flops()

    batches, lines = _text_batches(rows, steps, tiny.VOCABULARY), [["type", "padded", "autopack"]]
    each = [x[x >= 0][None] for batch in batches for x in batch["labels"]]
    for kind in ("qwen3_5_text", "lfm2", "jamba", "qwen4_text"):
        model = tiny.tiny_model(tiny.tiny_config(kind), "eager").requires_grad_(False)
        models = model, varattn.autopack(copy.deepcopy(model))
        # On our attention too, which unlike eager attention skips what a causal mask hides.
        alone = flops(models[1], [{"input_ids": ids, "labels": ids} for ids in each])
        lines.append([kind, *(f"{flops(x, batches) / alone:.2f}" for x in models)])
    print(table(lines))
    return True


def _prefill(rows: Rows, steps: int) -> bool:
    """Eight samples for each of four prompts of 400 to 600 tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(_TEXT_MODEL, pad_token="<|endoftext|>")
    long = (ids for x in rows if len(ids := tokenizer.encode(x["prompt"])) in range(400, 600))
    prompts = {"input_ids": [next(long) for _ in range(4)]}
    batch = _on_device(tokenizer.pad(prompts, padding_side="left", return_tensors="pt"))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(_TEXT_MODEL, dtype=torch.float32)
    models = theirs.to(default_device()), varattn.autopack(copy.deepcopy(theirs))
    greedy = {"do_sample": True, "top_k": 1, "num_return_sequences": 8, "pad_token_id": 0}
    seconds = np.zeros((steps, 2))
    for done, which in np.ndindex(steps, 2):
        start = _now()
        models[which].generate(**batch, **greedy, max_new_tokens=1)
        seconds[done, which] = _now() - start
    same = torch.equal(*(x.generate(**batch, **greedy, max_new_tokens=16) for x in models))
    padded, packed = np.median(seconds, 0)
    print(
        f"Prompts of {batch['attention_mask'].sum(1).tolist()} tokens: {padded:.1f} s padded, and"
    )
    print(f"{padded / packed:.1f} times as fast under autopack. The same 16 tokens follow: {same}.")
    return same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=[*JOBS, "work", "prefill"])
    parser.add_argument("data", type=Path, help="JSON Lines with prompt and completion")
    parser.add_argument("--steps", type=positive_int, default=8, help="(8)")
    parser.add_argument("--dropout", action="store_true", help="then results cannot be compared")
    options = parser.parse_args()
    if options.dropout and options.job not in JOBS:
        parser.error(f"--dropout is for {', '.join(JOBS)}")
    rows = list(map(json.loads, options.data.read_bytes().splitlines()))
    torch.manual_seed(0)
    print(hardware(default_device()))
    if options.job in JOBS:
        return int(not _train(JOBS[options.job](rows, options.steps + 1), options.dropout))
    return int(not (_work if options.job == "work" else _prefill)(rows, options.steps))


if __name__ == "__main__":
    sys.exit(main())
