"""`varattn.check_packing`."""

import random
import warnings
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers

import varattn
from tests import models as batches
from tools.model_matrix import tiny
from varattn.hf import model_table, telling

MLP = "model.layers.1.mlp"


def build(kind, attention="varattn", family=tiny.CAUSAL):
    return tiny.tiny_model(tiny.tiny_config(kind, family), attention, family)


def leaking(share, dtype=torch.float32):
    """A Llama in which one module adds to each token a share of the one before."""
    model = build("llama").to(dtype)
    model.get_submodule(MLP).register_forward_hook(lambda _, __, x: x + share * x.roll(1, 1))
    return model


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gemma3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_packs(kind, dtype):
    report = varattn.check_packing(build(kind).to(batches.DEVICE, dtype))
    assert (bool(report), report.apart, report.module) == (True, True, None)
    assert str(report).startswith("Packed documents stay apart")


@pytest.mark.parametrize(
    ("kind", "attention", "module", "words"),
    [
        ("lfm2", "varattn", "model.layers.0.conv", "carries one document's tokens"),
        ("mamba", "varattn", "backbone.layers.0.mixer", "Pad instead"),
        (
            "roberta",
            "varattn",
            "roberta.embeddings.position_embeddings",
            "unlike the same one alone",
        ),
        ("llama", "sdpa", "model.layers.0.self_attn", 'set_attn_implementation("varattn")'),
    ],
)
def test_the_first_module_that_leaks(kind, attention, module, words):
    report = varattn.check_packing(build(kind, attention))
    assert (bool(report), report.module, report.difference > 0.1) == (False, module, True)
    assert module in str(report)
    assert words in str(report)


@pytest.mark.parametrize(("share", "dtype"), [(3e-5, torch.float32), (0.03, torch.bfloat16)])
def test_a_leak_that_is_smaller_than_rounding_may_be(share, dtype):
    assert varattn.check_packing(leaking(share, dtype)).module == MLP
    assert varattn.check_packing(leaking(0, dtype))


def test_a_leak_that_runs_backwards_or_gives_nan():
    for leak in (lambda x: x + x.roll(-1, 1), lambda x: x * (torch.nan if x.shape[1] > 20 else 1)):
        model = build("llama")
        model.get_submodule(MLP).register_forward_hook(lambda _, __, x, leak=leak: leak(x))
        assert varattn.check_packing(model).module == MLP


def test_a_wrapper_of_ones_own():
    class Wrapper(torch.nn.Module):
        def __init__(self, pool):
            super().__init__()
            self.inner, self.pool = build("llama"), pool

        def forward(self, input_ids, position_ids=None):
            return self.pool(self.inner(input_ids, position_ids=position_ids).logits)

    assert varattn.check_packing(Wrapper(torch.tanh))
    assert varattn.check_packing(Wrapper(lambda x: x.softmax(1))).module == ""
    assert "one result for the whole row" in str(
        varattn.check_packing(Wrapper(lambda x: x.mean(1)))
    )


@pytest.mark.parametrize(
    ("maker", "words"),
    [
        (transformers.AutoModelForSequenceClassification, "one result a row"),
        (transformers.AutoModelForQuestionAnswering, "one span for each row"),
        (transformers.AutoModel, "the whole row, as 'pooler_output'"),
    ],
)
def test_heads_that_act_on_a_row(maker, words):
    model = maker.from_config(tiny.tiny_config("bert", tiny.MASKED), attn_implementation="varattn")
    report = varattn.check_packing(model)
    assert (report.apart, words in report.why) == (False, True), report


def test_odd_models():
    model = build("llama")
    model.model.norm = torch.jit.script(torch.nn.LayerNorm(64))
    assert varattn.check_packing(model)
    model.lm_head.register_forward_hook(lambda _, __, x: x.mean((0, 1)))
    assert "the whole row, as 'logits'" in varattn.check_packing(model).why
    model.lm_head.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN for a document alone"):
        varattn.check_packing(model)


