"""`autopack` gives the padded model's results, from fewer tokens, or says why it cannot."""

import contextlib
import copy
import io
import pickle
import random
import warnings
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers

import varattn
from tests.models import (
    DEVICE,
    assert_close,
    examples,
    gradients,
    padded,
    tensor,
    tiny,
    with_labels,
)
from tools.model_matrix import tiny as matrix
from varattn import diagnostics
from varattn.hf import models
from varattn.hf import rows as moves
from varattn.hf.autopack.layout import LEAST_SHARED, lay_out
from varattn.hf.forward.batch import cache_in

pytestmark = pytest.mark.filterwarnings("error:varattn")

PROMPT, OTHER, *ENDS = examples([20, 25, 3, 9, 1, 6])
ROWS = [PROMPT + ENDS[0], OTHER, PROMPT + ENDS[1], ENDS[3], PROMPT + ENDS[2]]
REAL, DISTINCT, SLOTS = 104, 64, 5 * 29


def both(eager, **how):
    return eager, varattn.autopack(copy.deepcopy(eager), **how)


def of_kind(maker, kind, family=matrix.CAUSAL, **changes):
    config = matrix.tiny_config(kind, family, initializer_range=0.15, pad_token_id=0, **changes)
    torch.manual_seed(0)
    return maker.from_config(config, attn_implementation="eager").to(DEVICE).eval()


@contextlib.contextmanager
def tokens_through(linear):
    """The rows that a Linear multiplies, in each call. A hook would keep the batch padded."""
    counts = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (torch.nn.functional.linear, torch.mm) and args[0].numel():
                same = args[1].data_ptr() == linear.weight.data_ptr()
                counts.extend([args[0].shape[:-1].numel()] * same)
            return function(*args, **kwargs or {})

    with Spy():
        yield counts


def tokens_in_layers(model, **batch):
    varattn.stats(model, reset=True)
    model(**batch)
    return varattn.stats(model).tokens


def assert_close_at(slots, got, want):
    slots = slots.bool()
    assert_close([x[slots] for x in got], [x[slots] for x in want])


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize(("share", "count"), [(True, DISTINCT), (False, REAL)])
def test_the_loss_the_gradients_and_the_outputs(family, share, count):
    eager, ours = both(tiny(family, head_dim=8), share_prefixes=share)
    batch = with_labels(ROWS)
    with (
        tokens_through(ours.model.layers[1].mlp.up_proj) as layer,
        tokens_through(ours.lm_head) as head,
    ):
        assert_close(gradients(ours, batch), gradients(eager, batch))
    assert (layer, head) == ([count], [count + (not share)])  # with a slot that the loss drops
    want, got = (model(**batch, output_hidden_states=True) for model in (eager, ours))
    assert_close(got.loss, want.loss)
    assert_close_at(batch["attention_mask"], *([x.logits, *x.hidden_states] for x in (got, want)))


def test_a_loss_that_the_caller_computes_from_the_logits():
    batch = padded(ROWS)
    weights = torch.randn(5, 29, 64, device=DEVICE) * batch["attention_mask"][..., None]
    grads = [
        torch.autograd.grad((model(**batch).logits * weights).mean(), [*model.parameters()])
        for model in both(tiny("llama"))
    ]
    assert_close(*grads)


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
@pytest.mark.parametrize("seed", range(8))
def test_any_mask_labels_and_positions(family, seed):
    """Tokens that see no key are left out, as eager attention gives them nothing of meaning."""
    rng, (eager, ours) = random.Random(seed), both(tiny(family))
    ids = tensor([PROMPT + row for row in examples([12] * 5, seed)])
    mask = tensor([[1] + [rng.random() < 0.8 for _ in range(31)] for _ in range(5)])
    mask[1:3, :20], mask[3, 25:] = mask[0, :20], 0
    seeing = torch.nn.functional.max_pool1d(torch.nn.functional.pad(mask.float(), (5, 0)), 6, 1) > 0
    predicting = seeing & tensor(
        [[rng.random() < 0.3 for _ in range(31)] + [False] for _ in range(5)]
    )
    batch = {"input_ids": ids, "attention_mask": mask}
    batch["labels"] = ids.masked_fill(~predicting.roll(1, 1), -100)
    if seed % 2:
        batch["position_ids"] = mask.cumsum(1) - 1
    want, got = (model(**batch) for model in (eager, ours))
    before = torch.arange(32, device=DEVICE) < 31
    assert_close_at(
        mask.bool() | predicting | mask.roll(-1, 1).bool() & seeing & before,
        [got.logits],
        [want.logits],
    )
    assert_close(
        *(torch.autograd.grad(x.loss, [*m.parameters()]) for x, m in ((got, ours), (want, eager)))
    )


