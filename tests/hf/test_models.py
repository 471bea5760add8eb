"""Each family of models matches eager attention on our kernels, or is refused."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import transformers

from tests import models as batches
from tools.model_matrix import checks, tiny
from varattn.hf import models
from varattn.hf.attention import layer as attention
from varattn.hf.forward import arguments, wrapper
from varattn.hf.mixers.table import AROUND_MIXERS
from varattn.hf.models import PACKING_TYPES

NAMED = """llama mistral mixtral granite dbrx falcon gemma gemma2 olmo phi phi3 qwen2 qwen2_moe
    stablelm starcoder2 qwen3 gemma3_text gemma3 gpt_oss deepseek_v3 llama4_text bert modernbert
    roberta"""
# These drop the position ids, or the boundaries, on the way to attention.
FORGETFUL = "ctrl gpt_bigcode persimmon whisper nemotron qwen2_vl"
FAMILIES = {
    **dict.fromkeys(["bert", "modernbert", "esm", "roberta"], tiny.MASKED),
    "qwen2_vl": tiny.IMAGE_TEXT,
}
ROWS = batches.examples([13, 4, 1, 9])


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(batches, "DEVICE", "cpu")


def pair(kind, **changes):
    family = FAMILIES.get(kind, tiny.CAUSAL)
    config = tiny.tiny_config(kind, family, **changes)
    return [tiny.tiny_model(config, name, family) for name in ("eager", "varattn")]


def with_gradients(model, logits):
    loss = (logits * torch.linspace(-1, 2, logits.numel()).view_as(logits).sin()).mean()
    names, weights = zip(*model.named_parameters(), strict=True)
    grads = torch.autograd.grad(loss, weights, materialize_grads=True)
    return {"logits": logits, **dict(zip(names, grads, strict=True))}


def assert_same(got, want):
    largest = max(x.abs().max() for name, x in want.items() if name != "logits")
    for name, x in want.items():
        scale = x.abs().max() + (0 if name == "logits" else 1e-3 * largest)
        assert (got[name] - x).abs().max() <= 1e-4 * scale, name


def packed(**how):
    batch = batches.flattened(ROWS, **how)
    del batch["labels"]
    return batch


def alone(model):
    return torch.cat([model(input_ids=torch.tensor([row])).logits[0] for row in ROWS])


@pytest.mark.filterwarnings("error:varattn")
@pytest.mark.parametrize("kind", NAMED.split() + FORGETFUL.split())
def test_logits_and_gradients_padded_and_packed(kind, monkeypatch):
    if kind == "falcon" and not transformers.FalconModel._can_set_attn_implementation():
        with pytest.raises(NotImplementedError, match="code of its own"):  # older transformers
            pair(kind)
        return
    eager, ours = pair(kind)
    monkeypatch.setattr(attention, "dense_attention", mock.Mock(side_effect=AssertionError))
    for side in ("left", "right"):
        batch = batches.padded(ROWS, side)
        if kind == "gemma3":  # as its processor gives them, for text alone
            batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])
        real = batch["attention_mask"].bool()
        assert_same(*(with_gradients(x, x(**batch).logits[real]) for x in (ours, eager)))

    want = with_gradients(eager, alone(eager))
    for boundaries, use_cache in [(False, True), (False, False), (True, True), (True, False)]:
        batch = packed(return_flash_attn_kwargs=boundaries)
        assert_same(with_gradients(ours, ours(**batch, use_cache=use_cache).logits[0]), want)
    with pytest.raises(AssertionError, match="logits"):  # the control
        assert_same(with_gradients(eager, eager(input_ids=batch["input_ids"]).logits[0]), want)


@pytest.mark.parametrize("kind", ["stablelm", "nemotron", "gpt2"])
def test_boundaries_alone_are_enough(kind):
    eager, ours = pair(kind)
    batch = packed(return_flash_attn_kwargs=True, return_position_ids=False)
    torch.testing.assert_close(ours(**batch).logits[0], alone(eager), rtol=0, atol=1e-4)


def test_an_image_is_attended_both_ways_and_the_vision_tower_ignores_the_boundaries(monkeypatch):
    monkeypatch.setattr(attention, "dense_attention", mock.Mock(side_effect=AssertionError))
    config = tiny.tiny_config("gemma3", mm_tokens_per_image=4)
    config.vision_config.image_size, config.vision_config.patch_size = 8, 2
    eager, ours = (tiny.tiny_model(config, name) for name in ("eager", "varattn"))
    ids = torch.tensor(batches.examples([16]))  # as many as there are patches
    ids[0, 2:6] = config.image_token_id
    image = {"pixel_values": torch.randn(1, 3, 8, 8), "token_type_ids": (ids > 100).long()}
    want = eager(ids, **image).logits
    batches.assert_close(ours(ids, **image).logits, want)
    positions = torch.arange(16)[None] % 8
    want = torch.cat([want[0, :8], eager(ids[:, 8:]).logits[0]])
    for how in ({"cu_seq_lens_q": torch.tensor([0, 8, 16])}, {"use_cache": False}):
        batches.assert_close(ours(ids, **image, position_ids=positions, **how).logits[0], want)


@pytest.mark.parametrize("masked", [False, True])
def test_a_vision_tower_with_a_stray_vocabulary_ignores_the_boundaries(masked):
    tower = torch.nn.Module()
    tower.config, tower.is_causal = transformers.LlavaConfig().vision_config, False
    x, mask = torch.randn(1, 2, 9, 8), torch.zeros(1, 1, 9, 9) if masked else None
    got, _ = attention.attention(tower, x, x, x, mask, cu_seq_lens_q=torch.tensor([0, 4, 9]))
    batches.assert_close(
        got.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(x, x, x)
    )


@pytest.mark.parametrize("axes", [1, 3, 4])
def test_packing_with_images_on_three_axes_needs_four(axes):
    ours, batch = pair("qwen2_vl")[1], packed()
    ids = batch["position_ids"] if axes == 1 else batch["position_ids"].expand(axes, 1, -1)
    refused = pytest.raises(NotImplementedError, match=r"\(4, batch, tokens\)")
    with contextlib.nullcontext() if axes == 4 else refused:
        got = ours(batch["input_ids"], position_ids=ids, image_grid_thw=torch.ones(1, 3).long())
        batches.assert_close(got.logits[0], alone(ours))


@pytest.mark.parametrize(
    ("kind", "side", "embeds"), [("llama", "right", True), ("bert", "left", False)]
)
def test_a_head_that_reads_a_pad_gets_what_eager_gives(kind, side, embeds, kernel_calls):
    config = tiny.tiny_config(
        kind, FAMILIES.get(kind, tiny.CAUSAL), initializer_range=0.2, pad_token_id=0
    )
    eager = transformers.AutoModelForSequenceClassification.from_config(
        config, attn_implementation="eager"
    ).eval()
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("varattn")
    batch = batches.padded(ROWS, side)
    if embeds:
        batch["inputs_embeds"] = eager.get_input_embeddings()(batch.pop("input_ids"))
    batches.assert_close(ours(**batch).logits, eager(**batch).logits)
    assert kernel_calls.called


def test_clips_text_is_right_at_its_pads():
    config = transformers.CLIPTextConfig(vocab_size=64, hidden_size=32, num_hidden_layers=2)
    model, batch = transformers.CLIPTextModel(config).eval(), batches.padded(ROWS)
    want = model(**batch).last_hidden_state
    model.set_attn_implementation("varattn")
    batches.assert_close(model(**batch).last_hidden_state, want)


@pytest.mark.parametrize("keys", [5, 9, 12])
@pytest.mark.parametrize("side", ["left", "right"])
def test_cross_attention_whose_padding_is_not_the_queries(keys, side, kernel_calls):
    eager, ours = pair("gpt2", add_cross_attention=True)
    batch = batches.padded(batches.examples([9, 9]))
    batch["encoder_hidden_states"] = torch.randn(2, keys, 64)
    batch["encoder_attention_mask"] = batches.padded([[1] * keys, [1, 1]], side)["attention_mask"]
    assert_same(*(with_gradients(x, x(**batch).logits) for x in (ours, eager)))
    assert kernel_calls.call_count == 8


@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_an_encoder_with_a_decoder(kind):
    config = tiny.tiny_config(kind, tiny.MASKED, num_decoder_layers=4, decoder_start_token_id=5)
    eager = transformers.AutoModelForSeq2SeqLM.from_config(
        config, attn_implementation="eager"
    ).eval()
    ours = transformers.AutoModelForSeq2SeqLM.from_config(
        copy.deepcopy(config), attn_implementation="varattn"
    ).eval()
    ours.load_state_dict(eager.state_dict())
    batch = {**batches.padded(ROWS), "decoder_input_ids": torch.randint(3, 60, (4, 13))}
    batches.assert_close(ours(**batch).logits, eager(**batch).logits)
    with pytest.raises(NotImplementedError, match="cannot pair"):
        ours(**packed(), decoder_input_ids=torch.ones(1, 3).long())


@pytest.mark.parametrize(
    ("kind", "words"),
    [("bloom", "code of its own"), ("git", "code of its own"), ("doge", "computes on its")],
)
@pytest.mark.usefixtures("no_rows")
def test_a_model_that_cannot_work_says_what_to_use(kind, words):
    with pytest.raises(NotImplementedError, match=f'{words}.*attn_implementation="eager"'):
        pair(kind)[1](torch.tensor([ROWS[0]]))


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("lfm2", {}, r"model.layers.0.conv \(Lfm2ShortConv\) carries"),
        ("esm", {"position_embedding_type": "absolute"}, "count over the whole row"),
        ("mamba", {}, "backbone.layers.0.mixer"),
        ("bart", {}, "than the same document alone"),
        ("llama4_text", {"floor_scale": 20, "no_rope_layers": [1, 0, 1, 0]}, "row of 20 or more"),
    ],
)
@pytest.mark.usefixtures("no_rows")
def test_a_packed_batch_that_would_differ_raises(kind, changes, words):
    eager, ours = pair(kind, **changes)
    batch = batches.padded(ROWS)
    for _ in range(2):
        ours(**batch, position_ids=torch.arange(13) * batch["attention_mask"])
        with pytest.raises(NotImplementedError, match=f"{words}.*Pad instead"):
            ours(**packed())
    with mock.patch.object(wrapper.refusals, "refuse_leaks"):  # so the error is deserved
        assert not torch.allclose(ours(**packed()).logits[0], alone(eager), atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "stablelm", "bert"])
@pytest.mark.parametrize("asked_by", ["call", "config"])
def test_attention_weights(kind, asked_by):
    eager, ours = pair(kind, **{"output_attentions": True} if asked_by == "config" else {})
    how = {"output_attentions": True} if asked_by == "call" else {}
    for side in ("left", "right"):
        batch = batches.padded(ROWS, side)
        real = batch["attention_mask"].bool()
        got, want = (torch.stack(x(**batch, **how).attentions, 2) for x in (ours, eager))
        batches.assert_close(*(x.movedim(3, 1)[real] for x in (got, want)))
    got = ours(**packed(), **how).attentions[-1][0, 0]
    each = (eager(torch.tensor([row]), **how).attentions[-1][0, 0] for row in ROWS)
    batches.assert_close(got, torch.block_diag(*each))


def test_attention_weights_of_each_step_and_under_checkpointing():
    eager, ours = pair("stablelm", use_cache=False)
    how = {"output_attentions": True, "return_dict_in_generate": True, "max_new_tokens": 3}
    got, want = (x.generate(torch.tensor(ROWS[:1]), **how, use_cache=True) for x in (ours, eager))
    batches.assert_close(got.attentions, want.attentions)
    ours.gradient_checkpointing_enable()
    batch = batches.with_labels(ROWS) | {"output_attentions": True}
    batches.assert_close(*(batches.gradients(x, batch) for x in (ours, eager)))


@pytest.mark.parametrize(
    "kind", sorted(PACKING_TYPES & set(tiny.types_of(tiny.CAUSAL)) - AROUND_MIXERS)[::20]
)
def test_a_sample_of_the_support_table(kind):
    assert checks.check_type(kind).verdicts == dict.fromkeys(checks.CHECKS, checks.OK)


def test_control_the_support_table_finds_silent_errors(monkeypatch):
    monkeypatch.setattr(arguments, "with_offset_positions", lambda call: call)
    assert checks.check_type("roberta").verdicts["packed"] == checks.WRONG
    monkeypatch.setattr(models, "PACKING_TYPES", {"bart"})
    assert checks.check_type("bart").verdicts["packed"] == checks.WRONG


@pytest.mark.parametrize(("queries", "keys"), [(9, 4), (4, 9)])
def test_two_way_attention_over_other_tokens_sees_them_all(queries, keys):
    q, k = torch.randn(1, 2, queries, 8), torch.randn(1, 2, keys, 8)
    want = torch.nn.functional.scaled_dot_product_attention(q, k, k).transpose(1, 2)
    for how in ({"sliding_window": 2}, {"position_bias": torch.zeros(1, 2, queries, keys)}):
        got, _ = attention.attention(torch.nn.Module(), q, k, k, None, is_causal=False, **how)
        batches.assert_close(got, want)


@pytest.mark.parametrize("kind", ["hunyuan_vl", "pix2struct"])
def test_a_padded_batch_with_images(kind):
    assert checks.check_type(kind, tiny.IMAGE_TEXT).verdicts["padded"] in (checks.OK, checks.DENSE)
