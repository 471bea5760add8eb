"""`varattn profile`: how much of a data set's compute goes to padding, and what to do about it."""

import argparse
import array
import json
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from varattn.cli import data, waiting
from varattn.cli.batching import Lengths, costs, padded_slots
from varattn.cli.console import UsageError, note, positive_int, printable, require, table
from varattn.cli.files import image_of, require_room, write_all
from varattn.cli.sharing import Sharing

_FORMAT = 1  # of the JSON
_WORTH_IT = 1.15  # below this bound, the gain is within what other overheads take
_NOTE_EVERY = 20_000  # rows
_PERCENTILES = {"shortest": 0, "median": 50, "p90": 90, "p99": 99, "longest": 100}
_TITLES = {
    "pad_to_max_length": "pad to max_length",
    "pad_to_longest": "pad to the longest",
    "length_grouping": "group by length",
    "flattening": "flatten",
    "bfd_packing": "pack (best fit)",
}
_LOAD = 'model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="varattn")'


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "profile",
        help="see what packing would gain on your data",
        description="Tokenizes a data set, and shows its lengths and what five ways of batching "
        "would waste on padding. It ends with a recommendation. It trains nothing.",
    )
    add = parser.add_argument
    add("data", metavar="DATA", help=data.HELP)
    add("--tokenizer", metavar="NAME", help="a hub name or a folder; input_ids need none")
    add("--batch-size", type=positive_int, default=8, metavar="N", help="rows a batch (8)")
    add("--max-length", type=positive_int, default=4096, metavar="N", help="cut to N tokens (4096)")
    add("--ranks", type=positive_int, metavar="N", help="say how long N devices wait (1)")
    add("--accumulation", type=positive_int, metavar="K", help="micro-batches a device a step (1)")
    data.add_options(parser)
    add("--plot", type=Path, metavar="FILE", help="draw it, as .png, .svg or .pdf")
    add("--overwrite", action="store_true", help="let --plot replace a file")
    add("--json", action="store_true", help="print JSON instead of tables")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if options.overwrite and options.plot is None:
        raise UsageError("--overwrite is for --plot, which is not given")
    if max(options.batch_size, options.max_length) >= 2**31:
        raise UsageError("--batch-size and --max-length must each be less than 2^31")
    if options.plot is not None:
        if options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UsageError(f"--plot is {options.plot}; it must end in .png, .svg or .pdf")
        require("matplotlib", "--plot")
        require_room([options.plot], options.overwrite)
    tokenizer = devices = None
    if options.ranks or options.accumulation:
        devices = waiting.Waiting(options.ranks or 1, options.accumulation or 1, options.batch_size)
    if options.tokenizer is not None:
        require("transformers", "--tokenizer")
        from varattn.cli.pretrained import load_tokenizer

        tokenizer = load_tokenizer(options.tokenizer)

    source = data.Data(options.data, options.columns, options.split, options.subset)
    counts, sharing = array.array("q"), None
    for ids in source.token_ids(tokenizer):
        if not counts and source.form is not None and source.form.kind != "length":
            sharing = Sharing(options.batch_size * source.form.examples_a_row)
        if sharing is not None:
            sharing.add(ids[: options.max_length])
        counts.append(len(ids))
        if len(counts) % _NOTE_EVERY == 0:
            note(f"{len(counts):,} examples read")
    lengths = np.frombuffer(counts, np.int64)
    report = {"format": _FORMAT, "data": source.description(), "tokenizer": options.tokenizer}
    report |= analyse(lengths, options.batch_size, options.max_length)
    report["sharing"] = None if sharing is None else sharing.report()
    if devices is not None:
        rows = lengths.reshape(-1, source.form.examples_a_row if source.form else 1)
        report["balance"] = devices.report(np.minimum(rows, options.max_length))
    report["recommendation"] = _recommend_sharing(report) or report["recommendation"]
    print(json.dumps(report, indent=2) if options.json else _text(report))
    if options.plot is not None:
        require_room([options.plot], options.overwrite)  # again, as time has passed
        write_all({options.plot: image_of(_plot(report, lengths), options.plot.suffix[1:].lower())})
        note(f"Wrote {options.plot}")
    return 0


