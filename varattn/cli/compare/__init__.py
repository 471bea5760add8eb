"""`varattn compare`: the same fine-tuning run, padded with sdpa and packed with varattn."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from varattn.cli import data
from varattn.cli.compare import report as reporting
from varattn.cli.compare.arms import ARMS, BASELINE, OURS, Job, run_arm
from varattn.cli.console import (
    UsageError,
    default_device,
    hardware,
    note,
    positive_float,
    positive_int,
    require,
    versions,
    whole_number,
)
from varattn.cli.files import require_room
from varattn.cli.workloads import built_in_texts

_FORMAT = 1  # of report.json
_EXAMPLES, _MOST_EXAMPLES = 256, 10_000_000  # all are held in memory


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="fine-tune padded and packed, and compare speed, memory and loss",
        description="Fine-tunes a model on the same batches from the same seed, padded with sdpa "
        "and packed with varattn, each in its own process. No weights are saved. With no options "
        "it needs no network. Exits with 1 if a run fails or the loss curves disagree.",
    )
    add, others = parser.add_argument, [name for name in ARMS if name not in (BASELINE, OURS)]
    add("--model", metavar="NAME", help="a hub name or a folder (default: a new small Llama)")
    add("--data", metavar="DATA", help=f"{data.HELP} (default: built-in examples)")
    data.add_options(parser)
    add(
        "--examples",
        type=positive_int,
        metavar="N",
        help="train on the first N (256, or as --steps needs)",
    )
    add("--steps", type=positive_int, metavar="N", help="going round again if need be (one pass)")
    add("--held-out", type=whole_number, default=16, metavar="N", help="score the next N (16)")
    add("--batch-size", type=positive_int, default=4, metavar="N", help="examples a step (4)")
    add("--max-length", type=positive_int, default=1024, metavar="N", help="cut to N tokens (1024)")
    add(
        "--learning-rate",
        type=positive_float,
        metavar="RATE",
        help="for AdamW (2e-5; 2e-4 with LoRA; 1e-3 for the new Llama)",
    )
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="16 bits is mixed precision (float32)",
    )
    add("--lora", type=positive_int, metavar="RANK", help="train LoRA adapters of this rank")
    add("--seed", type=whole_number, default=0, metavar="N", help="for new weights (0)")
    add(
        "--arms",
        nargs="+",
        choices=others,
        default=[],
        metavar="NAME",
        help=f"also run any of {', '.join(others)}",
    )
    add("--out", type=Path, metavar="DIR", help="save report.md, report.json and report.png")
    add("--overwrite", action="store_true", help="let --out replace an earlier report")
    add("--json", action="store_true", help="print JSON instead of tables")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    _check(options)
    job, about_data = _prepare(options)
    report: dict[str, Any] = {
        "format": _FORMAT,
        "hardware": hardware(default_device()),
        "versions": versions("varattn", "torch", "transformers", "peft", "flash-attn"),
        "data": about_data,
        "settings": {
            **{k: v for k, v in job._asdict().items() if k not in ("batches", "held_out")},
            **{"steps": len(job.batches), "batch_size": options.batch_size},
            "max_length": options.max_length,
        },
    }
    ours = run_arm(OURS, job)  # first, as it is the likeliest to be refused
    if "error" in ours and ours["usage"]:
        raise UsageError(ours["error"])
    names = dict.fromkeys([BASELINE, OURS, *options.arms])
    report["arms"] = {name: ours if name == OURS else run_arm(name, job) for name in names}
    report["verdict"] = reporting.verdict(report)
    try:
        print(json.dumps(report, indent=2) if options.json else reporting.text(report), flush=True)
    finally:  # even if nobody reads stdout any more
        if options.out is not None:
            paths = reporting.save(report, options.out, options.overwrite)
            note(f"Wrote {', '.join(map(str, paths))}")
    return int(not report["verdict"]["agree"])


def _check(options: argparse.Namespace) -> None:
    if options.max_length < 2:
        raise UsageError("--max-length is 1; a next-token loss needs at least 2")
    steps, most = options.steps or 1, _MOST_EXAMPLES
    if max(options.examples or 0, options.held_out, steps * options.batch_size) > most:
        raise UsageError(
            f"--examples, --held-out, and --steps times --batch-size must each be at most {most:,}"
        )
    if options.seed >= 2**63:
        raise UsageError("--seed must be less than 2^63")
    if options.data is None and (options.columns or options.split or options.subset):
        raise UsageError("--columns, --split and --subset are for --data, which is not given")
    if options.overwrite and options.out is None:
        raise UsageError("--overwrite is for --out, which is not given")
    require("transformers", "compare")
    if options.lora:
        require("peft", "--lora")
    if "flash-attn" in options.arms:
        require("flash_attn", "--arms flash-attn")
        if default_device().type != "cuda" or options.dtype == "float32":
            raise UsageError("--arms flash-attn needs a GPU, and --dtype bfloat16 or float16")
    if options.out is not None:
        require("matplotlib", "--out")
        require_room((options.out / name for name in reporting.FILES), options.overwrite)


def _prepare(options: argparse.Namespace) -> tuple[Job, dict[str, Any]]:
    from varattn.cli.pretrained import load_tokenizer

    size, tokenizer = options.batch_size, load_tokenizer(options.model)
    wanted = options.examples or (options.steps * size if options.steps else _EXAMPLES)
    if options.data is None:
        texts = built_in_texts(wanted + options.held_out)
        given = data.Data.of_texts("built in", texts)
    else:
        given = data.Data(options.data, options.columns, options.split, options.subset)
    whole = list(given.token_ids(tokenizer, wanted + options.held_out))
    if given.form is not None and given.form.kind == "length":
        raise UsageError(f"{options.data} gives only lengths; compare needs text or token ids")
    del whole[wanted + options.held_out :]  # a row of preferences has two examples
    usable = [ids for ids in whole if len(ids) > 1]
    if not usable:
        raise UsageError(f"{given.source.name} has no example of two tokens, which a loss needs")
    if len(usable) < len(whole):
        given.source.skipped["examples of one token"] = len(whole) - len(usable)

    def in_batches(examples: list[list[int]]) -> list[list[list[int]]]:
        cut = [ids[: options.max_length] for ids in examples]
        return [cut[start : start + size] for start in range(0, len(cut), size)]

    training, held_out = usable[:wanted], usable[wanted:]
    batches = in_batches(training)
    if options.steps:
        batches = (batches * math.ceil(options.steps / len(batches)))[: options.steps]
        training = training[: options.steps * size]
    default_rate = 1e-3 if options.model is None else 2e-4 if options.lora else 2e-5
    rate = options.learning_rate or default_rate
    job = Job(
        options.model,
        options.dtype,
        options.lora,
        rate,
        options.seed,
        batches,
        in_batches(held_out),
    )
    return job, given.description() | {
        "examples": len(training),
        "held_out": len(held_out),
        "cut": sum(len(ids) > options.max_length for ids in training + held_out),
        "tokens": sum(len(ids) for batch in batches for ids in batch),
    }