def test_left_padded_rows_share_only_where_their_positions_agree():
    eager, ours = both(of_kind(transformers.AutoModelForCausalLM, "gpt_neox"))
    batch = padded(ROWS, "left")
    real, counted = batch["attention_mask"].bool(), (batch["attention_mask"].cumsum(1) - 1).clamp(0)
    for positions, count in ((None, REAL), (counted, DISTINCT)):
        # Four rows have a last pad, which predicts their first token.
        assert tokens_in_layers(ours, **batch, position_ids=positions) == count + 4
        assert_close(*(x(**batch, position_ids=positions).logits[real] for x in (ours, eager)))


@pytest.mark.parametrize(("common", "saved"), [(LEAST_SHARED - 1, 0), (LEAST_SHARED, LEAST_SHARED)])
def test_a_short_prefix_is_not_shared(common, saved):
    batch = padded([[*PROMPT[:common], 1, 2], [*PROMPT[:common], 3]])
    assert tokens_in_layers(varattn.autopack(tiny("llama")), **batch) == 2 * common + 3 - saved


@pytest.mark.parametrize("seed", range(40))
def test_each_slots_path_in_the_layout_spells_its_row(seed):
    rng = random.Random(seed)
    pieces = [[n] * rng.choice([0, 3, 16, 17, 30]) for n in range(1, 4)]
    rows = [[x for _ in range(3) for x in rng.choice(pieces)] + [9] * (i == 0) for i in range(7)]
    ids = np.array([row + [0] * (91 - len(row)) for row in rows])
    slots, tokens, cuts, _ = lay_out(ids > 0, ids > 0, ids < 0, [ids])
    cu, _, _, parents, _ = cuts()
    for row, own in zip(rows, tokens, strict=True):
        path, b = [], np.searchsorted(cu, own[len(row) - 1], "right") - 1 if row else -1
        while b >= 0:
            path[:0], b = range(cu[b], cu[b + 1]), -1 if parents is None else parents[b]
        assert (ids.flatten()[slots[path]].tolist(), own[own >= 0].tolist()) == (row, path)
    varattn.Plan(cu, parents=parents)  # it raises unless they are in preorder


@pytest.mark.parametrize("kept", [4, [27, 2, 19]])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_logits_to_keep(kept, mode):
    (eager, ours), batch = both(tiny("llama")), padded(ROWS)
    real = batch["attention_mask"][:, slice(-4, None) if kept == 4 else kept]
    batch["logits_to_keep"] = kept if kept == 4 else tensor(kept)
    with tokens_through(ours.lm_head) as head, mode():
        assert_close_at(real, [ours(**batch).logits], [eager(**batch).logits])
    assert head == [4 if kept == 4 else 6]


def test_embeddings_are_unpadded_and_share_nothing():
    (eager, ours), batch = both(tiny("llama")), with_labels(ROWS)
    vectors = batch["inputs_embeds"] = eager.model.embed_tokens(batch.pop("input_ids"))
    assert tokens_in_layers(ours, **batch) == REAL
    assert_close(*(torch.autograd.grad(x(**batch).loss, vectors) for x in (ours, eager)))


def test_tuples_and_a_backbone_by_itself():
    (eager, ours), batch = both(tiny("llama")), with_labels(ROWS)
    assert_close(*(x(**batch, return_dict=False)[0] for x in (ours, eager)))
    del batch["labels"]
    (got,), (want,) = (x.model(**batch, return_dict=False, use_cache=False) for x in (ours, eager))
    assert_close_at(batch["attention_mask"], [got], [want])


