"""Every form of batch gives the logits that its examples give alone, or is refused by name."""

from unittest import mock

import pytest
import torch
import transformers
from transformers import masking_utils

import varattn
from tests.models import (
    DEVICE,
    assert_close,
    examples,
    flattened,
    one_by_one,
    padded,
    pair,
    tensor,
    tiny,
)
from varattn.hf.attention import layer as integration
from varattn.hf.forward.call import thread
from varattn.hf.masks.interface import describe_mask


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("form", ["positions", "all-ones mask", "boundaries", "from 2"])
def test_flattened(models, kernel_calls, use_cache, form):
    eager, ours = models
    rows = examples([3, 2, 1, 17, 9])
    batch = flattened(rows, return_flash_attn_kwargs=form == "boundaries", return_seq_idx=True)
    if form == "all-ones mask":
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    if form == "from 2":  # rotary embeddings see only differences
        batch["position_ids"] += 2
    assert_close(ours(**batch, use_cache=use_cache).logits[0], one_by_one(eager, rows))
    assert kernel_calls.call_count == 2


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("boundaries", [None, [0, 4, 12, 13, 22, 24] + [24] * 10, [4, 13, 22]])
def test_several_packed_rows(models, kernel_calls, use_cache, boundaries):
    eager, ours = models
    rows = examples([4, 8, 1, 9, 2])
    batch = {name: flattened(rows)[name].view(2, 12) for name in ("input_ids", "position_ids")}
    if boundaries:
        batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = tensor(boundaries).int()
    assert_close(ours(**batch, use_cache=use_cache).logits.flatten(0, 1), one_by_one(eager, rows))
    assert kernel_calls.call_count == 2


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("filler", [None, 0, 1])
def test_padded(models, kernel_calls, side, filler):
    eager, ours = models
    rows = examples([14, 3, 1, 9])
    batch = padded(rows, side)
    real = batch["attention_mask"].bool()
    if filler is not None:
        batch["position_ids"] = (real.cumsum(1) - 1).masked_fill(~real, filler)
    assert_close(ours(**batch).logits[real], one_by_one(eager, rows))
    assert kernel_calls.call_args.args[0].used_k.sum() == real.sum()  # no pad is a key


def test_packed_rows_with_padding_and_an_empty_row(models):
    eager, ours = models
    a, b, c = rows = examples([3, 8, 9])
    ids = tensor([[*a, *b, 0], [0] * 12, [0, 0, *c, 0]])
    positions = tensor([[*range(3), *range(8), 0], [0] * 12, [1, 1, *range(9), 1]])
    logits = ours(ids, attention_mask=ids > 0, position_ids=positions).logits
    assert_close(logits[ids > 0], one_by_one(eager, rows))
    assert logits.isfinite().all()


def test_holes(models):
    eager, ours = models
    ids = tensor(examples([14, 14]))
    mask = tensor([[1, 1, 0, 0, 0] + [1] * 9, [0, 1, 0, 1] + [1] * 8 + [0, 0]]).bool()
    got, want = (model(ids, attention_mask=mask).logits[mask] for model in (ours, eager))
    assert_close(got, want)
    weights = (model.model.layers[0].self_attn.k_proj.weight for model in (ours, eager))
    grads = [torch.autograd.grad(x.mean(), w) for x, w in zip((got, want), weights, strict=True)]
    torch.testing.assert_close(*grads)


def test_holes_in_packed_documents(models):
    eager, ours = models
    ids, mask = tensor(examples([20])), tensor([[1, 0, 0] + [1] * 7] * 2).bool()
    positions = torch.arange(10, device=DEVICE).repeat(1, 2)
    got = ours(ids, attention_mask=mask.view(1, 20), position_ids=positions).logits.view(2, 10, -1)
    assert_close(got[mask], eager(ids.view(2, 10), attention_mask=mask).logits[mask])


@pytest.mark.parametrize("positions", [[5, 6, 7, 8, 9], [0, 1, 2, 10, 11]])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("use_cache", [False, True])
def test_positions_that_never_restart_give_what_eager_gives(models, positions, masked, use_cache):
    ids = tensor(examples([5]))
    how = {"position_ids": tensor([positions]), "attention_mask": ids > 0 if masked else None}
    assert_close(*(model(ids, use_cache=use_cache, **how).logits for model in models))


