"""Each recipe in the manual gives sdpa's results: whole and with LoRA, with and without gradient
checkpointing and bfloat16 autocast."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers

import varattn
from tests import ROOT
from varattn.backends.launch import Launch

PAGE = (ROOT / "docs" / "recipes.md").read_text()
START, *BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.S)
NAMES = ("trainer", "sft", "own loop", "padded", "padded sft", "dpo", "grpo", "generate")
RECIPES = dict(zip((*NAMES, "continuous", "compiled"), BLOCKS, strict=True))

pytestmark = [
    pytest.mark.usefixtures("recipes"),
    pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"]),
    pytest.mark.parametrize("checkpointing", [False, True], ids=["stored", "checkpointed"]),
    pytest.mark.parametrize("bfloat16", [False, True], ids=["float32", "bfloat16"]),
]


def whatever_the_probabilities(probabilities, num_samples):
    """Or rounding could give GRPO other completions to learn from."""
    return torch.randint(probabilities.shape[1], (len(probabilities), num_samples))


def outcome(recipe, attention, lora, checkpointing, bfloat16):
    """All that the recipe logs or prints, and the gradients that it leaves."""
    texts, logged, logits = [], [], []
    torch.manual_seed(0)
    exec(START.replace('"varattn"', repr(attention)), names := {"print": texts.append})
    model, has_a_trainer = names["model"], "Trainer" in recipe
    model.config.use_cache = False  # or sdpa would let packed examples see each other
    if checkpointing and not has_a_trainer:
        model.train("backward" in recipe).gradient_checkpointing_enable()
    if "get_peft_model" in recipe:  # its own adapter and its own autocast
        recipe = recipe if lora else re.sub(r"model = peft.*?\n\)", "", recipe, flags=re.S)
        recipe = recipe.replace("torch.bfloat16)", f"torch.bfloat16, enabled={bfloat16})")
    elif lora:
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        names["model"] = peft.get_peft_model(model, adapter)
    if "generate(" in recipe:  # rounding may change a token, so its first logits are compared
        model.lm_head.register_forward_hook(lambda *x: logits.append(x[2][:, -1].float().std(1)))
    check_arguments = transformers.TrainingArguments.__post_init__

    def with_our_settings(arguments):
        arguments.gradient_checkpointing, arguments.bf16 = checkpointing, bfloat16
        arguments.use_cpu, arguments.logging_steps = True, 1
        check_arguments(arguments)

    def log(trainer, logs, *_):
        logged.extend(logs[x] for x in ("loss", "grad_norm") if x in logs)

    with (
        mock.patch.object(transformers.TrainingArguments, "__post_init__", with_our_settings),
        mock.patch.object(transformers.Trainer, "log", log),
        mock.patch.object(torch, "multinomial", whatever_the_probabilities),
        mock.patch.object(torch, "compile", functools.partial(torch.compile, backend="eager")),
        mock.patch.object(varattn, "autopack", lambda x: x)
        if attention == "sdpa"
        else contextlib.nullcontext(),
        torch.autocast("cpu", torch.bfloat16, enabled=bfloat16 and not has_a_trainer),
    ):
        exec(recipe, names)
    logged += [x.grad.norm().item() for x in model.parameters() if x.grad is not None]
    return texts, logged + (logits[0].tolist() if logits else [])


@pytest.mark.filterwarnings("error:varattn")
@pytest.mark.parametrize("name", RECIPES)
def test_in_python(name, lora, checkpointing, bfloat16):
    torch.compiler.reset()
    with mock.patch.object(Launch, "forward", autospec=True, side_effect=Launch.forward) as spy:
        texts, figures = outcome(RECIPES[name], "varattn", lora, checkpointing, bfloat16)
    dtypes = {call.args[1].q.dtype for call in spy.call_args_list}
    want_texts, want = outcome(RECIPES[name], "sdpa", lora, checkpointing, bfloat16)
    assert dtypes
    assert (torch.bfloat16 in dtypes) == bfloat16
    assert texts or figures
    assert bfloat16 or sorted(map(str, texts)) == sorted(map(str, want_texts))
    tolerance = 0.03 if bfloat16 else 1e-4
    assert figures == pytest.approx(want, rel=tolerance, abs=tolerance / 10)


def test_in_a_shell(lora, checkpointing, bfloat16):
    (command,) = re.findall(r"```sh\n(trl .*?)\n```", PAGE, re.S)
    command += f" --use_peft {lora} --gradient_checkpointing {checkpointing} --bf16 {bfloat16}"
    command += " --use_cpu --logging_steps 1"
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert Path(f"tuned/{'adapter_' * lora}model.safetensors").exists()
    history = json.loads(Path("tuned/checkpoint-2/trainer_state.json").read_text())["log_history"]
    assert [0 < step["grad_norm"] < 100 for step in history] == [True, True]
