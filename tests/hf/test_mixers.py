"""Recurrences, convolutions and attention that is not ours get their documents as rows."""

import copy
import gc
import random
import threading
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)

import varattn
from tests import models as batches
from tests.hf.agreement import (
    assert_agree,
    autopacked,
    eager,
    flops,
    on_varattn,
    step,
    with_gradients,
)
from tests.models import examples, flattened, padded, with_labels
from tools.model_matrix import checks, tiny
from varattn.hf.autopack.cache import ARGUMENT
from varattn.hf.forward.batch import cache_in
from varattn.hf.mixers import calls, groups, table

pytestmark = pytest.mark.filterwarnings("error:varattn")

PROMPT, *OTHERS = examples([20, 25, 3, 9, 1, 6])
ROWS = [PROMPT + OTHERS[1], OTHERS[0], PROMPT + OTHERS[2], OTHERS[4], OTHERS[3]]
ON_ONE_ROW = ["qwen3_5_text", "lfm2", "jamba", "mamba2", "qwen4_text", "deepseek_v32"]
BY_LAYER = ["bart", "deepseek_v4", "recurrent_gemma"]
OWN_ATTENTION = [("bloom", tiny.CAUSAL), ("mpnet", tiny.MASKED), ("deberta-v2", tiny.MASKED)]
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}


@pytest.fixture(autouse=True)
def _in_several_groups(monkeypatch):
    monkeypatch.setattr(batches, "DEVICE", "cpu")
    monkeypatch.setattr(groups, "cost_of_a_call", lambda device: 6)


def alone(model, rows=ROWS):
    """The loss and the gradients of the examples, each run by itself."""
    logits = [model(torch.tensor([row]), use_cache=False).logits[0, :-1] for row in rows]
    wanted = torch.tensor([x for row in rows for x in row[1:]])
    return with_gradients(model, torch.nn.functional.cross_entropy(torch.cat(logits), wanted))


def loss_of_a_pack(model, batch):
    """BART's own loss does not shift its labels."""
    labels = batch["labels"][0, 1:]
    logits = model(**{**batch, "labels": None}).logits[0, :-1]
    return with_gradients(model, torch.nn.functional.cross_entropy(logits, labels))


@pytest.mark.parametrize("kind", ON_ONE_ROW + BY_LAYER)
def test_a_packed_batch_gives_what_each_example_does_alone(kind):
    want, ours = alone(theirs := eager(kind)), on_varattn(eager(kind))
    for how in ({}, {"return_flash_attn_kwargs": True, "return_seq_idx": True}):
        assert_agree(loss_of_a_pack(ours, flattened(ROWS, **how)), want)
        assert_agree(loss_of_a_pack(ours, flattened(ROWS[:1], **how)), alone(theirs, ROWS[:1]))
    with pytest.raises(AssertionError):  # the control
        assert_agree(loss_of_a_pack(theirs, flattened(ROWS)), want)


def test_several_packed_rows_with_pads():
    theirs, batch = eager("qwen3_5_text"), padded([ROWS[0] + ROWS[3], ROWS[1] + ROWS[2]], "left")
    batch["attention_mask"][0, -6:] = batch["attention_mask"][1, -29:] = 2
    got = on_varattn(theirs)(**batch).logits[batch["input_ids"] > 0]
    assert_agree([got], [batches.one_by_one(theirs, [ROWS[n] for n in (0, 3, 1, 2)])])


@pytest.mark.parametrize(("kind", "family"), [(x, tiny.CAUSAL) for x in ON_ONE_ROW] + OWN_ATTENTION)
@pytest.mark.parametrize("side", ["left", "right"])
def test_autopack(kind, family, side):
    theirs = eager(kind, family, **RELATIVE if kind == "deberta-v2" else {})
    ours, batch = autopacked(theirs), with_labels(ROWS, side)
    batch["attention_mask"][1, 8:11], batch["labels"][1, 8:12] = 0, -100
    assert_agree(step(ours, batch), step(theirs, batch))
    shares = family == tiny.CAUSAL and side == "right"
    assert varattn.stats(ours).tokens <= sum(map(len, ROWS)) + 4 - 20 * shares


