"""How often a forward pass waits for the device, and whole-graph compilation."""

import contextlib
import functools
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import varattn
from tests import models as batches
from tests.models import assert_close, examples, flattened, gradients, padded, with_labels
from tools.gpusim.interpreter import interpreted
from tools.model_matrix import tiny
from varattn import Plan, tracing
from varattn.backends import BACKENDS
from varattn.backends.launch import Launch
from varattn.hf import models
from varattn.hf.masks import sequences

PACKS = [[9, 20], [3, 4, 11], [5, 6, 7, 8, 9], [30, 2, 1, 2], [14, 3, 3], [2] * 11, [8, 25]]


@pytest.fixture(autouse=True)
def _fresh_and_on_the_cpu(monkeypatch):
    monkeypatch.setattr(batches, "DEVICE", "cpu")
    torch.compiler.reset()


def pair(kind, **changes):
    config = tiny.tiny_config(kind, **changes)
    return [tiny.tiny_model(config, name) for name in ("eager", "varattn")]


def reads(kind, batch, checkpointed=False, **how):
    """The meta device has no values, so any read raises, but for `cpu()`, which is counted."""
    model = tiny.tiny_model(tiny.tiny_config(kind), "varattn").to("meta").train()
    if checkpointed:
        model.gradient_checkpointing_enable()
    batch = {name: x.to("meta") if torch.is_tensor(x) else x for name, x in batch.items()}

    seen = []

    def cpu(x):
        seen.append(x)
        return (torch.arange(x.numel()) > 0).to(x.dtype)

    with mock.patch.object(torch.Tensor, "cpu", cpu):
        model(**batch, **how).logits.sum().backward()
    return len(seen)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "stablelm"])
@pytest.mark.parametrize("how", [{"use_cache": True}, {"use_cache": False}, {"checkpointed": True}])
def test_a_batch_with_boundaries_reads_nothing(kind, how):
    assert reads(kind, flattened(examples([9, 20]), return_flash_attn_kwargs=True), **how) == 0


@pytest.mark.parametrize("kind", ["llama", "gpt2", "roberta", "mistral"])
def test_nor_does_one_with_padding_too(kind):
    batch = {**padded(examples([9, 20])), "cu_seq_lens_q": torch.tensor([0, 4, 20, 40])}
    assert reads(kind, batch) == 0


def test_nor_does_comparing_every_form():
    batch = flattened(examples([9, 20]), return_flash_attn_kwargs=True, return_seq_idx=True)
    assert reads("llama", batch) == 0
    for kind in ("llama", "roberta"):
        assert reads(kind, {**batch, "attention_mask": batch["seq_idx"] + 1}) == 0


@pytest.mark.parametrize("kind", ["llama", "bert", "gpt_bigcode"])
def test_nor_does_seq_idx_alone(kind):
    batch = flattened(examples([9, 20]), return_seq_idx=True, return_position_ids=False)
    assert reads(kind, batch) == 0


def test_a_padded_batch_is_read_once_more_where_positions_may_be_needed():
    rows = examples([9, 20])
    assert [reads(kind, padded(rows)) for kind in ("gpt2", "roberta")] == [2, 2]


@pytest.mark.parametrize(("kind", "masks"), [("llama", 1), ("gemma2", 2)])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_others_read_once_for_each_kind_of_mask(kind, masks, checkpointed):
    rows = examples([9, 20])
    assert reads(kind, padded(rows), checkpointed) == masks
    assert reads(kind, flattened(rows)) == masks


@pytest.fixture
def plans():
    read = Plan._read_environment  # each plan calls it once
    with mock.patch.object(Plan, "_read_environment", autospec=True, side_effect=read) as spy:
        yield spy


