"""A comparison's verdict, and its report as text, Markdown and a plot."""

import json
import math
import textwrap
from pathlib import Path
from typing import Any

from varattn.cli.compare.arms import ARMS, BASELINE
from varattn.cli.console import (
    UsageError,
    first_line,
    markdown_table,
    markdown_text,
    printable,
    table,
)
from varattn.cli.data import described
from varattn.cli.files import image_of, require_room, write_all

FILES = ("report.md", "report.json", "report.png")
# The mean gap between two curves, over the loss. Rounding alone gives a tenth of this or less.
_TOLERANCES = {"float32": 0.002, "float16": 0.01, "bfloat16": 0.02}
_CURVE_ROWS, _CURVE_WIDTH = 16, 20

Report = dict[str, Any]


def verdict(report: Report) -> dict[str, Any]:
    arms, tolerance = report["arms"], _TOLERANCES[report["settings"]["dtype"]]
    if failed := [
        f"{name} failed: {arm['error']}." for name, arm in arms.items() if "error" in arm
    ]:
        return {"agree": False, "tolerance": tolerance, "gaps": {}, "why": " ".join(failed)}
    others = {name: arm for name, arm in arms.items() if name != BASELINE}
    gaps = {name: _gap(arm, arms[BASELINE]) for name, arm in others.items()}
    pairs = (zip(x["losses"], arms[BASELINE]["losses"], strict=True) for x in others.values())
    largest = max(abs(a - b) for pair in pairs for a, b in pair)
    why = f"The largest difference between the losses at any step is {largest:.1e}."
    if apart := [f"{name} by {gap:.1%}" for name, gap in gaps.items() if not gap <= tolerance]:
        why += (
            f" The curves DISAGREE: against padding, {' and '.join(apart)}, where "
            f"{tolerance:.1%} is allowed. Documents may be leaking; if the first steps match, try "
            "a lower learning rate."
        )
    else:
        why += f" The curves agree, to within {tolerance:.1%}."
    return {"agree": not apart, "tolerance": tolerance, "gaps": gaps, "why": why}


def _gap(arm: dict[str, Any], base: dict[str, Any]) -> float:
    """The worse of the training curve's and the held-out loss's. Near 0 it is absolute."""
    differences = [abs(a - b) for a, b in zip(arm["losses"], base["losses"], strict=True)]
    gap = sum(differences) / max(sum(base["losses"]), 0.1 * len(differences))
    if base["held_out_loss"] is None:
        return gap
    held_out = abs(arm["held_out_loss"] - base["held_out_loss"]) / max(base["held_out_loss"], 0.1)
    return max(gap, held_out) if math.isfinite(held_out) else 1.0


def text(report: Report) -> str:
    facts = "\n".join(
        f"{name + ':':10}{printable(value)}" for name, value in _facts(report).items()
    )
    tables = [table(_curves(report), left=9), table(_summary(report))] if _finished(report) else []
    return "\n\n".join([facts, *tables, textwrap.fill(printable(report["verdict"]["why"]), 100)])


def save(report: Report, folder: Path, overwrite: bool) -> list[Path]:
    facts = "\n".join(
        f"- **{name}:** {markdown_text(value)}" for name, value in _facts(report).items()
    )
    parts = ["# Padded against packed", facts, markdown_table(_summary(report))]
    parts += [markdown_text(report["verdict"]["why"]), f"![Loss curves and speed]({FILES[2]})\n"]
    markdown, data, image = paths = [folder / name for name in FILES]
    contents = {
        markdown: "\n\n".join(parts).encode(),
        data: f"{json.dumps(report, indent=2)}\n".encode(),
    }
    require_room(paths, overwrite)  # again, as another run may have finished meanwhile
    try:
        contents[image] = _plot(report)
    except Exception as error:  # the figures took long to measure, so they are saved even then
        write_all(contents)
        image.unlink(missing_ok=True)  # an earlier report's
        raise UsageError(
            f"wrote {data} and {markdown}, but no plot: {first_line(error)}"
        ) from error
    write_all(contents)
    return paths


def _finished(report: Report) -> dict[str, dict[str, Any]]:
    return {name: arm for name, arm in report["arms"].items() if "error" not in arm}


def _title(name: str, arm: dict[str, Any]) -> str:
    batches = "autopack" if ARMS[name].autopack else "packed" if ARMS[name].packed else "padded"
    return f"{batches}, {arm['attention']}"


def _facts(report: Report) -> dict[str, str]:
    data, settings = report["data"], report["settings"]
    sizes = [f", {arm['parameters']:,} parameters" for arm in _finished(report).values()]
    lora = f", LoRA of rank {settings['lora']}" if settings["lora"] else ""
    return {
        "Model": f"{settings['model'] or 'a new small Llama'}{''.join(sizes[:1])}",
        "Data": described(data),
        "Slice": f"{data['examples']:,} examples, {data['tokens']:,} tokens; {data['cut']} cut to "
        f"{settings['max_length']:,}; {data['held_out'] or 'none'} held out",
        "Training": f"{settings['steps']:,} steps of {settings['batch_size']}, {settings['dtype']}"
        f"{lora}, learning rate {settings['learning_rate']:g}, seed {settings['seed']}",
        "Device": report["hardware"],
        "Software": ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
    }


def _summary(report: Report) -> list[list[str]]:
    arms = _finished(report)
    base = arms.get(BASELINE, {}).get("seconds")
    header = ["run", "tokens processed", "seconds", "real tokens/s", "speed", "peak MB"]
    rows = [[*header, "mean loss", "held-out loss"]]
    for name, arm in arms.items():
        peak, held_out = arm["peak_bytes"], arm["held_out_loss"]
        rows.append([
            _title(name, arm), f"{arm['slots']:,}", f"{arm['seconds']:.1f}",
            f"{arm['tokens_a_second']:,.0f}", f"{base / arm['seconds']:.2f}x" if base else "-",
            f"{peak / 1e6:,.0f}" if peak else "-", f"{sum(arm['losses']) / len(arm['losses']):.4f}",
            "-" if held_out is None else f"{held_out:.4f}",
        ])  # fmt: skip
    return rows


def _curves(report: Report) -> list[list[str]]:
    """Each arm's loss at evenly spaced steps, with a bar."""
    curves = {_title(name, arm): arm["losses"] for name, arm in _finished(report).items()}
    last, top = report["settings"]["steps"] - 1, max(map(max, curves.values())) or 1
    steps = sorted({round(i * last / (_CURVE_ROWS - 1)) for i in range(_CURVE_ROWS)})

    def point(loss: float) -> str:
        return f"{loss:7.4f} {'#' * round(loss / top * _CURVE_WIDTH)}"

    return [
        ["step", *curves],
        *([str(i + 1), *(point(x[i]) for x in curves.values())] for i in steps),
    ]


def _plot(report: Report) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    curves, speeds = figure.subplots(1, 2, width_ratios=(3, 2))
    for (name, arm), style in zip(_finished(report).items(), ("-", "--", ":", "-."), strict=False):
        title, steps = _title(name, arm), range(1, len(arm["losses"]) + 1)
        curves.plot(steps, arm["losses"], style, marker=".", label=title)
        speeds.bar_label(speeds.barh(title, arm["tokens_a_second"]), fmt="%.0f", padding=2)
    curves.set(xlabel="step", ylabel="training loss", title=report["settings"]["model"] or "")
    if _finished(report):
        curves.legend()
    speeds.set(xlabel="real tokens a second", title=report["hardware"], xmargin=0.15)
    speeds.invert_yaxis()
    return image_of(figure)
