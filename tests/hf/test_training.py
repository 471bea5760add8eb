"""Packed training against padded eager training, in every loss and the final weights."""

import random
from contextlib import nullcontext

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.models import DEVICE, FAMILIES, examples, flattened, gradients, pair, tiny, with_labels
from tools.gpusim.cuda_driver import CudaDriver, attached
from tools.gpusim.driver import active
from tools.gpusim.emulator import EmulatingDriver


def train(model, collate):
    # Adam would turn the rounding noise of a zero gradient, such as a key bias's, into full steps.
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.05, momentum=0.9)
    rng, losses = random.Random(0), []
    for step in range(30):
        loss = model(**collate(examples([rng.randint(2, 40) for _ in range(4)], step % 5))).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return {"losses": torch.stack(losses), **model.state_dict()}


def assert_same_training(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=2e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_thirty_steps(family):
    want = train(tiny(family), with_labels)
    assert want["losses"][-5:].mean() < 0.8 * want["losses"][0]  # it learns
    assert_same_training(train(tiny(family, "varattn"), flattened), want)

    # The control: with a cache, which is the default, eager lets packed documents see each other.
    leaky = train(tiny(family), flattened)
    for name in ("losses", "model.layers.0.self_attn.q_proj.weight"):
        with pytest.raises(AssertionError):
            assert_same_training(leaky[name], want[name])


def test_every_backend_under_a_model(target, monkeypatch):
    monkeypatch.setenv("VARATTN_BACKEND", target.backend)
    eager, ours = pair("qwen2", head_dim=target.size(8))
    rows = examples([9, 20, 3])
    want = gradients(eager, with_labels(rows))
    batch = {name: x.to(target.device) for name, x in flattened(rows).items()}
    if target.dtype() == torch.float32:
        got = gradients(ours.to(target.device), batch)
        return torch.testing.assert_close(got, want, check_device=False)

    # Mixed precision, as on a T4. The bar is the error that eager attention then makes.
    with torch.autocast(DEVICE, torch.float16):
        baseline = gradients(eager, with_labels(rows))
    with torch.autocast(target.device, torch.float16):
        got = gradients(ours.to(target.device), batch)
    for name, grad in want.items():
        assert (got[name].to(DEVICE) - grad).norm() <= 3 * (baseline[name] - grad).norm(), name


@pytest.mark.filterwarnings("error::varattn.PerformanceWarning")
@pytest.mark.parametrize(
    ("kind", "card"),
    [("gemma4", "cpu"), ("gemma4", "sm_80"), ("gemma4", "sm_120"), ("gemma3", "sm_75")],
)
def test_a_gemma_with_its_real_head_sizes(kind, card, monkeypatch):
    """Behind a stand-in card it runs the compiled kernels, in float16."""
    how = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    how |= {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 8}
    how |= {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64}
    how |= {"vocab_size_per_layer_input": 64} if kind == "gemma4" else {}
    stand_in, sizes = nullcontext(), set()
    if card != "cpu":
        name = "cuda" if card == "sm_75" else "triton"
        monkeypatch.setattr("varattn.backends.kernels_for", lambda _: (name,))
        stand_in = attached(CudaDriver(card)) if name == "cuda" else active(EmulatingDriver(card))

    def losses(attention, collate, mixed=card != "cpu"):
        torch.manual_seed(0)
        config = AutoConfig.for_model(f"{kind}_text", **how)
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        for x in (layer.self_attn for layer in model.model.layers):
            sizes.add(x.head_dim)
            if kind == "gemma4":  # it scales its logits by these weights alone
                x.q_norm.weight.data *= x.head_dim**-0.5
        optimizer, found = torch.optim.SGD(model.parameters(), lr=0.01), []
        batch = {n: x.cpu() for n, x in collate(examples([9, 20, 3])).items()}
        for _ in range(3):
            with torch.autocast("cpu", torch.float16, enabled=mixed):
                found.append(model(**batch).loss)
            found[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(found).detach()

    want = losses("eager", with_labels, mixed=False)
    # In mixed precision the bar is the error that eager attention then makes.
    bar = 2e-5 + 3 * (losses("eager", with_labels) - want).abs().max()
    with stand_in as driver:
        got = losses("varattn", flattened)
    assert sizes == ({256, 512} if kind == "gemma4" else {256})
    assert want[-1] < want[0] - 0.1
    assert card == "cpu" or len(driver.launches) >= 3 * 2 * 3
    assert (got - want).abs().max() <= bar


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant):
    model, batch = tiny("mistral", "varattn", attention_dropout=0.3), flattened(examples([9, 20]))
    want = gradients(model, batch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(model, batch), want)
    with pytest.raises(AssertionError):  # the dropout was really there
        torch.testing.assert_close(gradients(tiny("mistral", "varattn"), batch), want)


def test_autocast_is_as_accurate_as_eager():
    eager, ours = pair("llama")
    rows = examples([30, 20, 25])
    exact = gradients(eager, with_labels(rows))

    def error(model, batch):
        with torch.autocast(model.device.type, torch.bfloat16):
            got = gradients(model, batch)
        return max((got[name] - exact[name]).abs().max() for name in exact)

    assert 0 < error(ours, flattened(rows)) < 2 * error(eager, with_labels(rows))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("pinned", [False, True])
def test_checkpoints_kept_on_the_host(reentrant, pinned):
    """GPT-2 passes its mask by position, so the mask is saved too."""
    model = tiny("gpt2", "varattn", attn_pdrop=0.3, resid_pdrop=0, embd_pdrop=0)
    batch = flattened(examples([9, 20]))
    want = gradients(model, batch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with torch.autograd.graph.save_on_cpu(pin_memory=pinned):
        torch.testing.assert_close(gradients(model, batch), want)