@pytest.mark.parametrize("asked", [None, False, True])
def test_return_dict_gives_the_padded_models_type(asked):
    eager, ours = both(tiny("llama"))
    want, got = (x.model(**padded(ROWS), return_dict=asked) for x in (eager, ours))
    assert type(got) is type(want)
    assert_close(*(x(**with_labels(ROWS), return_dict=asked)[0] for x in (ours, eager)))


def test_documents_within_padded_rows_stay_apart():
    eager, ours = both(tiny("llama"))
    batch = padded([PROMPT + ENDS[1], PROMPT])
    batch["attention_mask"][0, 20:] = 2
    want = [eager(tensor([row])).logits[0] for row in (PROMPT, ENDS[1], PROMPT)]
    assert_close(ours(**batch).logits[batch["attention_mask"] > 0], torch.cat(want))


def test_the_routers_loss_keeps_its_padded_value():
    eager, ours = both(of_kind(transformers.AutoModelForCausalLM, "mixtral"))
    want, got = (x(**with_labels(ROWS), output_router_logits=True) for x in (eager, ours))
    assert_close((got.loss, got.aux_loss), (want.loss, want.aux_loss))
    assert got.router_logits[0].shape == want.router_logits[0].shape


def test_dynamic_rope_follows_the_padded_length():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    eager, ours = both(tiny("llama", max_position_embeddings=16, rope_parameters=rope))
    batch = {name: torch.nn.functional.pad(x, (0, 20)) for name, x in padded(ROWS).items()}
    assert_close_at(batch["attention_mask"], [ours(**batch).logits], [eager(**batch).logits])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["bert", "roberta", "albert", "modernbert", "llama"])
def test_pooling_heads(kind, side):
    family = matrix.CAUSAL if kind == "llama" else matrix.MASKED
    maker = transformers.AutoModelForSequenceClassification
    changes = {"local_attention": 64} if kind == "modernbert" else {"max_position_embeddings": 32}
    eager, ours = both(of_kind(maker, kind, family, **changes))
    batch = {**padded(ROWS, side), "labels": tensor([0, 1, 1, 0, 1])}
    if kind == "bert":
        batch["token_type_ids"] = batch["input_ids"] % 2
    assert tokens_in_layers(ours, **batch) < SLOTS
    want, got = (x(**batch) for x in (eager, ours))
    assert_close(got.logits, want.logits)
    assert_close(
        *(torch.autograd.grad(x.loss, [*m.parameters()]) for x, m in ((got, ours), (want, eager)))
    )


def test_a_reward_model_that_reads_a_masked_end_token():
    eager, ours = both(of_kind(transformers.AutoModelForSequenceClassification, "llama"))
    batch = padded(ROWS)
    batch["attention_mask"][0, 21:] = 0
    assert_close(ours(**batch).logits, eager(**batch).logits)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_generation(side, use_cache):
    how = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    batch = padded(ROWS, side) | how | {"use_cache": use_cache}
    assert_close(*(x.generate(**batch).logits for x in both(tiny("llama"))))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kept", [lambda x: x, copy.copy], ids=["as it is", "copied"])
def test_a_step_from_the_cache_with_its_gradients(family, side, kept):
    def step(model):
        batch = padded(ROWS, side)
        cache = kept(cache_in(model.train()(**batch)))
        assert (cache.get_seq_length(), type(cache)) == (29, transformers.DynamicCache)
        mask = torch.nn.functional.pad(batch["attention_mask"], (0, 2), value=1)
        logits = model(tensor([[5, 6]] * 5), attention_mask=mask, past_key_values=cache).logits
        return logits, torch.autograd.grad(logits.square().mean(), [*model.parameters()])

    eager, ours = both(tiny(family))
    assert_close(step(ours), step(eager))
    assert varattn.stats(ours).tokens < SLOTS


def test_a_cache_is_kept_only_where_the_padded_pass_keeps_one():
    ours, batch = varattn.autopack(tiny("llama")), padded(ROWS)
    with torch.no_grad():
        assert pickle.loads(pickle.dumps(cache_in(ours(**batch)))).get_seq_length() == 29
    assert cache_in(ours(**batch, use_cache=False)) is None
    ours.gradient_checkpointing_enable()
    assert cache_in(ours.train()(**batch)) is None


