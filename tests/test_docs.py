"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["api.md", "transformers.md"])
def test_examples(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    assert examples
    for example in examples:
        exec(example, {})


def test_links():
    links = [(page, x) for page in PAGES for x in re.findall(r"\]\(([\w./-]+)", page.read_text())]
    assert links
    assert [target for page, target in links if not (page.parent / target).exists()] == []