def test_a_fault_that_tiny_documents_do_not_show():
    config = tiny.tiny_config("esm", tiny.MASKED, token_dropout=True, mask_token_id=1)
    report = varattn.check_packing(tiny.tiny_model(config, "varattn", tiny.MASKED))
    assert (report.apart, "token dropout" in report.why) == (False, True)


def with_adapter(method, trained=True, **settings):
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    small = {"target_modules": ["v_proj", "o_proj"], "total_step": 9, "feedforward_modules": []}
    small |= dict.fromkeys(["r", "vector_length", "n_frequency", "block_size", "group_size"], 4)
    small |= {"adapter_len": 2, "adapter_layers": 1, "boft_block_size": 4, "token_indices": [9, 20]}
    if method in ("ADAPTION_PROMPT", "TRAINABLE_TOKENS"):
        del small["target_modules"]
    if method in ("OFT", "ADALORA"):
        small |= {"r": 0, "oft_block_size": 4} if method == "OFT" else {"r": 8}
    fitting = {name: x for name, x in small.items() if name in kind.__dataclass_fields__}
    model = peft.get_peft_model(
        batches.tiny("llama", "varattn"), kind(task_type="CAUSAL_LM", **fitting, **settings)
    )
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.1 * trained * weight.requires_grad
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", sorted(model_table.PACKING_ADAPTERS))
def test_each_adapter_that_the_table_trusts(method, monkeypatch):
    # BOFT would compile a CUDA extension, which it can do without.
    monkeypatch.setattr("torch.utils.cpp_extension.load", mock.Mock(side_effect=RuntimeError))
    assert varattn.check_packing(with_adapter(method))


def test_adapters_that_act_by_row():
    first = "base_model.model.model.layers.0.self_attn.v_proj"
    assert varattn.check_packing(with_adapter("LILY")).module == first
    assert (
        varattn.check_packing(with_adapter("LORA", alora_invocation_tokens=[3, 4])).module == first
    )
    untrained = varattn.check_packing(with_adapter("LORA", False, alora_invocation_tokens=[3, 4]))
    assert (untrained.apart, "activated LoRA" in untrained.why) == (False, True)
    prompted = varattn.check_packing(with_adapter("PROMPT_TUNING", num_virtual_tokens=3))
    assert (prompted.apart, "prompt tuning" in prompted.why) == (False, True)


@pytest.mark.parametrize("fails", [False, True])
def test_it_leaves_no_trace(fails, monkeypatch):
    def draw(*_):
        random.random(), np.random.rand(), torch.rand(1)
        if fails:
            raise MemoryError

    def state():
        modules = [
            (x.training, len(x._forward_hooks), len(x._forward_pre_hooks)) for x in model.modules()
        ]
        generators = (
            random.getstate(),
            np.random.get_state()[1:3][1],
            torch.get_rng_state().tolist(),
        )
        return modules, generators, [x.grad for x in model.parameters()], torch.is_grad_enabled()

    monkeypatch.setattr(telling, "warned", set())
    model = build("lfm2").train()
    model.model.layers[1].eval()
    model.lm_head.register_forward_hook(draw)
    before = state()
    with warnings.catch_warnings(), pytest.raises(MemoryError) if fails else torch.enable_grad():
        warnings.filterwarnings("error", "varattn")
        varattn.check_packing(model)
    assert state() == before
    with pytest.warns(RuntimeWarning, match=r"varattn\.check_packing\(model\)"):  # it is still due
        build("lfm2")(torch.tensor([[5, 6, 7]]), position_ids=torch.tensor([[0, 1, 0]]))


def test_a_compiled_model_compiles_nothing():
    def never(*_):
        raise AssertionError

    assert varattn.check_packing(torch.compile(leaking(0.1), backend=never)).module.endswith(MLP)


@pytest.mark.parametrize(
    ("model", "words"), [("gpt2", "is a str"), (torch.nn.ReLU(), "no token embeddings")]
)
def test_what_is_no_model_of_text(model, words):
    with pytest.raises(TypeError, match=words):
        varattn.check_packing(model)
