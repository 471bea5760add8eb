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
from varattn.hf import LEAK, check_packing, models

MLP = "model.layers.1.mlp"


def build(kind, attention="varattn", family=tiny.CAUSAL):
    return tiny.tiny_model(tiny.tiny_config(kind, family), attention, family)


def leaking(share, dtype=torch.float32):
    """A Llama in which one module adds to each token a share of the one before."""
    model = build("llama").to(dtype)
    model.get_submodule(MLP).register_forward_hook(lambda _, __, x: x + share * x.roll(1, 1))
    return model


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gemma3", "lfm2", "bart"])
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
        ("bart", "varattn", "model.decoder.embed_positions", "than the same document alone"),
        ("llama", "sdpa", "model.layers.0.self_attn", 'set_attn_implementation("varattn")'),
    ],
)
@pytest.mark.usefixtures("no_rows")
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


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForQuestionAnswering", ""])
def test_heads_that_give_a_result_for_each_document(head):
    maker, config = getattr(transformers, f"AutoModel{head}"), tiny.tiny_config("bert", tiny.MASKED)
    assert varattn.check_packing(maker.from_config(config, attn_implementation="varattn"))
    if head != "ForQuestionAnswering":  # which has a value for each token in any case
        assert not varattn.check_packing(maker.from_config(config, attn_implementation="sdpa"))


def test_odd_models():
    model = build("llama")
    model.model.norm = torch.jit.script(torch.nn.LayerNorm(64))
    assert varattn.check_packing(model)
    model.lm_head.register_forward_hook(lambda _, __, x: x.mean((0, 1)))
    assert "the whole row, as 'logits'" in varattn.check_packing(model).why
    model.lm_head.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN for a document run alone"):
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
@pytest.mark.parametrize("method", sorted(models.PACKING_ADAPTERS))
def test_each_adapter_that_the_table_trusts(method, monkeypatch):
    # BOFT would compile a CUDA extension, which it can do without.
    monkeypatch.setattr("torch.utils.cpp_extension.load", mock.Mock(side_effect=RuntimeError))
    assert varattn.check_packing(with_adapter(method))


def test_adapters_that_act_by_row():
    first = "base_model.model.model.layers.0.self_attn.v_proj"
    assert varattn.check_packing(with_adapter("LILY")).module == first
    assert varattn.check_packing(with_adapter("LILY", False)).module == first
    untrained = varattn.check_packing(with_adapter("LORA", False, alora_invocation_tokens=[3, 4]))
    assert (untrained.apart, "activated LoRA" in untrained.why) == (False, True)
    prompted = varattn.check_packing(with_adapter("PROMPT_TUNING", num_virtual_tokens=3))
    assert (prompted.apart, "prompt tuning" in prompted.why) == (False, True)


@pytest.mark.parametrize("fails", [False, True])
def test_it_leaves_no_trace(fails):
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

    model = build("lfm2").train()
    model.model.layers[1].eval()
    model.lm_head.register_forward_hook(draw)
    before = state()
    with warnings.catch_warnings(), pytest.raises(MemoryError) if fails else torch.enable_grad():
        warnings.filterwarnings("error", "varattn")
        varattn.check_packing(model)
    assert state() == before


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


class Remote(transformers.PreTrainedModel):
    """Remote code that borrows a type that we trust. Each token gets some of the one before."""

    config_class = transformers.LlamaConfig

    def __init__(self, share):
        super().__init__(transformers.LlamaConfig(attn_implementation="varattn"))
        self.embed, self.mix = torch.nn.Embedding(64, 8), Mix(share)
        self.head = torch.nn.Linear(8, 8)

    def forward(self, input_ids, position_ids=None):
        return {"logits": self.head(self.mix(self.embed(input_ids)))}


class Mix(torch.nn.Module):
    def __init__(self, share):
        super().__init__()
        self.share, self.calls, self.log = share, 0, []
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.log.append(len(x))
        self.seen += torch.rand(())
        return x + self.share * x.roll(1, 1)