@pytest.mark.parametrize(("kind", "masks"), [("llama", 1), ("gemma2", 2)])
@pytest.mark.parametrize("form", ["ids", "boundaries", "padded"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_one_plan_a_step_for_each_kind_of_mask(
    kind, masks, form, checkpointed, plans, kernel_calls
):
    model = tiny.tiny_model(tiny.tiny_config(kind, use_cache=False), "varattn")
    if checkpointed:
        model.gradient_checkpointing_enable()
    for lengths in PACKS[:2]:
        gradients(model, COLLATORS[form](examples(lengths)))
    assert (plans.call_count, kernel_calls.call_count) == (2 * masks, 2 * 4 * (1 + checkpointed))


def test_layers_that_get_no_mask_share_a_plan_too(plans, kernel_calls):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=3, image_size=8, patch_size=4)
    model, images = transformers.CLIPVisionModel(config).eval(), torch.randn(2, 3, 8, 8)
    want = model(images).last_hidden_state
    model.set_attn_implementation("varattn")
    assert_close(model(images).last_hidden_state, want)
    assert (plans.call_count, kernel_calls.call_count) == (1, 3)

    # Selective checkpointing needs a recomputed layer to run the same ops as before.
    weight = next(model.train().parameters())
    want = torch.autograd.grad(model(images).last_hidden_state.square().sum(), weight)
    saved = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mul.Tensor])
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": saved})
    assert_close(torch.autograd.grad(model(images).last_hidden_state.square().sum(), weight), want)


def test_control_a_read_raises():
    with pytest.raises(RuntimeError, match="meta tensors"):
        bool(torch.ones(2, device="meta").all())


def compile_whole(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


COLLATORS = {
    "ids": flattened,
    "boundaries": functools.partial(flattened, return_flash_attn_kwargs=True),
    "padded": functools.partial(with_labels, side="left"),
}


@pytest.mark.parametrize(
    ("kind", "form", "checkpointed"),
    [("gpt2", "ids", True), ("gemma2", "boundaries", False), ("mistral", "padded", False)],
)
def test_training_compiles_whole_and_new_packs_compile_nothing(kind, form, checkpointed):
    no_dropout = dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], 0.0)
    eager, ours = pair(kind, num_hidden_layers=2, layer_types=None, use_cache=False, **no_dropout)
    if checkpointed:
        ours.gradient_checkpointing_enable()
    ours.loss_type = "ForCausalLM"  # or GPT-2 logs a line, which breaks the graph
    ours.compile(backend="aot_eager", fullgraph=True)
    for number, lengths in enumerate(PACKS):  # the second teaches torch which sizes vary
        rows = examples(lengths)
        with (
            torch.compiler.set_stance("default" if number < 2 else "fail_on_recompile"),
            mock.patch.object(sequences, "cut", wraps=sequences.cut) as cut,
        ):
            got = gradients(ours, COLLATORS[form](rows))
        assert cut.call_count == (
            form != "boundaries" and tracing.TRACES_CLOSURES
        )  # or it is dense
        assert_close(got, gradients(eager, with_labels(rows)))


def test_one_graph_is_right_with_holes_and_without():
    eager, ours = pair("mistral", num_hidden_layers=1, use_cache=False)
    ours.forward = compile_whole(ours.forward)
    ids = torch.tensor(examples([14, 14]))
    for number, hole in enumerate([slice(0), slice(3, 6), slice(2)]):
        mask = torch.ones_like(ids)
        mask[0, hole] = 0
        labels = ids.masked_fill((mask * mask.roll(1, 1)) == 0, -100)
        batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_close(gradients(ours, batch), gradients(eager, batch))


@pytest.mark.parametrize("name", ["triton", "cpu", "torch"])
def test_a_named_backend_runs_a_compiled_model_with_holes_too(name, monkeypatch):
    monkeypatch.setenv("VARATTN_BACKEND", name)
    eager, ours = pair("llama", num_hidden_layers=1, use_cache=False)
    compiled, ids = compile_whole(ours, "eager"), torch.tensor(examples([9]))
    padding, holes = (torch.arange(9)[None] != slot for slot in (8, 4))
    with (
        interpreted() if name == "triton" else contextlib.nullcontext(),
        mock.patch.object(Launch, "forward", autospec=True, side_effect=Launch.forward) as spy,
    ):
        for mask in (padding, holes):
            got, want = (x(ids, attention_mask=mask).logits for x in (compiled, eager))
            assert_close(got, want)
        assert [call.args[0].backend for call in spy.call_args_list] == [BACKENDS[name]] * 2


