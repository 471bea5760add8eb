"""The rules of the layout that docs/contributing.md states."""

import ast
import graphlib
import re

import pytest
import torch

from tests import ROOT

# Each may import those of a lower rank, and itself.
RANKS = {"internals": 0, "tracing": 1, "backends": 2, "ops": 3, "plan": 4, "api": 5}
RANKS |= {
    "reference": 0,
    "accuracy": 1,
    "vmap": 0,
    "diagnostics": 0,
    "flops": 5,
    "hf": 6,
    "migrations": 7,
    "training": 7,
    "cli": 8,
    "integrations": 8,
    "__init__": 9,
    "__main__": 9,
}
# Private attributes of torch's objects, which can be reached with no mention of torch.
OF_OBJECTS = {*dir(torch.Tensor), *dir(torch.nn.Module()), *dir(torch.nn.Parameter())}


def sources(folder):
    return {path.relative_to(ROOT): path.read_text() for path in (ROOT / folder).rglob("*.py")}


def imports(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def wrong_way(part, text):
    ours = {name[1] for name in imports(text) if name[0] == "varattn" and len(name) > 1}
    wrong = {other for other in ours - {part} if RANKS[other] >= RANKS[part]}
    outside = {"tests", "bench", "tools"} | ({"transformers"} if RANKS[part] < 6 else set())
    return wrong | outside.intersection(name[0] for name in imports(text))


def test_imports_point_one_way():
    found = {
        str(path): wrong_way(path.parts[1].removesuffix(".py"), text)
        for path, text in sources("varattn").items()
    }
    assert {path: names for path, names in found.items() if names} == {}
    assert wrong_way("ops", "from varattn import plan; import transformers") == {
        "plan",
        "transformers",
    }


def test_the_modules_of_hf_form_no_cycle():
    """Imports inside functions count too."""
    files = {".".join(path.with_suffix("").parts): x for path, x in sources("varattn/hf").items()}
    needs = {
        name: {".".join(x[:n]) for x in imports(text) for n in (len(x), len(x) - 1)} & set(files)
        for name, text in files.items()
    }
    graphlib.TopologicalSorter(needs).prepare()
    assert "varattn.hf.forward.wrapper" in needs["varattn.hf.register"]


@pytest.mark.parametrize(
    ("folder", "others"),
    [("tests", {"bench"}), ("bench", {"tests"}), ("tools", {"tests", "bench"})],
)
def test_tests_and_bench_share_only_tools(folder, others):
    imported = {name[0] for text in sources(folder).values() for name in imports(text)}
    assert ("varattn" in imported, imported & others) == (True, set())


def private_apis(text):
    """The private names of torch and Triton that this code imports or reaches."""
    paths = [name for name in imports(text) if name[0] in ("torch", "triton")]
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute):
            path = re.split(r"\.|\(.*\)", ast.unparse(node))
            if path[0] in ("torch", "triton") or (
                node.attr in OF_OBJECTS and path[:-1] != ["self"]
            ):
                paths.append(path if path[0] in ("torch", "triton") else [node.attr])
    return {name for path in paths for name in path if re.match("_[^_]", name)}


def test_private_apis_are_used_in_one_file():
    found = {str(path): private_apis(text) for path, text in sources("varattn").items()}
    assert found.pop("varattn/internals.py")
    assert {path: names for path, names in found.items() if names} == {}
    planted = "from torch import _C; torch.utils._pytree.f(x._version, model._modules, self._mine)"
    assert private_apis(planted) == {"_C", "_pytree", "_version", "_modules"}


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (re.compile("is_compiling"), {"varattn/tracing.py"}),
        (re.compile(r"\breal_k\b"), {"varattn/migrations.py"}),
    ],
    ids=["forks on tracing", "holes"],
)
def test_it_lives_in_one_place(pattern, homes):
    users = [path for path, text in sources("varattn").items() if pattern.search(text)]
    assert {"/".join(path.parts[:2]) for path in users} == homes