@pytest.mark.parametrize("wrapped_first", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_and_gradient_checkpointing(wrapped_first, reentrant):
    how = {"target_modules": ["q_proj", "up_proj"], "modules_to_save": ["lm_head"]}

    def wrap(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **how)
        return peft.get_peft_model(model, config)

    steps = (wrap, varattn.autopack) if wrapped_first else (varattn.autopack, wrap)
    ours, batch = steps[1](steps[0](tiny("llama"))), with_labels(ROWS)
    with tokens_through(ours.get_output_embeddings().modules_to_save.default) as head:
        assert_close(gradients(ours, batch), gradients(wrap(tiny("llama")), batch))
    assert head == [DISTINCT]


def test_copies_pickles_saving_and_undoing(tmp_path):
    eager, batch = tiny("llama", "sdpa"), with_labels(ROWS)
    ours = varattn.autopack(varattn.autopack(copy.deepcopy(eager)))
    ours(**batch)
    torch.save(ours, buffer := io.BytesIO())
    copies = [copy.deepcopy(ours), torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)]
    for name, model in {"ours": ours, "eager": eager}.items():
        model.save_pretrained(tmp_path / name)
    files = [
        {x.name: x.read_bytes() for x in (tmp_path / name).iterdir()} for name in ("ours", "eager")
    ]
    assert files[0] == files[1]

    assert varattn.autopack(ours, enabled=False) is ours
    assert torch.equal(ours(**batch).logits, eager(**batch).logits)
    assert (ours.config._attn_implementation, ours.lm_head._forward_hooks) == ("sdpa", {})
    for model in copies:
        assert tokens_in_layers(model, **batch) == DISTINCT
        assert_close(model(**batch).loss, eager(**batch).loss)


def test_the_same_bits_twice_and_in_inference_mode(threads):
    threads(4)
    ours, batch = varattn.autopack(tiny("llama")), with_labels(ROWS * 8)
    first = copy.deepcopy(gradients(ours, batch))
    torch.testing.assert_close(gradients(ours, batch), first, rtol=0, atol=0)
    want = ours.eval()(**batch).loss
    with torch.inference_mode():
        assert_close(ours(**batch).loss, want)


def test_one_wait_for_the_device():
    """The meta device has no values, so any other read raises."""
    ours, batch = varattn.autopack(tiny("gemma2", head_dim=8)), with_labels(ROWS)
    with mock.patch.object(moves, "on_the_host", wraps=moves.on_the_host) as spy:
        ours(**batch)
    values = spy.call_args.args[0]
    read = [x.cpu().flatten().long() for x in values.values() if torch.is_tensor(x)]
    batch = {name: x.to("meta") for name, x in batch.items()}
    with mock.patch.object(torch.Tensor, "cpu", return_value=torch.cat(read)) as cpu:
        ours.to("meta")(**batch).loss.backward()
    assert cpu.call_count == 1


def _with_adapter(config):
    return lambda: peft.get_peft_model(tiny("llama"), config)


def _causal(kind, **changes):
    return lambda: of_kind(transformers.AutoModelForCausalLM, kind, **changes)


ALORA = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=PROMPT[3:5])
PROMPTED = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
LEFT_PADDED = {
    "rwkv is not in": (_causal("rwkv"), {}),
    "activated LoRA": (_with_adapter(ALORA), {}),
    "prompt tuning": (_with_adapter(PROMPTED), {}),
    "output_attentions": (_causal("llama"), {"output_attentions": True}),
    "softmax over the whole row": (
        lambda: of_kind(transformers.AutoModelForQuestionAnswering, "llama"),
        {},
    ),
    "token_type_ids may mark": (
        _causal("gemma3"),
        {"token_type_ids": tensor([[1] * 4 + [0] * 25] * 5)},
    ),
    "attention_mask does not have": (
        _causal("llama"),
        {"attention_mask": torch.zeros(5, 1, 29, 29, device=DEVICE)},
    ),
}


@pytest.mark.parametrize("cause", LEFT_PADDED)
def test_what_cannot_be_packed_runs_padded_with_one_warning(cause):
    build, extra = LEFT_PADDED[cause]
    batch = {**padded(ROWS), **extra}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        eager, ours = both(build())
        _, got = (ours(**batch)[0] for _ in range(2))
    (told,) = (x for x in caught if "varattn leaves" in str(x.message))
    assert (told.category, told.filename) == (varattn.PerformanceWarning, __file__)
    ((counted, passes),) = varattn.stats(ours).padded.items()
    assert (cause in str(told.message), cause in counted, passes) == (True, True, 2)
    real = padded(ROWS)["attention_mask"].bool()
    assert_close(got[:, -29:][real], eager(**batch)[0][:, -29:][real])


def test_a_result_that_is_no_field_of_its_output(monkeypatch):
    """transformers 5.17 gives Llama 4's router logits so."""
    kind = transformers.modeling_outputs.BaseModelOutputWithPast

    def with_one_more(**fields):
        output = kind(**fields)
        output["doubled"] = 2 * output.last_hidden_state
        return output

    monkeypatch.setattr(transformers.models.llama.modeling_llama, kind.__name__, with_one_more)
    (eager, ours), batch = both(tiny("llama").model), padded(ROWS)
    real = batch["attention_mask"].bool()
    assert_close(*(model(**batch).doubled[real] for model in (ours, eager)))
    assert varattn.stats(ours).tokens < SLOTS


def test_a_model_compiled_whole_runs_padded(monkeypatch):
    monkeypatch.setattr(diagnostics, "warned", set())
    (eager, ours), batch = both(tiny("llama", num_hidden_layers=1)), with_labels(ROWS)
    with pytest.warns(varattn.PerformanceWarning, match="fullgraph=True, .* is on"):
        got = torch.compile(ours, backend="eager", fullgraph=True)(**batch, use_cache=False).loss
    assert_close(got, eager(**batch).loss)
    counts = varattn.stats(ours)
    assert (counts.passes, counts.slots, [*counts.padded.values()]) == (1, SLOTS, [1])


def test_stats():
    ours, batch = varattn.autopack(tiny("llama")), padded(ROWS)
    for _ in range(2):
        ours(**batch)
    ours.generate(**padded(ROWS, "left"), max_new_tokens=2)
    counts = varattn.stats(peft.get_peft_model(ours, peft.LoraConfig()), reset=True)
    assert (counts.passes, counts.slots, counts.tokens) == (4, 3 * SLOTS + 5, 3 * DISTINCT + 5)
    assert str(counts) == (
        "In 4 forward passes, the batches had 440 tokens with their pads, and 197 were computed "
        "(45%); 1 stayed padded, as the call continues from a cache, or uses a kind of cache that "
        "varattn cannot fill."
    )
    for model in (ours, tiny("llama")):
        assert (varattn.stats(model).passes, "no forward" in str(varattn.stats(model))) == (0, True)


def test_a_model_that_can_never_be_packed_is_named_at_once():
    for _ in range(2):
        with pytest.warns(varattn.PerformanceWarning, match="RwkvForCausalLM.*rwkv is not"):
            assert varattn.autopack(_causal("rwkv")()).config._attn_implementation == "eager"


def test_a_mask_that_the_config_did_not_foretell_raises(monkeypatch):
    monkeypatch.setattr(models, "least_reach", lambda fields: 1000)
    with pytest.raises(NotImplementedError, match="cannot apply to a packed row"):
        varattn.autopack(tiny("mistral"))(**padded(ROWS))


@pytest.mark.parametrize(
    ("model", "how", "words"),
    [
        (torch.nn.Linear(2, 2), {}, "model is a Linear"),
        ("a name", {}, "model is a str"),
        (None, {"share_prefixes": "no"}, "share_prefixes is 'no'"),
        (None, {"enabled": None}, "enabled is None"),
    ],
)
def test_bad_arguments(model, how, words):
    with pytest.raises(TypeError, match=words):
        varattn.autopack(model, **how)
