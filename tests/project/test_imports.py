"""What `import varattn` loads, and that transformers finds us with or without it."""

import os
import subprocess
import sys
import warnings

import pytest

import _varattn_hook

USE = """
from transformers import AutoModelForCausalLM, LlamaConfig
import torch
config = LlamaConfig(vocab_size=8, hidden_size=16, intermediate_size=8, num_hidden_layers=1,
                     num_attention_heads=2)
model = AutoModelForCausalLM.from_config(config, attn_implementation="varattn")
logits = model(torch.tensor([[1, 2, 1, 2]]), position_ids=torch.tensor([[0, 1, 0, 1]])).logits[0]
print(torch.allclose(logits[:2], logits[2:], atol=1e-6))
"""


def python(code, **variables):
    command, environment = [sys.executable, "-c", code], os.environ | variables
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    return done.stdout.strip(), done.stderr


def test_importing_is_light():
    code = """
import sys, torch
heavy = {"triton", "transformers", "varattn.backends.cuda.driver"}
print("_varattn_hook" in sys.modules, sorted({*heavy, "varattn"} & set(sys.modules)))
import varattn
print(sorted(heavy & set(sys.modules)), torch.cuda.is_initialized())
"""
    assert python(code) == ("True []\n[] False", "")


@pytest.mark.parametrize(
    ("imports", "autoload"),
    [
        ("import varattn, transformers", "0"),
        ("from transformers import PreTrainedModel; import varattn", "0"),
        ("import torch", "1"),
        ("from varattn.migrations import restore", "1"),  # as unpickling a model does
        ("from transformers import PreTrainedModel", ""),
    ],
)
def test_any_order_and_no_import_at_all(imports, autoload):
    out, err = python(imports + USE, VARATTN_AUTOLOAD=autoload)
    assert out == "True", err


def test_a_subclass_of_ones_own_needs_no_other_import():
    code = """
from transformers import PreTrainedModel, PreTrainedConfig
class Mine(PreTrainedModel): pass
print(Mine(PreTrainedConfig(attn_implementation="varattn")).config._attn_implementation)
import transformers
print(type(transformers) is transformers.utils._LazyModule)
"""
    assert python(code)[0] == "varattn\nTrue"


FINDERS = {
    "delegates": """
class Finder:
    def find_spec(self, *given):
        others = (x for x in sys.meta_path if x is not self)
        return next(filter(None, (x.find_spec(*given) for x in others)), None)
sys.meta_path.insert(1, Finder())
""",
    "proxies": """
class Proxy:
    def __init__(self, real): self.real = real
    def __getattr__(self, name): return getattr(self.real, name)
sys.meta_path[:] = map(Proxy, sys.meta_path)
""",
    "comes first": "sys.meta_path.insert(0, importlib.machinery.PathFinder)",
}


@pytest.mark.parametrize("finder", FINDERS)
def test_beside_another_finder(finder):
    out, err = python(f"import importlib.machinery, sys, torch\n{FINDERS[finder]}{USE}")
    assert out == "True", err


@pytest.mark.parametrize("first", ["varattn", "torch.utils.flop_counter"])
def test_flops_are_counted_whichever_is_imported_first(first):
    code = f"""
import {first}, torch.utils.flop_counter, varattn
q = torch.ones(3, 1, 8)
with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
    varattn.varlen_attention(q, q, q, torch.tensor([0, 3]))
print(counter.get_total_flops())
"""
    assert python(code)[0] == str(4 * 9 * 8)


def test_the_switch():
    assert "is not supported" in python(USE, VARATTN_AUTOLOAD="0")[1]


def test_a_bad_switch_is_told_and_cannot_break_torch(monkeypatch):
    monkeypatch.setenv("VARATTN_AUTOLOAD", "off")
    with pytest.warns(RuntimeWarning, match="VARATTN_AUTOLOAD is 'off'"):
        _varattn_hook.autoload()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        _varattn_hook.autoload()
