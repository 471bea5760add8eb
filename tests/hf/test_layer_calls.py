"""The shapes that a layer may hand to attention, and what no mask means."""

import pytest
import torch
import transformers

from tests import models as batches
from tests.models import assert_close, examples, padded
from varattn.hf.attention import layer as integration


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(batches, "DEVICE", "cpu")


class TestBroadcasting:
    @pytest.mark.parametrize(("rows", "key_rows", "heads"), [(1, 3, 2), (3, 1, 2), (3, 3, 1)])
    @pytest.mark.parametrize("masked", [False, True])
    def test_as_sdpa_does(self, rows, key_rows, heads, masked):
        q, k = (
            torch.randn(*x, 8, requires_grad=True) for x in [(rows, heads, 4), (key_rows, 2, 6)]
        )
        mask = torch.randn(3, 1, 4, 6) if masked else None
        got, _ = integration.attention(None, q, k, k, mask, is_causal=False)
        want = torch.nn.functional.scaled_dot_product_attention(q, k, k, mask).transpose(1, 2)
        assert_close(*([x, torch.autograd.grad(x.sin().sum(), (q, k))] for x in (got, want)))

    def test_rows_that_do_not_match(self):
        with pytest.raises(ValueError, match="have 2, 3 and 3 rows"):
            integration.attention(None, torch.ones(2, 1, 4, 8), *torch.ones(2, 3, 1, 4, 8))

    @pytest.mark.parametrize("masked", [False, True])
    def test_the_q_former(self, masked):
        sizes = {"hidden_size": 16, "encoder_hidden_size": 16, "num_attention_heads": 2}
        config = transformers.Blip2QFormerConfig(
            **sizes, num_hidden_layers=3, initializer_range=0.2
        )
        model = transformers.Blip2QFormerModel(config).eval()
        batch = {
            "query_embeds": torch.randn(1, 4, 16),
            "encoder_hidden_states": torch.randn(3, 6, 16),
        }
        if masked:
            batch["encoder_attention_mask"] = padded(examples([6, 2, 4]))["attention_mask"]
        want = model(**batch).last_hidden_state
        model.set_attn_implementation("varattn")
        assert_close(model(**batch).last_hidden_state, want)


def test_a_layer_with_no_mask_is_judged_by_its_keys():
    class CrossNamed(torch.nn.Module):
        pass

    def is_causal(module, keys, **how):
        q, k = torch.zeros(1, 1, 3, 8), torch.arange(keys * 8.0).view(1, 1, keys, 8)
        return bool(integration.attention(module, q, k, k, **how)[0].diff(dim=1).any())

    for module in (torch.nn.Module(), CrossNamed()):
        assert [is_causal(module, keys) for keys in (2, 3, 5)] == [False, True, False]
        assert is_causal(module, 5, position_ids=torch.tensor([[2, 3, 4]]))
