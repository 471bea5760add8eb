"""Builds a tiny model of every type of language model, and checks it against eager attention.

Exits with 1 if any gives a wrong result in silence, or fails with an error that is not ours.
"""

import argparse
import multiprocessing
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import transformers

from tools.model_matrix import page, tiny
from tools.model_matrix.checks import ERROR, OK, REFUSED, WRONG, Result, check_quietly
from varattn.cli.console import progress, table
from varattn.hf import models
from varattn.hf.mixers import table as mixers

_PACKED = {tiny.CAUSAL: "packed", tiny.MASKED: "packed", tiny.IMAGE_TEXT: "text, packed"}


def check_all(jobs: list[tuple[str, str]], trusted: frozenset[str]) -> list[Result]:
    results = []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for result in pool.map(check_quietly, jobs, [trusted] * len(jobs)):
            results.append(result)
            progress(len(results), len(jobs), "model types checked")
    return results


def packing_types(jobs: list[tuple[str, str]]) -> frozenset[str]:
    """The text types that pack rightly in every model that has them, if all are trusted."""
    # A type that is packed a layer at a time stays so until someone has read its backbone.
    by_layer = mixers.BY_LAYER - mixers.AROUND_MIXERS - models.PACKING_TYPES
    every = frozenset(transformers.CONFIG_MAPPING.keys()) | models.PACKING_TYPES
    passed, failed = set(), set(by_layer)
    for result in check_all([job for job in jobs if job[1] in _PACKED], every - by_layer):
        packed = result.verdicts[_PACKED[result.family]]
        if packed == OK:
            passed.add(result.text_kind)
        # A model of images may be refused for what lies around its text model.
        is_refused = packed == REFUSED and result.kind == result.text_kind
        if is_refused or {WRONG, ERROR} & set(result.verdicts.values()):
            failed.add(result.text_kind)
    return frozenset(passed - failed)


def write_types(names: frozenset[str]) -> None:
    path = Path(models.__file__)
    before, _, rest = path.read_text().partition('_NAMES = """\n')
    lines = textwrap.fill(" ".join(sorted(names)), 100, break_on_hyphens=False)
    path.write_text(f'{before}_NAMES = """\n{lines}\n{rest[rest.index(chr(34)) :]}')


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.model_matrix", description=__doc__)
    parser.add_argument(
        "types", nargs="*", help="print these alone; with none, check all and write docs/models.md"
    )
    parser.add_argument(
        "--write-types", action="store_true", help="first renew the list of types that may pack"
    )
    options = parser.parse_args()
    jobs = [(kind, family) for family in tiny.FAMILIES for kind in tiny.types_of(family)]
    if unknown := set(options.types) - {kind for kind, _ in jobs}:
        parser.error(f"transformers has no language model of type {', '.join(sorted(unknown))}")
    if options.types and options.write_types:
        parser.error("--write-types needs every type; name none")

    trusted = models.PACKING_TYPES
    if options.write_types:
        write_types(trusted := packing_types(jobs))
    results = check_all([job for job in jobs if job[0] in options.types] or jobs, trusted)
    bad = [result for result in results if {WRONG, ERROR} & set(result.verdicts.values())]
    rows = [[x.kind, " ".join(x.verdicts.values()), x.note] for x in results]
    print(table([["type", "verdicts, as in docs/models.md", "note"], *rows], left=3))
    if not options.types:
        path = Path(__file__).parents[2] / "docs" / "models.md"
        path.write_text(page.support_page(results))
        print(f"\n{page.summary(results)}\nWrote {path}")
    return int(bool(bad))


if __name__ == "__main__":
    sys.exit(main())
