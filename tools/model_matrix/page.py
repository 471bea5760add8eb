"""The support table, as the page docs/models.md."""

import collections

import transformers

from tools.model_matrix import checks, tiny
from tools.model_matrix.checks import Result
from varattn.cli.console import markdown_table

_METHOD = """\
`python -m tools.model_matrix` writes this page. It builds a tiny random model of each type, in
float32 on a CPU. Its results must match eager attention's to 2e-4 of the largest. Remote code, and
a type that has not passed here, is
[tested on its first packed batch](transformers.md#models-that-we-have-not-checked)."""
_COLUMNS = {
    "Plain, Padded": 'With `attn_implementation="varattn"`, the logits of a batch with no pads, '
    "and of one padded on each side.",
    "Packed": "The same for a packed batch in each form, against each example alone.",
    "Generating": "The same at each step of `generate`, from left-padded prompts.",
    "Autopack": "Under `autopack`, the logits, the loss and the gradients, on rows with a shared "
    "prefix and pads. For text alone, also a hole, the hidden states and a step from the cache.",
    "Prefill": "Under `autopack`, each step of `generate`, from prompts of which some are equal.",
    "Text": "The other columns of its table have an image or a sound in every row. These do not.",
}
_MEANINGS = {
    checks.OK: "Matches eager. Under Plain, Padded and Generating, that is on varattn's kernels. "
    "In the other columns some modules may [run on rows](autopack.md#layers-that-need-rows).",
    checks.DENSE: "Matches eager, on the slower dense path, for its own mask, bias or indexer.",
    checks.UNUSED: "Matches eager. The model has no attention.",
    checks.AS_SDPA: "Matches `sdpa` but not eager: the model lets its pads reach real tokens.",
    checks.LEFT_PADDED: "`autopack` leaves the batch padded, and says why.",
    checks.REFUSED: "Raises, and says what to use.",
    checks.NO_REFERENCE: "Not checked: the tiny model does not run with eager attention either.",
    checks.ERROR: "Fails with an error that is not varattn's.",
    checks.WRONG: "Differs in silence. This is a bug.",
}


def summary(results: list[Result]) -> str:
    causal = [result for result in results if result.family == tiny.CAUSAL]
    packed, autopacked = (
        sum(result.verdicts[name] == checks.OK for result in causal)
        for name in ("packed", "autopack")
    )
    wrong = sum(checks.WRONG in result.verdicts.values() for result in results)
    return (
        f"Of the {len(causal)} causal-LM types in transformers {transformers.__version__}, "
        f"{packed} take a packed batch, and `autopack` packs {autopacked}. "
        f"Silently wrong: {wrong or 'none'}."
    )


def support_page(results: list[Result]) -> str:
    used = {verdict for result in results for verdict in result.verdicts.values()}
    key = [(f"`{verdict}`", meaning) for verdict, meaning in _MEANINGS.items() if verdict in used]
    sections = [
        "# Models",
        summary(results),
        _METHOD,
        markdown_table([("Column", "What is checked"), *_COLUMNS.items()]),
        markdown_table([("Entry", "Meaning"), *key]),
    ]
    for family in tiny.FAMILIES:
        sections += [f"## {family}", _grouped([x for x in results if x.family == family])]
    return "\n\n".join(sections) + "\n"


def _grouped(results: list[Result]) -> str:
    """One row for all the types that fare alike, the best first."""
    groups = collections.defaultdict(list)
    for result in results:
        groups[tuple(result.verdicts.values())].append(result.kind)
    order = sorted(groups, key=lambda verdicts: [list(_MEANINGS).index(x) for x in verdicts])
    header = (*(name.capitalize() for name in results[0].verdicts), "Count", "Types")
    rows = [(*key, str(len(groups[key])), ", ".join(groups[key])) for key in order]
    return markdown_table([header, *rows])