@pytest.mark.parametrize("kind", sorted(table.BY_LAYER & set(tiny.types_of(tiny.CAUSAL)))[::6])
def test_a_sample_of_the_table(kind):
    verdicts = checks.check_type(kind).verdicts
    assert verdicts["autopack"] == checks.OK
    assert not {checks.WRONG, checks.ERROR} & set(verdicts.values())


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "jamba", "qwen4_text", "bloom"])
def test_little_more_work_than_each_example_alone(kind, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(batches, "DEVICE", "cpu")
    theirs, rows = eager(kind), examples([300, 40, 110, 35, 70, 24, 95, 60])
    ours, batch = autopacked(theirs), padded(rows)
    least = flops(lambda: batches.one_by_one(theirs, rows))
    assert flops(lambda: ours(**batch)) < 1.3 * least < flops(lambda: theirs(**batch)) / 2


def test_left_pads_that_reach_real_tokens_are_kept(monkeypatch):
    theirs, batch = eager("lfm2", conv_bias=True), with_labels(ROWS, "left")
    assert_agree(step(autopacked(theirs), batch), step(theirs, batch))
    monkeypatch.setattr(table, "left_pads_matter", lambda *_: False)
    with pytest.raises(AssertionError):
        assert_agree(step(autopacked(theirs), batch), step(theirs, batch))


def test_a_label_that_a_left_pad_predicts_under_attention_that_is_not_ours():
    theirs, batch = eager("bloom"), padded(ROWS, "left")
    batch["labels"] = batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)
    assert_agree(step(autopacked(theirs), batch), step(theirs, batch))


LOOPS = {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1}


@pytest.mark.parametrize(
    ("kind", "family", "changes"),
    [
        ("minimax_m3_vl_text", tiny.CAUSAL, {"index_block_size": 4, "index_topk_blocks": 2}),
        ("inkling2_loop_text", tiny.CAUSAL, LOOPS),
        ("mistral_large4", tiny.IMAGE_TEXT, {}),
    ],
)
def test_blocks_of_slots_loops_and_shared_keys(kind, family, changes):
    config = tiny.tiny_config(kind, family, **changes)
    if kind == "mistral_large4":
        config.text_config.kv_source_layers = [0, 1, 0, 3]
    theirs = tiny.tiny_model(config, "eager", family)
    ours, batch = autopacked(theirs), with_labels(examples([61, 22, 20]), "left")
    batch["attention_mask"][1, -3:], batch["labels"][1, -3:] = 0, -100
    assert_agree(step(ours, batch), step(theirs, batch))
    assert varattn.stats(ours).tokens < varattn.stats(ours).slots


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [("doge", {"is_moe": True}, "doge is not in"), ("recurrent_gemma", {}, "left pads reach")],
)
def test_options_that_stay_padded(kind, changes, cause):
    theirs, batch = eager(kind, **changes), with_labels(ROWS, "left")
    with pytest.warns(varattn.PerformanceWarning, match=cause):
        assert_agree(step(autopacked(theirs), batch), step(theirs, batch))


def test_a_model_with_its_own_attention_takes_a_packed_batch_under_autopack():
    theirs = eager("bloom")
    assert_agree(step(autopacked(theirs), flattened(ROWS)), alone(theirs))


def test_a_classifier_that_reads_a_left_pad():
    config, batch = tiny.tiny_config("deberta-v2", tiny.MASKED), padded(ROWS, "left")
    config.initializer_range, config.pooler_hidden_size = 0.2, config.hidden_size
    theirs = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    assert_agree(*([model(**batch).logits] for model in (autopacked(theirs), theirs)))


def test_switching_a_model_with_its_own_attention_raises():
    with pytest.raises(NotImplementedError, match=r"code of its own.*varattn\.autopack"):
        on_varattn(eager("bloom"))


def test_what_autopack_cannot_pack_raises_when_it_comes_packed():
    with pytest.warns(varattn.PerformanceWarning, match="rwkv is not in"):
        ours = autopacked(eager("rwkv"))
    ours(**padded(ROWS))
    with pytest.raises(NotImplementedError, match="rwkv is not in"):
        ours(**flattened(ROWS))


