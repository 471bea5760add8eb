"""`generate` gives eager attention's tokens, with every kind of cache."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from tests.models import DEVICE, assert_close, examples, padded, pair, tensor
from tests.models import tiny as tiny_llm
from tools.model_matrix import tiny
from varattn.hf.attention.layer import attention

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
    passes = 8 + 2 * ("prefill_chunk_size" in how)
    assert kernel_calls.call_count == 4 * passes  # every layer of every prefill and step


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
@pytest.mark.parametrize("grad", [False, True])
def test_continuing_from_a_cache(models, first, more, static, grad):
    ids, mask = tensor(examples([8 + more] * 2)), tensor([first + [1] * more, [1] * (8 + more)])

    @torch.set_grad_enabled(grad)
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


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_step_hands_the_kernels_the_cache_itself(cache, kernel_calls):
    """Qwen2's second layer has a window, and so a sliding cache."""
    model = tiny_llm("qwen2", "varattn")
    cache = (
        transformers.DynamicCache(config=model.config)
        if cache == "dynamic"
        else transformers.StaticCache(model.config, max_cache_len=20)
    )
    generate(model, padded(examples([11, 4]), "left"), past_key_values=cache)
    for spied, layer in zip(kernel_calls.call_args_list[-2:], cache.layers, strict=True):
        call = spied.args[0]
        assert call.k.untyped_storage().data_ptr() == layer.keys.untyped_storage().data_ptr()
        assert call.v.untyped_storage().data_ptr() == layer.values.untyped_storage().data_ptr()


def test_a_step_that_needs_a_gradient_gets_it():
    def gradient(model):
        model(tensor([[5], [6]])).logits.square().sum().backward()
        return model.model.layers[0].self_attn.v_proj.weight.grad

    torch.testing.assert_close(*map(gradient, pair("llama")), rtol=1e-4, atol=1e-4)


def test_compiled_steps_over_a_static_cache():
    eager, ours = pair("qwen2")
    batch, graphs = padded(examples([11, 4]), "left"), []
    torch.compiler.reset()
    ours.forward = torch.compile(
        ours.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert_close(*(generate(x, batch, cache_implementation="static") for x in (eager, ours)))
    assert "scaled_dot_product" not in graphs[-1].code
    assert "varattn" in graphs[-1].print_readable(print_output=False)


@pytest.mark.parametrize("masked", [None, torch.bool, torch.float32])
@pytest.mark.parametrize("extra", ["nothing", "softcap", "s_aux"])
def test_a_step_does_not_copy_the_cache(masked, extra):
    query, cache = torch.randn(2, 6, 1, 32, device=DEVICE), torch.randn(2, 2, 96, 32, device=DEVICE)
    mask = cache.new_ones(2, 1, 1, 96, dtype=masked) if masked else None
    how = {"softcap": {"softcap": 5.0}, "s_aux": {"s_aux": cache.new_ones(6)}}.get(extra, {})
    with LargestNewTensor() as watch:
        attention(None, query, cache, cache, mask, **how)
        assert 0 < watch.elements < cache.numel() / 4
        cache.transpose(1, 2).flatten(0, 1)  # the control
        assert watch.elements == cache.numel()


@pytest.mark.parametrize("shorter", [0, 1])
def test_a_step_after_one_layers_cache_was_cut_shorter(shorter):
    @torch.no_grad()
    def step(attention):
        model = tiny_llm("llama", attention)
        cache = model(tensor(examples([12]))).past_key_values
        layer = cache.layers[shorter]
        layer.keys, layer.values = layer.keys[:, :, -5:], layer.values[:, :, -5:]
        return model(tensor([[7]]), past_key_values=cache).logits

    assert_close(step("varattn"), step("sdpa"))