class TestOnTheFirstPackedBatch:
    ids, positions = torch.tensor([[5, 6, 7]]), torch.tensor([[0, 1, 0]])

    def test_a_leak_raises_every_time_and_is_named(self):
        model = Remote(0.5)
        model(self.ids, torch.arange(3)[None])
        for _ in range(2):
            with pytest.raises(NotImplementedError, match=r"mix \(Mix\) carries.*Pad instead"):
                model(self.ids, self.positions)

    @pytest.mark.filterwarnings("error")
    def test_a_model_that_passes_runs_as_if_it_had_not_been_tested(self):
        def run(tested):
            torch.manual_seed(0)
            model, seen = Remote(0).train(), []
            if not tested:
                setattr(model, LEAK, "")
            model.head.register_forward_hook(lambda _, __, x: seen.append(x.shape))
            with torch.autocast("cpu", torch.bfloat16):
                model(self.ids, self.positions)["logits"].sum().backward()
            gradients = [x.grad.tolist() for x in model.parameters()]
            return (
                seen,
                gradients,
                model.mix.log,
                model.mix.calls,
                model.mix.seen.item(),
                torch.rand(1).item(),
            )

        assert run(True) == run(False)

    def test_it_is_tested_once(self):
        model = Remote(0)
        with mock.patch.object(check_packing, "_check", wraps=check_packing._check) as spy:
            for _ in range(3):
                model(self.ids, self.positions)
        assert spy.call_count == 1

    def test_a_forward_that_needs_more_is_cleared_through_a_wrapper(self):
        class Needy(Remote):
            def forward(self, input_ids, position_ids, scale):
                return self.embed(input_ids) * scale

        class Supplier(torch.nn.Module):
            def forward(self, input_ids, position_ids=None):
                return self.model(input_ids, position_ids, 2)

        supplier = Supplier()
        supplier.model = model = Needy(0)
        with pytest.raises(NotImplementedError, match=r"TypeError.*check_packing\(model\)"):
            model(self.ids, self.positions, 2)
        assert varattn.check_packing(supplier)
        assert model(self.ids, self.positions, 2).shape == (1, 3, 8)

    def test_a_leak_through_a_weight_that_is_still_zero(self):
        model = Remote(torch.nn.Parameter(torch.zeros(8)))
        with pytest.raises(NotImplementedError, match=r"mix \(Mix\) carries"):
            model(self.ids, self.positions)
        assert not model.mix.share.any()

    def test_one_of_torchs_layers_that_mixes_tokens(self):
        model = build("llama")
        mixer = torch.nn.TransformerEncoderLayer(64, 2, 16, batch_first=True)
        model.model.norm = torch.nn.Sequential(model.model.norm, mixer)
        with pytest.raises(NotImplementedError, match=r"model.norm.1"):
            model(self.ids, position_ids=self.positions)

    def test_a_layer_of_ones_own_in_a_checked_type(self):
        model = build("llama")
        model.model.norm = torch.nn.Sequential(model.model.norm, Mix(0.5))
        with pytest.raises(NotImplementedError, match=r"model.norm.1 \(Mix\)"):
            model(self.ids, position_ids=self.positions)

    def test_a_classifier_that_passes_does_not_clear_its_backbone(self):
        config = tiny.tiny_config("mobilebert", tiny.MASKED)
        maker = transformers.AutoModelForSequenceClassification
        model = maker.from_config(config, attn_implementation="varattn")
        with pytest.warns(varattn.PerformanceWarning, match="table of checked models"):
            assert model(self.ids, position_ids=self.positions).logits.shape == (2, 2)
        assert varattn.check_packing(model)
        with pytest.raises(NotImplementedError, match="embeddings"):
            model.mobilebert(self.ids, position_ids=self.positions)