def test_a_window_of_four_shows_four_keys():
    model = tiny("mistral", "varattn", sliding_window=4, num_hidden_layers=1)
    embeddings = torch.randn(1, 8, 48, device=DEVICE, requires_grad=True)
    model(inputs_embeds=embeddings).logits[0, 7].sum().backward()
    assert embeddings.grad[0].any(dim=1).tolist() == [False] * 4 + [True] * 4


def test_bidirectional(models):
    batch = padded(examples([14, 5]), "left")
    real = batch["attention_mask"].bool()
    want, got = (model(**batch, is_causal=False).logits[real] for model in models)
    assert_close(got, want)
    assert not torch.allclose(got, models[1](**batch).logits[real], atol=1e-2)


@pytest.mark.parametrize("form", ["overlay", "4-D"])
def test_an_image_attended_both_ways(form):
    def in_image(batch, head, query, key):
        return (query >= 2) & (query <= 5) & (key >= 2) & (key <= 5)

    def mask(model):
        config = model.config if form == "overlay" else eager.config
        embeddings = torch.zeros(1, 8, 48, device=DEVICE)
        return masking_utils.create_causal_mask(
            config, embeddings, None, past_key_values=None, or_mask_function=in_image
        )

    eager, ours = pair("llama")
    ids = tensor(examples([8]))
    got = ours(ids, attention_mask=mask(ours)).logits
    assert_close(got, eager(ids, attention_mask=mask(eager)).logits)
    assert not torch.allclose(got, ours(ids).logits, atol=1e-2)


def test_a_custom_mask_keeps_a_shared_prefix_but_honours_boundaries():
    eager, ours = pair("llama")
    ids, positions = tensor(examples([5])), tensor([[0, 1, 2, 0, 1]])
    causal = torch.full((1, 1, 5, 5), -torch.inf, device=DEVICE).triu(1)
    how = {"attention_mask": causal, "position_ids": positions}
    assert_close(ours(ids, **how).logits, eager(ids, **how).logits)
    apart = one_by_one(eager, [ids[0, :3].tolist(), ids[0, 3:].tolist()])
    assert_close(ours(ids, cu_seq_lens_q=tensor([0, 3, 5]), **how).logits[0], apart)


def test_three_axes_of_positions_are_not_documents():
    q = torch.randn(1, 2, 256, 8, device=DEVICE)
    axes = torch.arange(256, device=DEVICE).expand(3, 1, 256) % 16
    got, _ = integration.attention(torch.nn.Module(), q, q, q, None, position_ids=axes)
    want = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    assert_close(got, want.transpose(1, 2))


@pytest.mark.parametrize("side", ["left", "right"])
def test_boundaries_with_padding(models, kernel_calls, side):
    eager, ours = models
    rows = examples([9, 3, 8])
    batch = padded([rows[0] + rows[1], rows[2]], side)
    real = batch["attention_mask"].bool()
    logits = ours(**batch, cu_seq_lens_q=tensor([0, 9, 12, 24])).logits
    assert_close(logits[real], one_by_one(eager, rows))
    assert kernel_calls.call_count == 2


def test_a_mask_function_that_we_do_not_know_still_keeps_documents_apart(kernel_calls):
    eager, ours = pair("llama")
    rows = examples([5, 4])
    batch, embeddings = flattened(rows), torch.zeros(1, 9, 48, device=DEVICE)
    mask = masking_utils.create_causal_mask(
        ours.config,
        embeddings,
        None,
        past_key_values=None,
        and_mask_function=lambda b, h, query, key: key >= 0,
    )
    assert_close(ours(**batch, attention_mask=mask).logits[0], one_by_one(eager, rows))
    assert not kernel_calls.called


@pytest.mark.parametrize("biased", [False, True])
def test_softcap_and_sinks_on_both_paths_with_every_argument_by_name(biased):
    q, k, v = (torch.randn(1, heads, 9, 8, device=DEVICE) for heads in (4, 2, 2))
    sinks, cu = torch.randn(4, device=DEVICE), tensor([0, 4, 9])
    slopes = torch.rand(4, device=DEVICE) * biased
    distance = (torch.arange(9)[:, None] - torch.arange(9)).abs().to(DEVICE)
    got, _ = integration.attention(
        module=torch.nn.Module(), query=q, key=k, value=v, attention_mask=None, softcap=2.0,
        s_aux=sinks, cu_seq_lens_q=cu, sliding_window=3,
        position_bias=-slopes.view(1, 4, 1, 1) * distance if biased else None,
    )  # fmt: skip
    want = varattn.varlen_attention(
        *(x[0].transpose(0, 1) for x in (q, k, v)), cu, causal=True, window_size=(2, 0),
        softcap=2.0, sinks=sinks, alibi_slopes=slopes,
    )  # fmt: skip
    assert_close(got[0], want)


