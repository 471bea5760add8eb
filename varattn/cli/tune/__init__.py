"""`varattn tune`: finds the fastest right backend and tiles on this card, and stores them."""

import argparse
import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import torch

from varattn.backends import tuning
from varattn.cli import data
from varattn.cli.console import (
    UsageError,
    cause_of,
    default_device,
    memory_of,
    note,
    positive_float,
    require,
    usual_half_type,
)
from varattn.cli.files import require_room, write_all
from varattn.cli.tune import cases, report
from varattn.cli.tune.contest import Contest
from varattn.cli.tune.search import Search
from varattn.cli.tune.trials import Trials
from varattn.cli.tune.workers import Workers

_SECONDS = 240
_MOST_WORKERS, _BYTES_A_WORKER = 12, 3e9  # of the card's memory, and of the host's
_MOST_ROWS = 1000
_FOR_DATA = ("tokenizer", "columns", "split", "subset")
_FOR_A_RUN = ("model", "data", "dtype", "seconds", *_FOR_DATA)


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "tune",
        help="find the fastest kernels for this GPU",
        description="Checks the backends and their tiles against float64, times those that are "
        "right, and stores the winners, which later processes use by themselves. Run it while the "
        "GPU is idle. Exits with 1 if the kernel that a class of calls had before fails.",
    )
    add = parser.add_argument
    add("--model", metavar="NAME", help="a hub name or a folder, to tune its kinds of layer")
    add("--data", metavar="FILE", help=f"to time on its lengths: {data.HELP}")
    add("--tokenizer", metavar="NAME", help="for --data, if it is text (the model's)")
    data.add_options(parser)
    add("--dtype", choices=("bfloat16", "float16"), help="(bfloat16, if the card has it)")
    add("--seconds", type=positive_float, help=f"about how long it may take ({_SECONDS})")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--show", action="store_true", help="only print what is stored for this card")
    instead("--reset", action="store_true", help="only delete your records for this card")
    add("--json", action="store_true", help="print JSON instead of tables")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    given = [name for name in _FOR_A_RUN if getattr(options, name) is not None]
    if empty := [name for name in given if getattr(options, name) == ""]:
        raise UsageError(f"--{empty[0]} is empty")
    if given and (options.show or options.reset):
        raise UsageError(f"--show and --reset tune nothing; leave out --{given[0]}")
    if options.data is None and (for_data := {*_FOR_DATA} & {*given}):
        raise UsageError(f"--{min(for_data)} is for --data, which is not given")
    trials, code = trials_here(), 0
    if trials is None:
        found, text = {"card": None}, "There is no GPU, so there is nothing to tune."
    elif options.show:
        found, text = report.of_records(trials.card)
    elif options.reset:
        found, text = report.of_reset(trials.card, _reset(trials.card))
    else:
        found, text = _tune(options, trials)
        code = int(not found["ok"])
    print(json.dumps({"format": report.FORMAT, **found}, indent=2) if options.json else text)
    return code


def trials_here() -> Trials | None:
    card = tuning.card_of(torch.empty(0, device=default_device()))
    return None if card is None else Trials(card, default_device())


def _tune(options: argparse.Namespace, trials: Trials) -> tuple[dict[str, Any], str]:
    with _in_the_cache() as folder:
        require_room([path := folder / tuning.file_name(trials.card)], overwrite=True)
    wanted = _cases(options)

    def keep(contest: Contest) -> None:
        """Another run may be writing too, so the record is read again under a lock."""
        with _in_the_cache() as folder, filelock.FileLock(folder / "lock"):
            entries: tuning.Entries = {}
            with contextlib.suppress(tuning.Unusable):
                entries = tuning.read(path, trials.card)
            entries[contest.field.name] = report.entry_of(contest)
            write_all({path: tuning.encoded(trials.card, entries)})

    note(f"Tuning {trials.card}")
    with Workers(_worker_count(trials.device), trials.setting) as workers:
        search = Search(workers, trials, options.seconds or _SECONDS)
        search.run(wanted, keep)
    return report.of_search(trials.card, search, path)


def _cases(options: argparse.Namespace) -> list[cases.Case]:
    layers, tokenizer, lengths = list(cases.COMMON), None, []
    if name := options.tokenizer or options.model:
        require("transformers", "--model" if options.model else "--tokenizer")
        from varattn.cli.pretrained import load_config, load_tokenizer

        layers = cases.layers_of(load_config(options.model)) if options.model else layers
        tokenizer = None if options.data is None else load_tokenizer(name)
    if options.data is not None:
        source = data.Data(options.data, options.columns, options.split, options.subset)
        lengths = cases.pack_of(map(len, source.token_ids(tokenizer, _MOST_ROWS)))
        for warning in source.description()["warnings"]:
            note(f"Warning: {warning}")
    dtype = options.dtype or usual_half_type()
    if dtype == "bfloat16" and options.dtype and usual_half_type() != dtype:
        raise UsageError("this card has no bfloat16 kernels; give --dtype float16")
    return cases.cases_of(layers, dtype, lengths)


def _worker_count(device: torch.device) -> int:
    memory = min(memory_of(device), memory_of(torch.device("cpu")))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, int(memory / _BYTES_A_WORKER), _MOST_WORKERS))


def _reset(card: str) -> list[Path]:
    with _in_the_cache() as folder:
        paths = tuning.files_of(folder, card)
        for path in paths:
            path.unlink(missing_ok=True)
    return paths


@contextlib.contextmanager
def _in_the_cache() -> Iterator[Path]:
    try:
        yield tuning.own_folder()
    except (UsageError, OSError, RuntimeError) as error:  # the last is for a user with no home
        cure = "set VARATTN_CACHE_DIR to a folder that you can write to, for training too"
        raise UsageError(
            f"the tuning record cannot be changed: {cause_of(error)}; {cure}"
        ) from error
