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
        ("from transformers import PreTrainedModel", ""),
    ],
)
def test_any_order_and_no_import_at_all(imports, autoload):
    out, err = python(imports + USE, VARATTN_AUTOLOAD=autoload)
    assert out == "True", err


def test_the_switch():
    assert "is not supported" in python(USE, VARATTN_AUTOLOAD="0")[1]


def test_a_bad_switch_is_told_and_cannot_break_torch(monkeypatch):
    monkeypatch.setenv("VARATTN_AUTOLOAD", "off")
    with pytest.warns(RuntimeWarning, match="VARATTN_AUTOLOAD is 'off'"):
        _varattn_hook.autoload()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        _varattn_hook.autoload()
