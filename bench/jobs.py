"""The Trainer and TRL scripts that the benchmarks of `autopack` and `balance` run."""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

import varattn
from varattn.cli.console import positive_int

SDPA, AUTOPACK, FLATTENED = "sdpa", "autopack", "flattened"
BATCH_SIZES = {"sft": 4, "lora": 8, "dpo": 4, "grpo": 8}
_LONGEST = 1024
_SHOTS, _COMPLETIONS, _COMPLETION_TOKENS = 4, 8, 64
_SETTINGS: dict[str, Any] = {
    "logging_steps": 1,
    "bf16": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
Rows = list[dict[str, str]]


def _load(name: str, run: str) -> Any:
    attention = "varattn" if run == FLATTENED else SDPA
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation=attention, dtype=torch.float32
    )
    return varattn.autopack(model) if run == AUTOPACK else model


def _sft(load: Callable[[], Any], tokenizer: Any, rows: Rows, run: str, **settings: Any) -> Any:
    texts = [x["prompt"] + x["completion"] + tokenizer.eos_token for x in rows]
    examples = tokenizer(texts, truncation=True, max_length=_LONGEST)["input_ids"]
    data = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in examples]
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    if run == FLATTENED:
        collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    arguments = transformers.TrainingArguments(**settings)
    return transformers.Trainer(load(), arguments, collator, data)


def _lora(load: Callable[[], Any], tokenizer: Any, rows: Rows, run: str, **settings: Any) -> Any:
    """TRL cannot cut padding-free examples, so a long prompt loses its start here."""
    examples = [{**x, "prompt": _last_tokens(tokenizer, x["prompt"], _LONGEST)} for x in rows]
    data = datasets.Dataset.from_list(examples).select_columns(["prompt", "completion"])
    settings |= {"padding_free": run == FLATTENED, "max_length": None, "learning_rate": 2e-4}
    arguments = trl.SFTConfig(**settings)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = load()
    torch.manual_seed(0)
    return trl.SFTTrainer(
        model, arguments, train_dataset=data, processing_class=tokenizer, peft_config=adapter
    )


def _last_tokens(tokenizer: Any, text: str, count: int) -> str:
    return tokenizer.decode(tokenizer.encode(text)[-count:])


def _dpo(load: Callable[[], Any], tokenizer: Any, rows: Rows, run: str, **settings: Any) -> Any:
    """The rejected answer is the next row's. A long prompt loses its start, to leave them room."""
    pairs = []
    for row, other in zip(rows, [*rows[1:], rows[0]], strict=True):
        prompt = _last_tokens(tokenizer, row["prompt"], _LONGEST * 3 // 4)
        pairs.append(
            {"prompt": prompt, "chosen": row["completion"], "rejected": other["completion"]}
        )
    arguments = trl.DPOConfig(max_length=_LONGEST, **settings)
    data = datasets.Dataset.from_list(pairs)
    return trl.DPOTrainer(load(), load(), arguments, train_dataset=data, processing_class=tokenizer)


def _grpo(load: Callable[[], Any], tokenizer: Any, rows: Rows, run: str, **settings: Any) -> Any:
    def digits(completions: list[str], **_: Any) -> list[float]:
        return [float(sum(map(str.isdigit, text))) for text in completions]

    shots = "".join(f"{x['prompt']}{x['completion']}\n\n" for x in rows[:_SHOTS])
    data = datasets.Dataset.from_list([{"prompt": shots + x["prompt"]} for x in rows[_SHOTS:]])
    arguments = trl.GRPOConfig(
        num_generations=_COMPLETIONS,
        max_completion_length=_COMPLETION_TOKENS,
        generation_kwargs={"min_new_tokens": _COMPLETION_TOKENS},
        **settings,
    )
    return trl.GRPOTrainer(load(), digits, arguments, data, processing_class=tokenizer)


_BUILDERS = {"sft": _sft, "lora": _lora, "dpo": _dpo, "grpo": _grpo}


def parser(description: str | None, steps: int) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description)
    found.add_argument("job", choices=BATCH_SIZES)
    found.add_argument("data", type=Path, help="JSON Lines with prompt and completion")
    found.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    found.add_argument("--steps", type=positive_int, default=steps, help=f"({steps})")
    found.add_argument("--batch-size", type=positive_int, help=f"({BATCH_SIZES})")
    return found


def trainer_of(options: argparse.Namespace, run: str, batches_a_step: int, **settings: Any) -> Any:
    """It has just the data for its steps, so every sampler draws the same examples."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    size = options.batch_size or BATCH_SIZES[options.job]
    count = options.steps * batches_a_step * size
    count += _SHOTS * (options.job == "grpo")
    rows = list(map(json.loads, options.data.read_bytes().splitlines()[:count]))
    settings |= {"per_device_train_batch_size": size, "max_steps": options.steps, **_SETTINGS}
    load = functools.partial(_load, options.model, run)
    trainer = _BUILDERS[options.job](load, tokenizer, rows, run, **settings)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer
