"""`varattn compare`: the same fine-tuning run, padded with sdpa and packed with varattn."""

import argparse
import importlib.util
import math
from pathlib import Path
from typing import Any

from varattn.cli.console import (
    UsageError,
    default_device,
    hardware,
    positive_float,
    positive_int,
    progress,
    table,
)
from varattn.cli.data import built_in_texts, read_texts

_CURVE_ROWS, _CURVE_WIDTH = 16, 24


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="fine-tune padded and packed, and compare speed and loss",
        description="Fine-tunes two copies of a model in float32 for one pass over the same "
        "batches: one padded with sdpa, one packed with varattn. Prints real tokens a second and "
        "both loss curves. Nothing is saved. With no options it needs no network.",
    )
    add = parser.add_argument
    add("--model", metavar="NAME", help="a hub name or a folder (default: a new small Llama)")
    add(
        "--data",
        type=Path,
        metavar="FILE",
        help='JSON Lines with "prompt" and "completion" (default: built-in examples)',
    )
    add("--examples", type=positive_int, default=256, metavar="N", help="use the first N (256)")
    add("--batch-size", type=positive_int, default=4, metavar="N", help="examples a step (4)")
    add("--max-length", type=positive_int, default=1024, metavar="N", help="cut to N tokens (1024)")
    add(
        "--learning-rate",
        type=positive_float,
        metavar="RATE",
        help="for AdamW (2e-5, or 1e-3 for the new small Llama)",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if options.max_length < 2:
        raise UsageError("--max-length is 1; a next-token loss needs at least 2")
    texts = built_in_texts(options.examples) if options.data is None else read_texts(options.data)
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("compare needs transformers: pip install 'transformers>=5.17'")
    from varattn.cli import training

    model, tokenise = training.load_model(options.model)
    whole = [tokenise(text) for text in texts[: options.examples]]
    examples = [ids[: options.max_length] for ids in whole]
    size = options.batch_size
    batches = [examples[start : start + size] for start in range(0, len(examples), size)]
    tokens, device = sum(map(len, examples)), default_device()
    cut = sum(len(ids) > options.max_length for ids in whole)
    print(f"Model:  {options.model or 'a new small Llama'}, {model.num_parameters():,} parameters")
    print(
        f"Data:   {options.data or 'built in'}, {len(examples):,} of {len(texts):,} examples, "
        f"{tokens:,} tokens; {cut} cut to {options.max_length:,}; batches of {size}"
    )
    print(f"Device: {hardware(device)}\n", flush=True)

    rate = options.learning_rate or (1e-3 if options.model is None else 2e-5)
    padded = training.Run(model, "sdpa", training.padded, rate, device)
    packed = training.Run(model, "varattn", training.packed, rate, device)
    del model
    padded.warm_up(batches[0])
    packed.warm_up(batches[0])
    for done, batch in enumerate(batches, start=1):
        # The runs take turns, so that a busy machine slows both alike.
        padded.step(batch)
        packed.step(batch)
        progress(done, len(batches), "steps")

    if not all(map(math.isfinite, padded.losses + packed.losses)):
        raise UsageError(f"a loss is not finite; try a --learning-rate below {rate:g}")
    print(_curves(padded.losses, packed.losses))
    gap = max(abs(a - b) for a, b in zip(padded.losses, packed.losses, strict=True))
    print(f"\nThe largest difference between the two losses at any step is {gap:.1e}.\n")
    rows = [["run", "tokens processed", "seconds", "real tokens/s", "speed"]]
    for name, one in (("padded, sdpa", padded), ("packed, varattn", packed)):
        rate_and_ratio = f"{tokens / one.seconds:,.0f}", f"{padded.seconds / one.seconds:.2f}x"
        rows.append([name, f"{one.slots:,}", f"{one.seconds:.1f}", *rate_and_ratio])
    print(table(rows))
    return 0


def _curves(padded: list[float], packed: list[float]) -> str:
    """Both losses at evenly spaced steps, each with a bar."""
    last, top = len(padded) - 1, max(padded + packed) or 1

    def point(loss: float) -> str:
        return f"{loss:7.4f} {'#' * round(loss / top * _CURVE_WIDTH)}"

    steps = sorted({round(i * last / (_CURVE_ROWS - 1)) for i in range(_CURVE_ROWS)})
    rows = [[str(step + 1), point(padded[step]), point(packed[step])] for step in steps]
    return table([["step", "padded loss", "packed loss"], *rows], left=3)
