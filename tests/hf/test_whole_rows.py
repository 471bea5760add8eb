"""What acts on a whole row is right for each document, or is told once with its cure."""

import contextlib
import copy
import io
import warnings

import peft
import pytest
import torch
import transformers
from torch.distributed.tensor.experimental import context_parallel
from transformers.integrations.neftune import activate_neftune, deactivate_neftune

from tests import models as batches
from tests.models import assert_close, examples, flattened, in_one_form, padded, pair, with_labels
from tests.targets import one_process
from tools.model_matrix import tiny
from varattn.hf import telling

ROWS = examples([9, 4, 6])


@pytest.fixture(autouse=True)
def _on_the_cpu_and_not_yet_warned(monkeypatch):
    monkeypatch.setattr(batches, "DEVICE", "cpu")
    monkeypatch.setattr(telling, "warned", set())
    torch.compiler.reset()


def packed(form="position_ids", rows=ROWS):
    return in_one_form(form, rows)


each_form = pytest.mark.parametrize(
    "form", ["position_ids", "cu_seq_lens_q", "seq_idx", "attention_mask"]
)


@contextlib.contextmanager
def told(*words):
    """Expects one of our warnings, with these words; or with no words, none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [str(x.message) for x in caught if str(x.message).startswith("varattn")]
    assert len(ours) == bool(words), ours
    assert all(word in ours[0] for word in words), ours


def quiet_padded_and_told_once_packed(model, form, *words, **how):
    with told():
        model(**padded(ROWS), position_ids=torch.arange(9)[None], **how)
    with told(*words):
        for _ in range(2):
            model(**packed(form), **how)


def build(kind, base="bert", attention="varattn"):
    family = tiny.MASKED if base == "bert" else tiny.CAUSAL
    config = tiny.tiny_config(
        base, family, num_hidden_layers=1, pad_token_id=0, initializer_range=0.2
    )
    config._attn_implementation = attention
    torch.manual_seed(0)
    return kind(config).eval()


class Reward(transformers.LlamaForSequenceClassification):
    pass


class Generic(
    transformers.modeling_layers.GenericForSequenceClassification, transformers.LlamaPreTrainedModel
):
    pass


class Scorer(transformers.LlamaPreTrainedModel):
    """A head of one's own, which reads each row's last slot."""

    def __init__(self, config):
        super().__init__(config)
        self.model, self.score = transformers.LlamaModel(config), torch.nn.Linear(64, 1)

    def forward(self, input_ids=None, **kwargs):
        return {"reward": self.score(self.model(input_ids, **kwargs)[0][:, -1])}


class EachForSequenceClassification(transformers.LlamaForSequenceClassification):
    """Despite its name and its base, it gives a result for each document."""

    def forward(self, input_ids, position_ids):
        hidden = self.model(input_ids, position_ids=position_ids)[0]
        return self.score(hidden[position_ids.roll(-1, 1) == 0])


class TestHeads:
    @each_form
    @pytest.mark.parametrize(
        ("kind", "base"),
        [
            (Reward, "llama"),
            (Generic, "llama"),
            (transformers.BertForNextSentencePrediction, "bert"),
        ],
    )
    def test_one_result_a_row_is_refused(self, kind, base, form):
        model = build(kind, base)
        assert model(**padded(ROWS)).logits.shape == (3, 2)
        with pytest.raises(NotImplementedError, match="one result a row; pad instead"):
            model(**packed(form))

    def test_multiple_choice_is_refused(self):
        with pytest.raises(NotImplementedError, match="one result a row"):
            build(transformers.BertForMultipleChoice)(
                **{n: x.expand(1, 2, -1) for n, x in packed().items()}
            )

    @each_form
    @pytest.mark.parametrize(
        ("kind", "base", "words"),
        [
            (transformers.BertModel, "bert", "its pooler_output has one result for each row"),
            (transformers.BertForPreTraining, "bert", "its seq_relationship_logits has one"),
            (transformers.BertForQuestionAnswering, "bert", "one span for each row"),
            (transformers.LlamaForQuestionAnswering, "llama", "one span for each row"),
            (Scorer, "llama", "its reward has one result for each row"),
        ],
    )
    def test_other_results_for_a_whole_row_are_told(self, kind, base, words, form):
        quiet_padded_and_told_once_packed(build(kind, base), form, words, "Pad instead")

    @pytest.mark.parametrize(
        ("result", "words"),
        [
            (lambda logits: logits[:, None], ["its output has one result"]),
            (lambda logits: logits.sum(), ["its output has one result"]),
            (lambda logits: logits.new_zeros(1, 18), []),  # one for each next token
        ],
    )
    def test_a_classifier_with_a_forward_of_its_own(self, result, words):
        class Own(transformers.LlamaForSequenceClassification):
            def forward(self, *args, **kwargs):
                return result(super().forward(*args, **kwargs).logits)

        with told(*words):
            build(Own, "llama")(packed()["input_ids"], position_ids=packed()["position_ids"])

    def test_a_row_as_long_as_the_model_is_wide(self):
        model = build(transformers.BertModel)
        with told("pooler_output"):
            model(**packed(rows=examples([60, 4])))
        length = {1: torch.export.Dim("length", max=99)}
        shapes = {"input_ids": length, "attention_mask": length}
        exported, batch = (
            torch.export.export(model, (), padded(ROWS), dynamic_shapes=shapes),
            padded(examples([64, 3, 9])),
        )
        assert_close(exported.module()(**batch).pooler_output, model(**batch).pooler_output)

    def test_one_document_a_row_is_not_packed(self):
        model, ids = (
            build(transformers.BertForNextSentencePrediction),
            torch.tensor(examples([5, 5])),
        )
        assert_close(model(ids, cu_seq_lens_q=torch.tensor([0, 5, 10])).logits, model(ids).logits)

    def test_in_a_tuple_too(self):
        model = build(transformers.BertModel)
        quiet_padded_and_told_once_packed(model, "seq_idx", "its output 1 has", return_dict=False)

    def test_under_compile_too(self):
        model = torch.compile(build(transformers.BertModel), backend="aot_eager", fullgraph=True)
        quiet_padded_and_told_once_packed(model, "position_ids", "pooler_output")

    def test_a_name_decides_nothing(self):
        model = build(EachForSequenceClassification, "llama")
        with told():
            got = model(**packed())
            build(transformers.BertForTokenClassification)(**packed())
        assert_close(got, torch.cat([model(**packed(rows=[row])) for row in ROWS]))

    def test_heads_of_any_name_read_a_pad_as_eager_does(self):
        for kind, base, side in (
            (Scorer, "llama", "right"),
            (transformers.BertModel, "bert", "left"),
        ):
            eager, ours = (build(kind, base, name) for name in ("eager", "varattn"))
            batch = padded(ROWS, side)
            if kind is Scorer:
                batch["inputs_embeds"] = eager.model.embed_tokens(batch.pop("input_ids"))
            assert_close(*(list(x(**batch).values())[-1] for x in (ours, eager)))


class TestLabels:
    @each_form
    @pytest.mark.parametrize(
        "how", ["plain", "lora", "own forward", "compiled", "compiled under lora"]
    )
    def test_none_crosses_a_boundary(self, form, how):
        class Own(transformers.LlamaForCausalLM):
            def forward(self, *args, **kwargs):
                return super().forward(*args, **kwargs)

        kind = Own if how == "own forward" else transformers.LlamaForCausalLM
        eager, ours = (build(kind, "llama", name) for name in ("eager", "varattn"))
        if "lora" in how:
            ours = peft.get_peft_model(ours, peft.LoraConfig(task_type="CAUSAL_LM"))
        if how == "compiled under lora":
            ours.base_model.model = torch.compile(ours.base_model.model, backend="eager")
        if how == "compiled":
            ours = torch.compile(ours, backend="eager", fullgraph=True)
        batch = packed(form)
        with told():
            ours(**batch, labels=flattened(ROWS)["labels"])
        with told("ignores labels", "first label to -100"):
            got = ours(
                batch.pop("input_ids"), **batch, labels=(labels := packed()["input_ids"])
            ).loss
        assert_close(got, eager(**with_labels(ROWS)).loss)
        assert torch.equal(labels, packed()["input_ids"])

    @pytest.mark.parametrize("kind", ["bert", "whisper"])
    def test_those_that_are_not_shifted_all_count(self, kind):
        family = tiny.MASKED if kind == "bert" else tiny.CAUSAL
        model = tiny.tiny_model(tiny.tiny_config(kind, family), "varattn", family)
        labels = packed()["input_ids"].roll(-1)
        out = model(**packed(), labels=labels)
        assert_close(out.loss, torch.nn.functional.cross_entropy(out.logits[0], labels[0]))

    def test_those_of_embeddings_under_a_forward_of_ones_own_are_told(self):
        class Own(transformers.LlamaForCausalLM):
            def forward(self, **kwargs):
                return super().forward(**kwargs)

        model, batch = build(Own, "llama"), packed()
        ids = batch.pop("input_ids")
        with told("If this model shifts", "first label to -100"):
            model(**batch, inputs_embeds=model.model.embed_tokens(ids), labels=ids)

    def test_shifted_labels_that_cross_are_told(self):
        model, batch = pair("llama")[1], flattened(ROWS)
        with told():
            model(**batch, shift_labels=batch["labels"].roll(-1))
        with told("shift_labels", "-100"):
            model(**batch, shift_labels=batch["input_ids"].roll(-1))


class TestAdapters:
    @staticmethod
    def adapted(settings, order):
        model = batches.tiny("llama", "varattn" if order == "chosen first" else "eager")
        model = peft.get_peft_model(model, settings)
        if order == "copied, then chosen":
            model = copy.deepcopy(model)
        model.set_attn_implementation("varattn")
        return model

    each_order = pytest.mark.parametrize("order", ["chosen first", "copied, then chosen"])

    @each_form
    @each_order
    def test_activated_lora(self, form, order):
        model = self.adapted(
            peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), order
        )
        with told(), model.disable_adapter():
            model(**packed(form))
        quiet_padded_and_told_once_packed(model, form, "activated LoRA", "Pad instead")

    @each_form
    @each_order
    @pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
    def test_prompt_learning(self, form, order, kind):
        model = self.adapted(kind(task_type="CAUSAL_LM", num_virtual_tokens=3), order)
        model(**padded(ROWS))
        with pytest.raises(NotImplementedError, match=r"prompt tuning.*pad instead"):
            model(**packed(form))

    def test_an_adapter_that_a_call_names(self):
        model = self.adapted(peft.LoraConfig(task_type="CAUSAL_LM"), "chosen first")
        model.add_adapter("a", peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5]))
        with told():
            model.eval()(**packed())
        with told("activated LoRA"):
            model(**packed(), adapter_names=["a"])

    def test_a_method_that_is_not_known(self):
        model = self.adapted(peft.LilyConfig(target_modules=["v_proj"]), "chosen first")
        quiet_padded_and_told_once_packed(model, "position_ids", "LILY", "check_packing")

    def test_lora_compiles_whole_and_can_be_saved(self):
        model = self.adapted(peft.LoraConfig(task_type="CAUSAL_LM"), "chosen first")
        want = model(**flattened(ROWS)).loss
        assert_close(
            torch.compile(model, backend="eager", fullgraph=True)(**flattened(ROWS)).loss, want
        )
        torch.save(model, saved := io.BytesIO())
        assert_close(
            torch.load(io.BytesIO(saved.getvalue()), weights_only=False)(**flattened(ROWS)).loss,
            want,
        )

    def test_a_model_that_never_chose_varattn_gets_no_hook(self):
        model = peft.get_peft_model(batches.tiny("llama"), peft.LoraConfig())
        assert not model._forward_hooks


@each_form
def test_neftune(form):
    model = pair("llama")[1].train()
    hook = activate_neftune(model, 5)
    with told():
        model.eval()(**packed(form))
    quiet_padded_and_told_once_packed(model.train(), form, "NEFTune", "neftune_noise_alpha")
    deactivate_neftune(model, hook)
    telling.warned.clear()
    with told():
        model(**packed(form))


@each_form
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rope_that_depends_on_the_longest_document(form, kind):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 1e4}
    if kind == "longrope":
        rope |= {
            "short_factor": [1.0] * 4,
            "long_factor": [4.0] * 4,
            "original_max_position_embeddings": 9,
        }
    eager, ours = pair(
        "llama", rope_parameters=rope, max_position_embeddings=9 if kind == "dynamic" else 36
    )
    with told():  # the row is longer than the threshold, but no document is
        assert_close(ours(**packed(form)).logits[0], batches.one_by_one(eager, ROWS))
        ours(**packed(form, examples([12])))
    with told("passes 9 positions", "batches of their own"):
        got = ours(**packed(form, [ROWS[1], *examples([10])])).logits[0, :4]
    assert not torch.allclose(got, batches.one_by_one(eager, ROWS[1:2]), atol=1e-4)


def test_generating_from_a_packed_cache_is_told():
    model, token = pair("llama")[1], torch.tensor([[5]])
    with told():
        model.generate(**padded(ROWS, "left"), max_new_tokens=3)
        cache = model(**packed()).past_key_values
    with told("its cache holds several documents", "one prompt a row"):
        model(token, past_key_values=cache)


@pytest.mark.parametrize("family", ["llama", "qwen2"])  # with one kind of mask, and with two
@pytest.mark.parametrize(
    ("form", "how", "cause"),
    [
        ("position_ids", {"cache_implementation": "static"}, "last logits"),
        ("attention_mask", {"cache_implementation": "static"}, "numbered attention_mask"),
        ("attention_mask", {"use_cache": False}, "last logits"),
    ],
)
def test_so_is_generate_on_a_packed_row(family, form, how, cause):
    model, holed = pair(family)[1], padded(ROWS, "left")
    holed["attention_mask"][0, 3:5] = 0
    with told():
        for batch in (padded(ROWS, "left"), holed):
            model.generate(**batch, max_new_tokens=2, **how)
    with told(cause, "one prompt a row"):
        model.generate(**packed(form), max_new_tokens=1, **how)


def test_context_parallel_is_refused():
    model, ids = pair("llama")[1], torch.tensor(examples([8]))
    with (
        one_process() as mesh,
        context_parallel(mesh, buffers=[ids], buffer_seq_dims=[1]),
        pytest.raises(NotImplementedError, match=r'context_parallel.*"sdpa"'),
    ):
        model(ids)


@pytest.mark.parametrize("own", [False, True])
def test_an_interrupted_call_does_not_silence_a_later_one(own):
    def interrupt(*_):
        raise KeyboardInterrupt

    stopped = build(transformers.BertForMaskedLM)
    stopped.bert = build(transformers.BertModel)  # which has a pooler
    with stopped.cls.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        stopped(**packed())
    with told("pooler_output"):
        (stopped.bert if own else build(transformers.BertModel))(**packed())
