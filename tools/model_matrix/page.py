"""The results, as the page docs/models.md."""

import collections

import transformers

from tools.model_matrix import checks, tiny
from tools.model_matrix.checks import Result

_METHOD = """\
`python -m tools.model_matrix` writes this page. It runs a tiny random model of each type on a CPU,
and compares its outputs and gradients with eager attention's. Plain, padded and packed batches and
generating use `attn_implementation="varattn"`. Prefill is `generate` under `autopack`, and "text"
means a batch with no image or sound. Each paragraph below starts with the checks that its types
do not simply pass, as "result: checks". The results mean:"""
_MEANINGS = {
    checks.OK: "",
    checks.DENSE: "Right, but through SDPA with a full mask.",
    checks.UNUSED: "Right. The model has no attention.",
    checks.AS_SDPA: "Matches `sdpa` and not eager, as the model lets pads reach real tokens.",
    checks.LEFT_PADDED: "`autopack` leaves the batch padded.",
    checks.REFUSED: "Raises, and says what to use.",
    checks.NO_REFERENCE: "The tiny model does not run with eager attention either.",
    checks.ERROR: "Fails with an error that is not varattn's.",
    checks.WRONG: "Differs in silence. This is a bug.",
}
_TITLES = {checks.LEFT_PADDED: "Stays padded", checks.NO_REFERENCE: "Not checked"}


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
    used = {verdict for result in results for verdict in result.verdicts.values()} - {checks.OK}
    key = (f"- **{_title(x)}:** {meaning}" for x, meaning in _MEANINGS.items() if x in used)
    sections = ["# Checked models", summary(results), _METHOD, "\n".join(key)]
    for family in tiny.FAMILIES:
        sections += [f"## {family}", *_grouped([x for x in results if x.family == family])]
    return "\n\n".join(sections) + "\n"


def _title(verdict: str) -> str:
    return _TITLES.get(verdict, verdict.capitalize())


def _grouped(results: list[Result]) -> list[str]:
    """One paragraph for all the types that fare alike, the best first."""
    groups = collections.defaultdict(list)
    for result in results:
        groups[tuple(result.verdicts.items())].append(result.kind)
    order = sorted(groups, key=lambda pairs: [list(_MEANINGS).index(x) for _, x in pairs])
    return [f"**{_heading(dict(pairs))}** {', '.join(groups[pairs])}" for pairs in order]


def _heading(verdicts: dict[str, str]) -> str:
    parts = []
    for verdict in dict.fromkeys(x for x in verdicts.values() if x != checks.OK):
        names = [name.replace(", ", "-") for name, x in verdicts.items() if x == verdict]
        parts.append(
            f"{_title(verdict)}: {'all' if len(names) == len(verdicts) else ', '.join(names)}."
        )
    return " ".join(parts) or "All pass."