def test_float32_queries_and_keys_with_bfloat16_values():
    q = torch.randn(1, 2, 9, 8, device=DEVICE)
    half = q.bfloat16()
    got, want = (integration.attention(None, x, x, half)[0] for x in (q, half))
    assert torch.equal(got, want)


def test_without_a_cache_the_kernel_reads_the_projections_in_place(kernel_calls):
    ours = tiny("llama", "varattn", num_hidden_layers=1)
    values = []
    ours.model.layers[0].self_attn.v_proj.register_forward_hook(lambda *x: values.append(x[2]))
    ours(**padded(examples([5, 3])), use_cache=False)
    given = kernel_calls.call_args.args[0].v
    assert (given.data_ptr(), given.shape[1]) == (values[0].data_ptr(), 2)


def test_an_interrupt_leaves_nothing_for_the_next_batch():
    eager, ours = pair("llama")
    batch = flattened(examples([4, 5]), return_flash_attn_kwargs=True)
    with (
        mock.patch.object(ours.model.norm, "forward", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        ours(**batch)
    ids = batch["input_ids"]
    assert_close(ours(ids).logits, eager(ids).logits)
    assert thread.now.call is None


def test_the_choice_is_not_saved_and_can_be_undone(tmp_path, kernel_calls):
    eager, ours = pair("llama")
    ours.save_pretrained(tmp_path)
    torch.save(ours, tmp_path / "whole.pt")
    batch = flattened(examples([4, 5]), return_flash_attn_kwargs=True)
    assert_close(
        torch.load(tmp_path / "whole.pt", weights_only=False)(**batch).logits, ours(**batch).logits
    )
    kernel_calls.reset_mock()
    ours.set_attn_implementation("eager")
    assert torch.equal(ours(**batch).logits, eager(**batch).logits)
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)(**batch)
    assert not kernel_calls.called


@pytest.mark.parametrize(
    ("extra", "kind", "words"),
    [
        ({"head_mask": torch.ones(6)}, NotImplementedError, "'head_mask'"),
        ({"cu_seq_lens_q": torch.tensor([0, 4, 2])}, ValueError, "cu_seq_lens_q falls"),
        ({"cu_seq_lens_q": torch.tensor([0, 9])}, ValueError, "cu_seq_lens_q ends at 9"),
        ({"cu_seq_lens_q": [0, 5]}, TypeError, "cu_seq_lens_q is a list"),
        ({"cu_seq_lens_k": torch.tensor([0, 5])}, NotImplementedError, "cu_seq_lens_k differs"),
        ({"attention_mask": torch.ones(1, 7)}, ValueError, "7 keys"),
    ],
)
def test_refused_arguments(extra, kind, words):
    with pytest.raises(kind, match=words):
        tiny("llama", "varattn")(tensor(examples([5])), use_cache=False, **extra)


def test_boundaries_that_leave_out_the_pads_are_refused(monkeypatch):
    monkeypatch.setenv("VARATTN_CHECK", "1")  # a GPU's boundaries are read only on request
    with pytest.raises(ValueError, match="counts only the real tokens"):
        tiny("llama", "varattn")(
            **padded(examples([5, 9, 7])), cu_seq_lens_q=tensor([0, 5, 14, 21])
        )


def test_packed_documents_after_a_cached_prefix_are_refused():
    model = tiny("llama", "varattn")
    cache = transformers.DynamicCache(config=model.config)
    model(tensor(examples([3])), past_key_values=cache)
    with pytest.raises(NotImplementedError, match="cached prefix"):
        model(**flattened(examples([2, 2])), past_key_values=cache)


def test_the_mask_can_be_moved_but_not_computed_on():
    mask = describe_mask(2, 3, 3, attention_mask=torch.ones(2, 3))
    assert mask.detach().clone().contiguous().to("meta").mask is mask.mask
    with torch.inference_mode():
        assert mask.to("cpu").to("meta").mask is mask.mask
    with pytest.raises(NotImplementedError, match="computes on its attention mask"):
        torch.zeros(2, 1, 3, 3) + mask
