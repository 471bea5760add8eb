"""Under `autopack`, `generate` drops the prompts' pads and computes a repeated prompt once."""

import pytest
import torch

import varattn
from tests import models as batches
from tests.hf.agreement import assert_agree, autopacked, eager, flops
from tests.models import examples, padded

pytestmark = pytest.mark.filterwarnings("error:varattn")

PROMPTS = examples([30, 17, 24])
WAYS = {
    "samples": {"do_sample": True, "num_return_sequences": 4},
    "beams": {"num_beams": 4},
    "static": {"cache_implementation": "static"},
    "no cache": {"use_cache": False},
}


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(batches, "DEVICE", "cpu")


def generate(model, tokens=4, **how):
    torch.manual_seed(0)
    how |= {"max_new_tokens": tokens, "eos_token_id": None, "pad_token_id": 0}
    batch = padded(PROMPTS, "left")
    return model.generate(**batch, **how, output_logits=True, return_dict_in_generate=True)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_5_text", "bloom"])
def test_the_same_tokens_from_fewer(kind, way):
    theirs = eager(kind)
    ours = autopacked(theirs)
    got, want = (generate(model, **WAYS[way]) for model in (ours, theirs))
    assert torch.equal(got.sequences, want.sequences)
    assert_agree(got.logits, want.logits)
    varattn.stats(ours, reset=True)
    generate(ours, 1, **WAYS[way])
    keeps_its_rows = way == "static" and kind in ("qwen3_5_text", "bloom")
    assert varattn.stats(ours).tokens == (90 if keeps_its_rows else sum(map(len, PROMPTS)))


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_the_work_of_repeats_is_saved(kind):
    theirs = eager(kind).requires_grad_(False)
    ours, how = autopacked(theirs), WAYS["samples"]
    assert flops(lambda: generate(ours, 1, **how)) < flops(lambda: generate(theirs, 1, **how)) / 3.9


def test_a_cache_that_is_not_empty_is_continued():
    def continued(model):
        first = generate(model)
        ids = torch.cat([first.sequences, torch.full((3, 5), 7)], 1)
        mask = torch.nn.functional.pad(padded(PROMPTS, "left")["attention_mask"], (0, 9), value=1)
        how = {"past_key_values": first.past_key_values, "max_new_tokens": 3, "pad_token_id": 0}
        return model.generate(ids, attention_mask=mask, **how)

    theirs = eager("llama")
    assert torch.equal(continued(autopacked(theirs)), continued(theirs))


def test_last_layers_that_run_only_where_logits_are_kept():
    theirs = eager("gemma4_text", num_kv_shared_layers=2, global_head_dim=16)
    assert_agree(generate(autopacked(theirs)).logits, generate(theirs).logits)
