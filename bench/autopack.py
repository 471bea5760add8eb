"""`varattn.autopack` under Trainer and TRL's trainers, beside the same script with `sdpa`.

Each run has a process of its own, and they take turns at each step. Exits with 1 if a loss differs.
"""

import argparse
import functools
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import peft
import torch
import transformers
import trl

import varattn
from varattn.cli.compare.training import peak_bytes
from varattn.cli.console import default_device, hardware, positive_int, progress, table
from varattn.hf.autopack import stage

SDPA, AUTOPACK, FLATTENED = "sdpa", "autopack", "flattened"
_BATCH, _LORA_BATCH, _LONGEST = 4, 8, 1024
_SHOTS, _COMPLETIONS, _COMPLETION_TOKENS = 4, 8, 64
_SAME_LOSS = 1e-5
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
    arguments = transformers.TrainingArguments(per_device_train_batch_size=_BATCH, **settings)
    return transformers.Trainer(load(), arguments, collator, data)


def _lora(load: Callable[[], Any], tokenizer: Any, rows: Rows, run: str, **settings: Any) -> Any:
    """TRL cannot cut padding-free examples, so a long prompt loses its start here."""
    examples = [{**x, "prompt": _last_tokens(tokenizer, x["prompt"], _LONGEST)} for x in rows]
    data = datasets.Dataset.from_list(examples).select_columns(["prompt", "completion"])
    settings |= {"padding_free": run == FLATTENED, "max_length": None, "learning_rate": 2e-4}
    arguments = trl.SFTConfig(per_device_train_batch_size=_LORA_BATCH, **settings)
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
    arguments = trl.DPOConfig(per_device_train_batch_size=_BATCH, max_length=_LONGEST, **settings)
    data = datasets.Dataset.from_list(pairs)
    return trl.DPOTrainer(load(), load(), arguments, train_dataset=data, processing_class=tokenizer)


def _grpo(load: Callable[[], Any], tokenizer: Any, rows: Rows, run: str, **settings: Any) -> Any:
    def digits(completions: list[str], **_: Any) -> list[float]:
        return [float(sum(map(str.isdigit, text))) for text in completions]

    shots = "".join(f"{x['prompt']}{x['completion']}\n\n" for x in rows[:_SHOTS])
    data = datasets.Dataset.from_list([{"prompt": shots + x["prompt"]} for x in rows[_SHOTS:]])
    arguments = trl.GRPOConfig(
        per_device_train_batch_size=_COMPLETIONS,
        num_generations=_COMPLETIONS,
        max_completion_length=_COMPLETION_TOKENS,
        generation_kwargs={"min_new_tokens": _COMPLETION_TOKENS},
        **settings,
    )
    return trl.GRPOTrainer(load(), digits, arguments, data, processing_class=tokenizer)


JOBS = {"sft": _sft, "lora": _lora, "dpo": _dpo, "grpo": _grpo}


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
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines = options.data.read_bytes().splitlines()
    count = options.steps * (_LORA_BATCH if options.job == "lora" else _BATCH)
    rows = list(map(json.loads, lines[: count + _SHOTS * (options.job == "grpo")]))
    with tempfile.TemporaryDirectory() as folder:
        settings = {"output_dir": folder, "max_steps": options.steps, **_SETTINGS}
        load = functools.partial(_load, options.model, run)
        trainer = JOBS[options.job](load, tokenizer, rows, run, **settings)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(_Turns(trainer, pipe))
        trainer.train()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("data", type=Path, help="JSON Lines with prompt and completion")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=positive_int, default=16, help="(16)")
    options = parser.parse_args()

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