def analyse(lengths: Lengths, batch: int, max_length: int) -> dict[str, Any]:
    kept = np.minimum(lengths, max_length)
    found, tokens = costs(kept, batch, max_length), int(kept.sum())
    ways = {
        name: {
            "slots": cost.slots,
            "padded_over_real": cost.slots / tokens,
            "wasted_share": 1 - tokens / cost.slots,
            "speed_up_bound": found["pad_to_longest"].slots / cost.slots,
            "steps": cost.steps,
            "examples_a_step": len(lengths) / cost.steps,
        }
        for name, cost in found.items()
    }
    # A short last batch would make this depend on where the file happens to end.
    whole = kept[: len(kept) // batch * batch or None]
    ways["pad_to_longest"]["padded_over_real"] = padded_slots(whole, batch) / int(whole.sum())
    octaves = np.bincount(np.frexp(lengths)[1] - 1)
    return {
        "batch_size": batch,
        "max_length": max_length,
        "examples": len(lengths),
        "tokens": tokens,
        "lengths": {"mean": float(lengths.mean())}
        | {name: round(np.percentile(lengths, at)) for name, at in _PERCENTILES.items()},
        "histogram": [
            [2**i, 2 ** (i + 1) - 1, int(n)]
            for i, n in enumerate(octaves)
            if octaves[: i + 1].any()
        ],
        "cut": {
            "examples": int((lengths > max_length).sum()),
            "tokens": int(lengths.sum()) - tokens,
        },
        "strategies": ways,
        "recommendation": _recommend(ways, batch, max_length),
    }


def _recommend(ways: dict[str, dict[str, Any]], batch: int, max_length: int) -> dict[str, Any]:
    bound, packed = ways["flattening"]["speed_up_bound"], ways["bfd_packing"]
    if bound < _WORTH_IT:
        why = f"Packing is not worth it: padding to the longest wastes only {1 - 1 / bound:.0%}."
        if batch == 1:
            why += " One example a step needs no padding; if memory allows more, profile that size."
        lines = ["collator = DataCollatorForSeq2Seq(tokenizer)  # pads to the longest"]
        return {"strategy": "pad_to_longest", "why": why, "lines": lines}
    why = (
        f"Flatten each batch: up to {bound:.2f} times as fast as padding to the longest, with the "
        "same batches, steps and loss. Best-fit packing also gives every step the same memory, but "
        f"a step then holds {packed['examples_a_step']:,.1f} examples rather than {batch}, so "
        "the learning rate may need another look."
    )
    lines = [
        _LOAD,
        f"# Trainer, on examples cut to {max_length} tokens:",
        "collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True)",
        "# or TRL, on the same:",
        "args = SFTConfig(padding_free=True, max_length=None, "
        f"per_device_train_batch_size={batch})",
    ]
    return {"strategy": "flattening", "why": why, "lines": lines}


def _recommend_sharing(report: dict[str, Any]) -> dict[str, Any] | None:
    sharing = report["sharing"]
    if sharing is None or report["tokens"] < _WORTH_IT * sharing["distinct_tokens"]:
        return None
    why = (
        "Share the prefixes and drop the padding, with the same batches, steps and loss. Examples "
        "share only within a step, so keep those of one prompt together."
    )
    lines = ["model = varattn.autopack(model)  # and a reference model likewise"]
    return {"strategy": "autopack", "why": why, "lines": lines}


def _sharing_text(report: dict[str, Any]) -> list[str]:
    sharing = report["sharing"]
    if sharing is None or not sharing["repeated_tokens"]:
        return []
    text = (
        f"Shared prefixes: in steps of {sharing['examples_a_step']:,} examples, "
        f"{sharing['repeated_tokens'] / report['tokens']:.0%} of the tokens repeat another "
        f"example's start. autopack would compute {sharing['distinct_tokens']:,} tokens where "
        f"padding computes {sharing['padded_slots']:,}, a bound of {sharing['speed_up_bound']:.2f}."
    )
    return [textwrap.fill(text, 100)]


def _text(report: dict[str, Any]) -> str:
    cut, advice = report["cut"], report["recommendation"]
    most = max(count for _, _, count in report["histogram"])
    bars = [[f"{a:,}-{b:,}", f"{n:,}", "#" * -(-n * 40 // most)] for a, b, n in report["histogram"]]
    bars = [
        [span, count, bar.ljust(40)] for span, count, bar in [["tokens", "examples", ""], *bars]
    ]
    ways = [["batching", "wasted", "padded/real", "speed-up bound", "examples a step", "steps"]]
    for name, x in report["strategies"].items():
        ways.append([
            _TITLES[name], f"{x['wasted_share']:.1%}", f"{x['padded_over_real']:.2f}",
            f"{x['speed_up_bound']:.2f}x", f"{x['examples_a_step']:,.1f}", f"{x['steps']:,}",
        ])  # fmt: skip
    lengths = ", ".join(f"{name} {value:,.0f}" for name, value in report["lengths"].items())
    return "\n\n".join([
        f"Data:    {printable(data.described(report['data']))}\n"
        f"Size:    {report['examples']:,} examples, {report['tokens']:,} tokens kept\n"
        f"Lengths: {lengths}\n"
        f"Cut:     {cut['examples']:,} of them to {report['max_length']:,}, which loses "
        f"{cut['tokens']:,} tokens",
        table(bars, left=0),
        f"At batch size {report['batch_size']}, in file order. The bound is against padding to the "
        "longest, and counts tokens.",
        table(ways),
        *_sharing_text(report),
        textwrap.fill(advice["why"], 100),
        textwrap.indent("\n".join(advice["lines"]), "    "),
        *(waiting.as_text(report["balance"]) if "balance" in report else []),
    ])  # fmt: skip


def _plot(report: dict[str, Any], lengths: Lengths) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    spread, waste = figure.subplots(1, 2)
    spread.hist(lengths, np.geomspace(lengths.min(), lengths.max() + 1, 40).tolist())
    spread.axvline(report["max_length"], color="gray", linestyle="--", label="max_length")
    spread.set(xscale="log", xlabel="tokens", ylabel="examples", title="Lengths")
    spread.legend()
    shares = [100 * way["wasted_share"] for way in report["strategies"].values()]
    waste.bar_label(waste.barh(list(_TITLES.values()), shares), fmt="%.0f%%", padding=2)
    waste.set(xlim=(0, 110), title=f"Tokens wasted at batch size {report['batch_size']}")
    waste.invert_yaxis()
    return figure