def _by_transformers(reentrant):
    return lambda model: model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def _by_torch(impl, each_part=False):
    def wrap(model):
        model.enable_input_require_grads()
        layers = model.base_model.get_submodule("h" if hasattr(model, "transformer") else "layers")
        for parent in layers if each_part else [layers]:  # as accelerate does for FSDP2
            for name, child in parent.named_children():
                parent.register_module(name, checkpoint_wrapper(child, impl))

    return wrap


CHECKPOINTS = {
    "transformers": _by_transformers(False),
    "transformers, reentrant": _by_transformers(True),
    "layers": _by_torch(CheckpointImpl.NO_REENTRANT),
    "parts": _by_torch(CheckpointImpl.NO_REENTRANT, each_part=True),
}


class TestCheckpointing:
    @pytest.mark.parametrize("how", CHECKPOINTS)
    @pytest.mark.parametrize("kind", ["qwen3_5_text", "bloom"])
    def test_each_pass_finds_its_own_rows(self, kind, how):
        """Three passes with the same number of tokens, of which the last has no rows."""
        theirs = eager(kind).train()
        ours, rows = autopacked(theirs), [examples(x) for x in ([9, 4, 7], [3, 12, 5], [20])]
        CHECKPOINTS[how](ours)

        def run(model):
            losses = [model(**with_labels(x), use_cache=False).loss for x in rows]
            return with_gradients(model, losses[0] + 2 * losses[1] + 3 * losses[2])

        assert_agree(run(ours), run(theirs))

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_packed_with_lora(self, reentrant):
        settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        theirs = peft.get_peft_model(eager("qwen3_5_text"), settings).train()
        ours = on_varattn(theirs)
        ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
        want = step(theirs, with_labels(ROWS))
        assert_agree(step(ours, flattened(ROWS)), want)
        lost = mock.patch("varattn.internals.running_node_number", return_value=None)
        with lost, pytest.raises((AssertionError, RuntimeError)):  # the control
            assert_agree(step(ours, flattened(ROWS)), want)

    def test_one_reentrant_checkpoint_inside_another(self):
        """Zamba2's hybrid layers each hold a layer that is checkpointed too."""
        theirs, batch = eager("zamba2").train(), with_labels(ROWS)
        ours = autopacked(theirs)
        for model in (ours, theirs):
            model.gradient_checkpointing_enable({"use_reentrant": True})
        assert_agree(step(ours, batch), step(theirs, batch))

    def test_passes_of_two_threads_that_cannot_be_told_apart_raise(self):
        def forward(lengths):
            losses.append(ours(**with_labels(examples(lengths))).loss)

        ours, losses = autopacked(eager("lfm2")).train(), []
        ours.gradient_checkpointing_enable({"use_reentrant": True})
        for lengths in ([30, 10], [10, 30]):
            (worker := threading.Thread(target=forward, args=[lengths])).start()
            worker.join()
        with pytest.raises(RuntimeError, match="on one thread"):
            losses[0].backward()

    def test_rows_that_are_lost_raise(self):
        ours, seen = on_varattn(eager("lfm2")).train(), []
        ours.gradient_checkpointing_enable({"use_reentrant": True})
        ours.model.layers[2].register_forward_hook(lambda _, __, x: seen.append(x))
        ours(**flattened(ROWS))
        gc.collect()
        with pytest.raises(RuntimeError, match="cannot tell which batch"):
            seen[0].sum().backward()


