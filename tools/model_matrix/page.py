"""The support table, as the page docs/models.md."""

import collections

import transformers

from tools.model_matrix import checks, tiny
from tools.model_matrix.checks import Result
from varattn.cli.console import markdown_table

_METHOD = """\
`python -m tools.model_matrix` writes this page. It builds a tiny random model of each type, in
float32 on a CPU, and gives it text. The logits must match eager attention's to 2e-4 of the largest:
on a plain batch, padded on each side, packed in each form (against each example alone), and at each
step of generating from left-padded prompts. Under `autopack` so must the loss, the gradients, the
hidden states and a step from the cache, on rows with a shared prefix, padding and a hole. Remote
code, and a type that has not passed here, is
[tested on its first packed batch](transformers.md#models-that-we-have-not-checked)."""
_MEANINGS = {
    checks.OK: "Matches eager, on varattn's kernels.",
    checks.DENSE: "Matches eager, on the slower dense path: the model brings its own mask or bias.",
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
    passing = sum(
        all(verdict == checks.OK for name, verdict in result.verdicts.items() if name != "autopack")
        for result in causal
    )
    autopacked = sum(result.verdicts["autopack"] == checks.OK for result in causal)
    wrong = sum(checks.WRONG in result.verdicts.values() for result in results)
    return (
        f"Of the {len(causal)} causal-LM types in transformers {transformers.__version__}, "
        f"{passing} pass every check of the attention, and `autopack` packs {autopacked}. "
        f"Silently wrong: {wrong or 'none'}."
    )


def support_page(results: list[Result]) -> str:
    used = {verdict for result in results for verdict in result.verdicts.values()}
    key = [(f"`{verdict}`", meaning) for verdict, meaning in _MEANINGS.items() if verdict in used]
    sections = [
        "# Models",
        summary(results),
        _METHOD,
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
