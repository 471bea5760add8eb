"""What `import varattn` loads, and that its order with transformers does not matter."""

import subprocess
import sys

import pytest

USE = """
from transformers import AutoModelForCausalLM, LlamaConfig
import torch
config = LlamaConfig(vocab_size=8, hidden_size=16, intermediate_size=8, num_hidden_layers=1,
                     num_attention_heads=2)
model = AutoModelForCausalLM.from_config(config, attn_implementation="varattn")
logits = model(torch.tensor([[1, 2, 1, 2]]), position_ids=torch.tensor([[0, 1, 0, 1]])).logits[0]
print(torch.allclose(logits[:2], logits[2:], atol=1e-6))
"""


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_importing_is_light():
    code = """
import sys, torch, varattn
heavy = {"triton", "transformers", "varattn.backends.cuda.driver"}
print(sorted(heavy & set(sys.modules)), torch.cuda.is_initialized())
"""
    assert python(code) == "[] False"


@pytest.mark.parametrize(
    "imports",
    [
        "import varattn, transformers",
        "import transformers, varattn",
        "from transformers import PreTrainedModel; import varattn",
    ],
)
def test_either_order(imports):
    assert python(imports + USE) == "True"