class TestCaches:
    def after(self, model, **how):
        """The logits of one more step."""
        batch = padded(ROWS)
        cache = cache_in(model(**batch, **how))
        mask = torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
        return [model(batch["input_ids"][:, :1], attention_mask=mask, **{ARGUMENT: cache}).logits]

    @pytest.mark.parametrize("how", [{}, {"use_cache": True}])
    @pytest.mark.parametrize("kind", ["qwen3_5_text", "bloom"])
    @torch.no_grad()
    def test_it_is_the_padded_models(self, kind, how):
        theirs = eager(kind)
        assert_agree(self.after(autopacked(theirs), **how), self.after(theirs, **how))

    @torch.no_grad()
    def test_it_is_of_the_batch_as_it_was(self):
        theirs, batch = eager("qwen3_5_text"), padded(ROWS, "left")
        got, want = (cache_in(model(**batch)) for model in (autopacked(theirs), theirs))
        batch["input_ids"][:, -1] = 9
        assert_agree([got.layers[3].values[:, :, -1]], [want.layers[3].values[:, :, -1]])

    def test_one_whose_filling_was_interrupted_is_whole(self):
        cache = cache_in(autopacked(eager("llama"))(**padded(ROWS)))
        third_fails = mock.Mock(side_effect=[None, None, KeyboardInterrupt])
        with (
            mock.patch.object(transformers.Cache, "update", third_fails),
            pytest.raises(KeyboardInterrupt),
        ):
            len(cache)
        assert [layer.get_seq_length() for layer in cache.layers] == [29] * 4

    def test_one_that_is_first_used_after_a_change_raises(self):
        ours = autopacked(eager("lfm2"))
        cache = cache_in(ours(**padded(ROWS)))
        assert not hasattr(cache, "dtype")  # as accelerate asks, which must not fill it
        ours.model.layers[0].conv.in_proj.weight.data *= 2
        with pytest.raises(NotImplementedError, match="use_cache=True"):
            cache.get_seq_length()

    @pytest.mark.parametrize("kind", ["mamba", "lfm2", "bart"])
    def test_a_packed_batchs_cannot_be_continued(self, kind):
        ours = on_varattn(eager(kind))
        cache = cache_in(ours(**flattened(ROWS)))
        with pytest.raises(NotImplementedError, match="several documents in a row"):
            ours(torch.tensor([[5]]), **{ARGUMENT: cache})
        given = {ARGUMENT: transformers.DynamicCache(config=ours.config)}
        with pytest.raises(NotImplementedError, match="one state for each row"):
            ours(**flattened(ROWS), **given)


@pytest.mark.parametrize("honours", [True, False])
def test_kernels_that_take_boundaries_get_them(honours, monkeypatch):
    """A stand-in for causal-conv1d. One that ignores its `seq_idx` must get rows."""
    from transformers.models.lfm2 import modeling_lfm2

    plain, shapes = modeling_lfm2.causal_conv1d_fn, []

    def kernel(x, *args, seq_idx=None, cu_seq_lens_q=None, **kwargs):
        shapes.append((len(x), x.shape[2]))
        if seq_idx is None or not honours:
            return plain(x, *args, **kwargs)
        parts = x.split(seq_idx[0].bincount().tolist(), 2)
        return torch.cat([plain(part, *args, **kwargs) for part in parts], 2)

    theirs, batch = eager("lfm2").train(), with_labels(ROWS)
    want, ours = step(theirs, batch), autopacked(theirs)
    ours.gradient_checkpointing_enable()
    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", kernel)
    for given in (flattened(ROWS), batch):
        assert_agree(step(ours, given), want)
        assert (shapes[-1] == (1, sum(map(len, ROWS)))) == honours


def test_a_mixer_that_the_table_misses_is_not_packed(monkeypatch):
    monkeypatch.setattr(table, "_RECURRENT", ("Renamed",))
    with pytest.raises(NotImplementedError, match="conv layers mix"):
        on_varattn(eager("lfm2"))(**flattened(ROWS))
    with pytest.warns(varattn.PerformanceWarning, match="conv layers mix"):
        autopacked(eager("lfm2"))(**padded(ROWS))


def test_other_models_and_copies_run_as_before():
    theirs, batch = eager("lfm2"), with_labels(ROWS)
    want, ours = step(theirs, batch), autopacked(theirs)
    step(ours, batch)
    assert calls.MIXES in vars(ours.model)
    for model in (theirs, varattn.autopack(copy.deepcopy(ours), enabled=False)):
        torch.testing.assert_close(step(model, batch), want, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(10))
def test_groups_hold_each_token_and_few_pads(seed):
    rng = random.Random(seed)
    lengths, call = [int(rng.lognormvariate(4, 1)) + 1 for _ in range(30)], rng.choice([0, 64, 999])
    paths = dict(enumerate(np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])))
    found, places = groups.grouped(paths, call)
    slots = np.concatenate([group.tokens.flatten() for group in found])
    assert slots[places].tolist() == list(range(sum(lengths)))
    assert all((group.tokens < 0).sum() <= call for group in found)
    assert len(groups.grouped(paths, np.inf).groups) == 1
