"""`generate` gives eager attention's tokens, with every kind of cache."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from tests.models import DEVICE, assert_close, examples, padded, tensor
from tools.model_matrix import tiny
from varattn.hf.attention import attention

# Full attention, windows, both with a softcap, sinks, and chunks.
KINDS = ["llama", "mistral", "gemma2", "gpt_oss", "llama4_text"]


@pytest.fixture(params=KINDS)
def models(request):
    config = tiny.tiny_config(request.param, attn_logit_softcapping=1.5)
    return [tiny.tiny_model(config, name).to(DEVICE) for name in ("eager", "varattn")]


def generate(model, batch, **how):
    how |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    steps = model.generate(**batch, max_new_tokens=8, do_sample=False, eos_token_id=None, **how)
    return steps.sequences, torch.stack(steps.logits, dim=1)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"num_beams": 3},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
        {"cache_implementation": "static"},
        {"cache_implementation": "static", "prefill_chunk_size": 4},
    ],
    ids=str,
)
def test_left_padded_prompts(models, kernel_calls, how):
    batch = padded(examples([11, 4, 3]), "left")
    try:
        want, want_logits = generate(models[0], batch, **how)
    except TypeError:  # transformers 5.17 cannot give chunks a static cache, with any attention
        with pytest.raises(TypeError, match="create_chunked_causal_mask"):
            generate(models[1], batch, **how)
        return
    got, logits = generate(models[1], batch, **how)
    assert torch.equal(got, want)
    assert_close(logits, want_logits)
    passes = 8 if "use_cache" in how else 3 if "prefill_chunk_size" in how else 1
    assert kernel_calls.call_count == 4 * passes  # every layer of every prefill


@pytest.mark.parametrize("lengths", [[7], [1, 1]])
def test_prompts_with_no_padding(models, lengths):
    assert_close(*(generate(model, padded(examples(lengths))) for model in models))


def test_right_padded_prompts(models):
    """A shorter row's first new token comes from a pad, where nothing is defined."""
    want, got = (generate(model, padded(examples([11, 4])))[0] for model in models)
    assert torch.equal(got[0], want[0])


@pytest.mark.parametrize("first", [[1] * 8, [0, 0, 1, 1, 1, 1, 1, 1], [1] * 5 + [0] * 3], ids=str)
@pytest.mark.parametrize("more", [1, 5])
@pytest.mark.parametrize("static", [False, True])
def test_continuing_from_a_cache(models, first, more, static):
    ids, mask = tensor(examples([8 + more] * 2)), tensor([first + [1] * more, [1] * (8 + more)])

    def logits(model):
        cache = transformers.DynamicCache(config=model.config)
        if static:
            cache = transformers.StaticCache(model.config, max_cache_len=20)
        model(ids[:, :8], attention_mask=mask[:, :8], past_key_values=cache)
        return model(ids[:, 8:], attention_mask=mask, past_key_values=cache).logits

    assert_close(*map(logits, models))


class LargestNewTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            made = result if isinstance(result, tuple) else (result,)
            self.elements = max(self.elements, *(x.numel() for x in made if torch.is_tensor(x)), 0)
        return result


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("extra", ["nothing", "softcap", "s_aux"])
def test_a_step_does_not_copy_the_cache(masked, extra):
    query, cache = torch.randn(2, 6, 1, 32, device=DEVICE), torch.randn(2, 2, 96, 32, device=DEVICE)
    mask = cache.new_zeros(2, 1, 1, 96) if masked else None
    how = {"softcap": {"softcap": 5.0}, "s_aux": {"s_aux": cache.new_ones(6)}}.get(extra, {})
    with LargestNewTensor() as watch:
        attention(None, query, cache, cache, mask, **how)
        assert 0 < watch.elements < cache.numel() / 4
        cache.transpose(1, 2).flatten(0, 1)  # the control
        assert watch.elements == cache.numel()