@pytest.mark.parametrize("boundaries", [False, True])
def test_a_model_with_chunks_that_drops_position_ids(boundaries):
    changes = {"num_hidden_layers": 1, "layer_types": ["chunked_attention"], "moe_layers": []}
    eager, ours = pair("llama4_text", **changes)
    rows = examples([9, 20, 7])
    batch = flattened(rows, return_flash_attn_kwargs=boundaries)
    if not tracing.TRACES_CLOSURES:
        with pytest.raises(RuntimeError, match="chunked attention mask"):
            torch.compile(ours, backend="eager", fullgraph=True)(**batch)
        return
    assert_close(compile_whole(ours, "eager")(**batch).logits[0], batches.one_by_one(eager, rows))


def test_bad_boundaries_and_doubtful_models_raise_under_compile(monkeypatch):
    model = compile_whole(pair("llama", num_hidden_layers=1)[1], "eager")
    monkeypatch.setattr(models, "PACKING_TYPES", frozenset())
    ids = torch.tensor(examples([5]))
    model(ids, cu_seq_lens_q=torch.tensor([0, 5, 5]))
    with pytest.raises(RuntimeError, match=r"Call varattn.check_packing\(model\)"):
        model(ids, cu_seq_lens_q=torch.tensor([0, 2, 5]))
    assert varattn.check_packing(model)
    got = model(ids, cu_seq_lens_q=torch.tensor([0, 2, 5])).logits
    assert_close(got[:, 2:], model(ids[:, 2:]).logits)
    with pytest.raises(ValueError, match="falls"):
        model(ids, cu_seq_lens_q=torch.tensor([0, 4, 2]))


def test_a_compiled_backbone_that_drops_position_ids():
    """Its layers get the boundaries only from the record of the call."""
    eager, ours = (model.base_model for model in pair("gpt_bigcode", n_layer=1))
    rows = examples([9, 20])
    batch = {name: x for name, x in flattened(rows).items() if name != "labels"}
    want = torch.cat([eager(torch.tensor([row])).last_hidden_state for row in rows], 1)
    assert_close(compile_whole(ours, "eager")(**batch).last_hidden_state, want)


def test_inductor():
    eager, ours = pair("llama", num_hidden_layers=1)
    rows = examples([9, 20])
    with torch.no_grad():
        got = compile_whole(ours, "inductor")(**flattened(rows), use_cache=False).logits[0]
    assert_close(got, batches.one_by_one(eager, rows))


def test_generation_with_a_static_cache_compiles_whole():
    eager, ours = pair("llama", num_hidden_layers=2)
    ours.forward = compile_whole(ours.forward, "eager")
    caches = [transformers.StaticCache(eager.config, max_cache_len=20) for _ in range(2)]
    for number, lengths in enumerate([[4, 3], [6, 2], [7, 6], [5, 1], [3, 9]]):
        batch, tokens = padded(examples(lengths), "left"), []
        for model, cache in zip((eager, ours), caches, strict=True):
            cache.reset()
            with (
                torch.compiler.set_stance("default" if number < 2 else "fail_on_recompile"),
                mock.patch.object(sequences, "cut", wraps=sequences.cut) as cut,
            ):
                tokens.append(model.generate(**batch, past_key_values=cache, max_new_tokens=6))
        assert torch.equal(*tokens)
        assert cut.call_count == 1


@pytest.mark.parametrize(
    ("form", "lora"), [("ids", True), ("boundaries", False), ("padded", False)]
)
def test_a_model_whose_graph_breaks_in_a_layer(form, lora):
    eager, ours = pair("stablelm", num_hidden_layers=1, use_cache=False)
    for layer in ours.model.layers:
        layer.mlp.forward = torch.compiler.disable(layer.mlp.forward)
    wrapped = (
        peft.get_peft_model(ours, peft.LoraConfig(target_modules=["q_proj"])) if lora else ours
    )
    compiled = torch.compile(wrapped, backend="eager")
    rows = examples(PACKS[1])
    assert_close(compiled(**COLLATORS[form](rows)).loss, eager(**with_labels(rows)).loss)
