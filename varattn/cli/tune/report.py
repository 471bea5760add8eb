"""What `varattn tune` prints. Each `of_` function gives the JSON and the text."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from varattn.backends import tuning
from varattn.cli.console import printable, table
from varattn.cli.tune.contest import Contest
from varattn.cli.tune.search import PEERS, Search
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
    rejected = [_rejection(x, choice) for x in search.contests for choice in x.rejected]
    found: dict[str, Any] = {
        "card": card,
        "record": str(path) if won else None,
        "classes": {x.field.name: entry_of(x) for x in won},
        "not_tuned": {x.field.name: _why_left(x) for x in search.contests if x.winner is None},
        "not_raced": _reasons(x.field.absent | x.untimed_peers for x in search.contests),
        "candidates": search.checked,
        "rejected": rejected,
        "ok": not any(x["was_in_use"] for x in rejected),
    }
    notes = "\n".join(map(printable, _notes(found)))
    return found, f"{card}\n{_METHOD}\n\n{table(rows, left=3)}\n\n{notes}" if won else notes


def _rejection(contest: Contest, choice: tuning.Choice) -> dict[str, Any]:
    """A tile that we made up may well not fit. A backend's own tiles must."""
    why = contest.rejected[choice]
    return {
        "class": contest.field.name,
        **choice.as_entry(),
        "why": why,
        "is_a_fault": choice in contest.field.entrants or not why.startswith(UNFIT),
        "was_in_use": choice == contest.field.incumbent,
    }


def _reasons(by_name: Iterable[dict[str, str]]) -> list[str]:
    return list(dict.fromkeys(f"{name}: {why}" for one in by_name for name, why in one.items()))


def _notes(found: dict[str, Any]) -> Iterator[str]:
    faults = [x for x in found["rejected"] if x["is_a_fault"]]
    unfit = len(found["rejected"]) - len(faults)
    yield f"Of {found['candidates']} candidates, {unfit} did not fit, and {len(faults)} failed."
    for x in faults:
        yield f"  {x['class']}: {x['backend']}{', which was in use' * x['was_in_use']}: {x['why']}"
    yield from (f"Not raced: {reason}" for reason in found["not_raced"])
    yield from (f"Not tuned: {name}: {why}" for name, why in found["not_tuned"].items())
    if named := os.environ.get("VARATTN_BACKEND"):
        yield f"VARATTN_BACKEND is {named!r}, which comes before the record."
    yield f"Stored in {found['record']}" if found["record"] else "Nothing was stored."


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
    in_use = (x for x in tuning.TILE_TYPES.items() if any(row[2] == x[0] for row in rows))
    notes = [f"A tile of {name} is its {', '.join(tile._fields)}." for name, tile in in_use]
    return found, "\n".join([text, *notes, *[printable(complaint or "")] * bool(complaint)])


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
        return "no GPU kernel can run it"
    return (
        "there was no time; give more --seconds" if contest.out_of_time else "no candidate passed"
    )
