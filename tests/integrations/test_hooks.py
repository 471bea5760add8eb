"""Each hook against a mock of its framework. `make test-frameworks` runs the real ones."""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import varattn
from tests.models import tiny
from tests.problem import boundaries
from varattn.integrations import unsloth


@pytest.fixture
def plugin(monkeypatch):
    for name in ("axolotl", "axolotl.integrations", "axolotl.integrations.base"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(BasePlugin=object))
    return importlib.import_module("varattn.integrations.axolotl").VarattnPlugin()


@pytest.mark.parametrize("given", [None, "varattn", "sdpa"])
def test_axolotl_sees_a_name_that_it_knows_and_the_model_gets_ours(plugin, given):
    config, model = {"attn_implementation": given}, tiny("llama", "sdpa")
    for _ in range(2):
        plugin.register(config)
    assert config == {"attn_implementation": "sdpa", "sdpa_varlen": False}
    plugin.post_model_build(config, model)
    assert model.config._attn_implementation == "varattn"


@pytest.mark.parametrize(
    "config",
    [
        {"attn_implementation": "flash_attention_2"},
        {"flash_attention": True},
        {"sdpa_varlen": True},
        {"context_parallel_size": 2},
        {"sequence_parallel_degree": "2"},
        {"context_parallel": {"size": 2}},
    ],
    ids=str,
)
def test_axolotl_settings_that_it_would_override_are_refused(plugin, config):
    with pytest.raises(ValueError, match=next(iter(config))):
        plugin.register(config)


def test_axolotl_shards_that_were_set_after_the_plugin_looked(plugin):
    plugin.register(config := {"context_parallel": {"size": 1}})
    with pytest.raises(ValueError, match="context_parallel_size"):
        plugin.post_model_build(config | {"context_parallel_size": 2}, tiny("llama", "sdpa"))


SHARDING = {
    "verl.utils.ulysses": lambda n: {"get_ulysses_sequence_parallel_world_size": lambda: n},
    "openrlhf.models.ring_attn_utils": lambda n: {"get_ring_attn_group": lambda: n - 1 or None},
    "swift.sequence_parallel": lambda n: {"sequence_parallel": SimpleNamespace(world_size=n)},
}


@pytest.mark.parametrize("module", SHARDING)
def test_a_frameworks_sequence_parallelism_is_refused(module, monkeypatch):
    model, ids = tiny("llama", "varattn"), torch.arange(6)[None]
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(**SHARDING[module](1)))
    model(ids)
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(**SHARDING[module](2)))
    with pytest.raises(NotImplementedError, match="_size is above 1"):
        model(ids)


def test_axolotl_with_a_model_that_does_not_switch(plugin):
    model = tiny("llama", "sdpa")
    with (
        mock.patch.object(model, "set_attn_implementation"),
        pytest.raises(NotImplementedError, match="cannot switch LlamaForCausalLM"),
    ):
        plugin.post_model_build({}, model)


def test_unsloth_sends_packed_rows_and_softcaps_to_varattn(monkeypatch):
    theirs, cu = mock.Mock(spec=[]), boundaries([5, 3, 8])
    dispatch = SimpleNamespace(_run_attention=theirs, cover_padded_cu_seqlens=lambda *_: (cu, 8))
    monkeypatch.setitem(sys.modules, "unsloth.utils.attention_dispatch", dispatch)
    for _ in range(2):
        unsloth.enable()
    assert dispatch._run_attention.args[1] is theirs
    options, q, k = {"causal": True, "softcap": 2.0}, torch.randn(16, 4, 8), torch.randn(16, 2, 8)

    def run(**changes):
        known = {"seq_info": (), "attention_mask": None, "prefix_seg_info": None, "is_causal": True}
        rows = [x.unflatten(0, (2, 8)).transpose(1, 2) for x in (q, k, k)]
        return dispatch._run_attention(
            config=SimpleNamespace(flash_varlen_kwargs=options, flash_dense_kwargs=options),
            context=SimpleNamespace(**known | changes),
            **dict(zip("QKV", rows, strict=True)),
        )

    for causal in (True, False):
        want = varattn.varlen_attention(q, k, k, cu, causal=causal, softcap=2.0)
        assert torch.equal(run(is_causal=causal), want.view(2, 8, 4, 8))
    want = varattn.varlen_attention(q, k, k, boundaries([8, 8]), **options)
    assert torch.equal(run(seq_info=None), want.view(2, 8, 4, 8))
    with pytest.raises(NotImplementedError, match="would drop this model's softcap"):
        run(prefix_seg_info=q)
    del options["softcap"]
    for changes in ({"seq_info": None}, {"attention_mask": q}, {"prefix_seg_info": q}):
        assert run(**changes) is theirs.return_value
    dispatch._ring_attention_active = lambda: True
    assert run() is theirs.return_value
    del dispatch._run_attention
    with pytest.raises(NotImplementedError, match="does not know this Unsloth"):
        unsloth.enable()
