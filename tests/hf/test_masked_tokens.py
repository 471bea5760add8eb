"""A masked token is hidden as a key, and is still a query. Images are attended both ways."""

import random
from unittest import mock

import pytest
import torch
import transformers
from transformers import masking_utils

from tests.models import DEVICE, assert_close, examples, gradients, padded, pair, tensor
from tools.model_matrix import tiny
from varattn.hf.attention import layer as attention
from varattn.hf.masks import plan

MASKS = [
    [1] * 9 + [0] * 7,
    [0] * 5 + [1] * 11,
    [0, 0, 1, 1, 0, 0, 0, 1, 0, 1, 1, 1, 1, 0, 0, 0],
    [1] + [0] * 11 + [1] * 4,
]


@pytest.fixture
def never_dense(monkeypatch):
    monkeypatch.setattr(attention, "dense_attention", mock.Mock(side_effect=AssertionError))


def tiny_pair(kind, family=tiny.CAUSAL, **changes):
    config = tiny.tiny_config(kind, family, **changes)
    return [tiny.tiny_model(config, name, family).to(DEVICE) for name in ("eager", "varattn")]


@pytest.mark.usefixtures("never_dense")
class TestOnTheKernels:
    def test_the_pad_token_is_the_end_token_and_has_a_label(self):
        eager, ours = pair("llama")
        batch = padded(examples([9, 4, 6]))
        batch["labels"] = batch["input_ids"]
        assert_close(gradients(ours, batch), gradients(eager, batch))

    @pytest.mark.parametrize(
        ("kind", "family"),
        [("llama", tiny.CAUSAL), ("bert", tiny.MASKED), ("modernbert", tiny.MASKED)],
    )
    def test_hidden_states_at_masked_tokens(self, kind, family):
        """In a row of ModernBERT's, some tokens have no key within their window."""
        eager, ours = tiny_pair(kind, family)
        ids, mask = tensor(examples([16] * 4)), tensor(MASKS)
        seeing = mask.cumsum(1) > 0 if family == tiny.CAUSAL else mask >= 0
        if kind == "modernbert":
            seeing = torch.nn.functional.max_pool1d(mask.float(), 7, 1, 3) > 0
        got, want = (x.base_model(ids, attention_mask=mask)[0] for x in (ours, eager))
        assert_close(got[seeing], want[seeing])

    @pytest.mark.parametrize("read", [False, True])
    def test_packed_documents_with_holes_and_a_window(self, read, monkeypatch):
        """With `cu_seq_lens_q`, a GPU's sequences are found without reading the mask."""
        eager, ours = pair("mistral")
        ids, mask = tensor(examples([16] * 2)), tensor([MASKS[0], MASKS[3]])
        if not read:
            monkeypatch.setattr(plan.sequences, "cut", None)
            monkeypatch.setattr(plan, "_reads_for_free", lambda device: False)
        row = {"attention_mask": mask.view(1, 32), "cu_seq_lens_q": tensor([0, 16, 32])}
        got = ours(ids.view(1, 32), position_ids=tensor([[*range(16)] * 2]), **row).logits
        real = mask.bool()
        assert_close(got.view(2, 16, -1)[real], eager(ids, attention_mask=mask).logits[real])

    def test_holes_in_a_cached_prefix(self, models):
        ids, mask = tensor(examples([16] * 4)), tensor(MASKS)
        results = []
        for model in models:
            cache = transformers.DynamicCache(config=model.config)
            model(ids[:, :8], attention_mask=mask[:, :8], past_key_values=cache)
            results.append(model(ids[:, 8:], attention_mask=mask, past_key_values=cache).logits)
        assert_close(*(x[mask[:, 8:].bool()] for x in results))

    def test_paligemmas_prefix_padded_and_packed(self):
        eager, ours = tiny_pair("paligemma", tiny.IMAGE_TEXT)
        rows, prefixes = examples([12, 7]), [5, 3]
        types = [[0] * n + [1] * (len(row) - n) for row, n in zip(rows, prefixes, strict=True)]
        batch = {**padded(rows), "token_type_ids": padded(types)["input_ids"]}
        want = eager(**batch).logits
        assert_close(ours(**batch).logits, want)
        assert not torch.allclose(eager(**padded(rows)).logits, want, atol=1e-2)
        real = batch.pop("attention_mask").bool()
        row = {name: x[real][None] for name, x in batch.items()}
        row["position_ids"] = tensor([[*range(1, 13), *range(1, 8)]])
        assert_close(ours(**row).logits[0], want[real])


@pytest.mark.parametrize("seed", range(60))
def test_any_mask_of_windows_images_and_holes_is_the_dense_one(seed):
    rng, slots = random.Random(seed), 14
    cached = rng.choice([0, 0, 5])

    def runs(values):
        drawn = [x for _ in range(slots) for x in [rng.choice(values)] * rng.randint(1, 4)]
        return drawn[:slots]

    causal = cached or rng.random() < 0.7
    function, window = masking_utils.causal_mask_function, masking_utils.sliding_window_overlay(4)
    if not causal:
        function = masking_utils.bidirectional_mask_function
        window = masking_utils.sliding_window_bidirectional_overlay(4)
    images = masking_utils.blockwise_overlay(tensor([runs([-1, -1, 0, 1, 2, 3]) for _ in "ab"]))
    overlays = [(masking_utils.and_masks, window), (masking_utils.or_masks, images)]
    for join, overlay in rng.sample(overlays, rng.randint(0, 2)):
        function = join(function, overlay)
    how = {"q_offset": cached, "mask_function": function}
    how["attention_mask"] = tensor([runs([0, 1, 1]) for _ in "ab"]).bool()
    q, k, v = (torch.randn(2, 2, n, 8, device=DEVICE) for n in (slots - cached, slots, slots))
    mask = attention.described(2, slots - cached, slots, q.device, **how)
    got, _ = attention.attention(None, q, k, v, mask)
    seen = mask.build()
    want = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2)
    seeing = seen[:, 0].any(2)
    assert_close(got[seeing], want[seeing])
