"""What `varattn tune` prints. Each `of_` function gives the JSON and the text."""

import os
from pathlib import Path
from typing import Any

from varattn.backends import tuning
from varattn.cli.console import printable, table
from varattn.cli.tune.search import PEERS, Contest, Search
from varattn.cli.tune.trials import UNFIT

FORMAT = 1  # of the JSON
Report = tuple[dict[str, Any], str]
_METHOD = (
    "Times are microseconds on the GPU for both passes. A figure in brackets is that time over the "
    'time "after".'
)


def entry_of(contest: Contest) -> dict[str, Any]:
    """What a record holds for a class that has a winner."""
    assert contest.winner is not None
    (heads, kv_heads, *_), lengths = contest.case.layer, contest.case.lengths
    pack = {"heads": heads, "kv_heads": kv_heads, "sequences": len(lengths), "tokens": sum(lengths)}
    times = {name: round(seconds * 1e6, 1) for name, seconds in sorted(contest.seconds.items())}
    return {**contest.winner.as_entry(), "timed_on": pack, "microseconds": times}


def of_search(card: str, search: Search, path: Path) -> Report:
    won = [x for x in search.contests if x.winner is not None]
    rows = [["class", "was", "is", "before", "after", *PEERS]]
    for contest in won:
        was, entry = contest.field.incumbent, entry_of(contest)
        times = [_time(entry["microseconds"], name) for name in rows[0][3:]]
        rows.append([contest.field.name, was.backend if was else "torch", entry["backend"], *times])
    rejected = [
        {
            "class": x.field.name,
            **choice.as_entry(),
            "why": why,
            "was_in_use": choice == x.field.incumbent,
        }
        for x in search.contests
        for choice, why in x.rejected.items()
    ]
    left = {x.field.name: _why_left(x) for x in search.contests if x.winner is None}
    found = {
        "card": card,
        "record": str(path) if won else None,
        "classes": {x.field.name: entry_of(x) for x in won},
        "not_tuned": left,
        "candidates": search.checked,
        "rejected": rejected,
        "ok": not any(x["was_in_use"] for x in rejected),
    }
    faulty = [x for x in rejected if x["was_in_use"] or not x["why"].startswith(UNFIT)]
    unfit = len(rejected) - len(faulty)
    lines = [
        f"Of {search.checked} candidates, {unfit} did not fit the card, and {len(faulty)} failed.",
        *(
            f"  {x['class']}: {x['backend']}{', which was in use' * x['was_in_use']}: {x['why']}"
            for x in faulty
        ),
        *(f"Not tuned: {name}: {why}" for name, why in left.items()),
        f"Stored in {path}" if won else "Nothing was stored.",
    ]
    if named := os.environ.get("VARATTN_BACKEND"):
        lines.append(f"VARATTN_BACKEND is {named!r}, which comes before the record.")
    parts = [f"{card}\n{_METHOD}", table(rows, left=3), "\n".join(map(printable, lines))]
    return found, "\n\n".join(parts if won else parts[2:])


def of_records(card: str) -> Report:
    shipped, own, complaint = tuning.Records.of(card)
    found = {"card": card, "own": own, "shipped": shipped, "complaint": complaint}
    rows = [["class", "record", "backend", *tuning.KERNELS]]
    for name, entry in (shipped | own).items():
        tiles = (
            ", ".join(str(int(x)) for x in entry[kernel].values()) for kernel in tuning.KERNELS
        )
        rows.append([name, "yours" if name in own else "shipped", entry["backend"], *tiles])
    text = table(rows, left=6) if rows[1:] else f"{card} is not tuned; run `varattn tune`."
    return found, text + (f"\n{printable(complaint)}" if complaint else "")


def of_reset(card: str, deleted: list[Path]) -> Report:
    text = "\n".join(printable(f"Deleted {path}") for path in deleted)
    return {"card": card, "deleted": list(map(str, deleted))}, text or f"{card} has no record."


def _time(microseconds: dict[str, float], name: str) -> str:
    if name not in microseconds:
        return "-"
    ratio = "" if name == "after" else f" ({microseconds[name] / microseconds['after']:.2f})"
    return f"{microseconds[name]:,.0f}{ratio}"


def _why_left(contest: Contest) -> str:
    if not contest.field.entrants:
        return "no GPU kernel can run it; `varattn doctor` says which are missing"
    if contest.rejected:
        return "no candidate passed"
    return "there was no time; give more --seconds, or --model"
