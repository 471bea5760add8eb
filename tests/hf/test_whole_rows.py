"""What acts on a whole row is right for each document, or raises with what to change."""

import copy
import io
import types

import peft
import pytest
import torch
import transformers
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.functional import cross_entropy
from transformers.integrations.neftune import activate_neftune

import varattn
from tests import models as batches
from tests.models import assert_close, examples, flattened, in_one_form, padded, pair, with_labels
from tests.targets import one_process
from tools.model_matrix import tiny

pytestmark = pytest.mark.filterwarnings("error:varattn")

ROWS = examples([9, 4, 6])


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(batches, "DEVICE", "cpu")
    torch.compiler.reset()


def packed(form="position_ids", rows=ROWS):
    return in_one_form(form, rows)


each_form = pytest.mark.parametrize(
    "form", ["position_ids", "cu_seq_lens_q", "seq_idx", "attention_mask"]
)


def runs_padded_and_is_refused_packed(model, form, words):
    model(**padded(ROWS), position_ids=torch.arange(9)[None])
    for _ in range(2):
        with pytest.raises(NotImplementedError, match=f"{words}.*Pad instead"):
            model(**packed(form))


def build(kind, base="bert", attention="varattn"):
    family = tiny.CAUSAL if base in ("llama", "gpt2") else tiny.MASKED
    config = tiny.tiny_config(
        base, family, num_hidden_layers=1, layer_types=None, pad_token_id=0, initializer_range=0.2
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


def twins(kind, base):
    return [build(kind, base, name) for name in ("eager", "varattn")]


def with_gradients(model, output):
    return output.loss, torch.autograd.grad(
        output.loss, [*model.parameters()], materialize_grads=True
    )


class TestHeads:
    @each_form
    @pytest.mark.parametrize(
        ("kind", "base"),
        [
            (Reward, "llama"),
            (Generic, "llama"),
            (transformers.GPT2ForSequenceClassification, "gpt2"),
            (transformers.BertForNextSentencePrediction, "bert"),
            (transformers.RobertaForSequenceClassification, "roberta"),
            (transformers.ModernBertForSequenceClassification, "modernbert"),
        ],
    )
    def test_one_result_for_each_document(self, kind, base, form, kernel_calls):
        (eager, ours), labels = twins(kind, base), torch.tensor([1, 0, 1])
        eager.loss_type = ours.loss_type = (
            "ForSequenceClassification"  # or the class's name decides
        )
        got, want = ours(**packed(form), labels=labels), eager(**padded(ROWS), labels=labels)
        assert_close(got.logits, want.logits)
        assert_close(with_gradients(ours, got), with_gradients(eager, want))
        assert len(kernel_calls.call_args.args[0].q) < 27  # the layers still ran packed

    def test_several_rows_with_pads_and_lora(self):
        settings = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
        eager, ours = (
            torch.manual_seed(0) and peft.get_peft_model(x, settings)
            for x in twins(Reward, "llama")
        )
        a, b, c = ROWS
        ids = torch.tensor([[*a, *b, 0], [*c, *[0] * 8]])
        numbers = torch.tensor([[1] * 9 + [2] * 4 + [0], [1] * 6 + [0] * 8])
        positions = torch.tensor([[*range(9), *range(4), 0], [*range(6), *[0] * 8]])
        for how in ({"attention_mask": numbers}, {"position_ids": positions}):
            assert_close(ours(ids, **how).logits, eager(**padded(ROWS)).logits)

    def test_a_document_of_one_token_that_is_also_the_pad(self):
        (eager, ours), rows = twins(Reward, "llama"), [[5, 6], [0], [7]]
        assert_close(
            ours(**packed(rows=rows)).logits,
            torch.cat([eager(torch.tensor([x])).logits for x in rows]),
        )

    def test_a_head_that_was_replaced_by_one_that_reads_pads(self):
        class Mean(torch.nn.Module):
            def forward(self, hidden):
                return hidden.mean(1)[:, :2]

        eager, ours = twins(transformers.RobertaForSequenceClassification, "roberta")
        eager.classifier = ours.classifier = Mean()
        with pytest.warns(varattn.PerformanceWarning, match="reads the hidden states of pads"):
            assert_close(ours(**packed()).logits, eager(**padded(ROWS)).logits)

    def test_labels_must_match_the_documents(self):
        with pytest.raises(ValueError, match="each of this batch's 3 documents"):
            build(Reward, "llama")(**flattened(ROWS))

    @each_form
    @pytest.mark.parametrize("base", ["bert", "llama"])
    def test_question_answering(self, base, form):
        eager, ours = twins(getattr(transformers, f"{base.title()}ForQuestionAnswering"), base)
        spans = {
            "start_positions": torch.tensor([2, 0, 3]),
            "end_positions": torch.tensor([8, 1, 3]),
        }
        got, want = ours(**packed(form), **spans), eager(**padded(ROWS), **spans)
        assert_close([got.loss, got.start_logits], [want.loss, want.start_logits])

    @each_form
    @pytest.mark.parametrize("base", ["bert", "albert", "roberta"])
    @pytest.mark.parametrize("named", [False, True])
    def test_a_pooler(self, base, form, named):
        eager, ours = twins(getattr(transformers, f"{base.title()}Model"), base)
        got, want = ours(**packed(form), return_dict=named), eager(**padded(ROWS))
        assert_close(got[:2], (want[0][padded(ROWS)["input_ids"] > 0][None], want[1]))

    def test_a_head_over_a_pooler_and_over_tokens(self):
        eager, ours = twins(transformers.BertForPreTraining, "bert")
        got, want = ours(**packed()), eager(**padded(ROWS))
        assert_close(got.seq_relationship_logits, want.seq_relationship_logits)

    def test_what_cannot_be_laid_out_as_rows(self):
        choices = {n: x.expand(1, 2, -1) for n, x in packed().items()}
        with pytest.raises(NotImplementedError, match="multiple choice"):
            build(transformers.BertForMultipleChoice)(**choices)
        model, batch = build(Reward, "llama"), packed()
        with pytest.raises(NotImplementedError, match="in place of inputs_embeds"):
            model(inputs_embeds=model.model.embed_tokens(batch.pop("input_ids")), **batch)
        with pytest.raises(NotImplementedError, match="'mc_logits' has one result"):
            build(transformers.GPT2DoubleHeadsModel, "gpt2")(**packed())

    @each_form
    def test_a_head_of_ones_own_that_gives_one_result_a_row(self, form):
        runs_padded_and_is_refused_packed(build(Scorer, "llama"), form, "one result for")

    def test_one_that_the_test_cannot_run_is_judged_by_its_output(self):
        class Needy(Scorer):
            def forward(self, scale, **kwargs):
                return super().forward(**kwargs)["reward"] * scale

        with pytest.raises(NotImplementedError, match="one result for"):
            build(Needy, "llama")(2, **packed())

    def test_a_classifier_that_calls_its_base_class(self):
        class Own(transformers.LlamaForSequenceClassification):
            def forward(self, *args, **kwargs):
                return super().forward(*args, **kwargs).logits * 2

        eager, ours = twins(Own, "llama")
        ids, positions = packed().values()
        assert_close(ours(ids, position_ids=positions), eager(**padded(ROWS)))

    def test_an_export_does_not_tie_a_rows_length_to_the_models_width(self):
        model = build(transformers.BertModel)
        length = {1: torch.export.Dim("length", max=99)}
        shapes = {"input_ids": length, "attention_mask": length}
        exported = torch.export.export(model, (), padded(ROWS), dynamic_shapes=shapes)
        batch = padded(examples([64, 3, 9]))
        assert_close(exported.module()(**batch).pooler_output, model(**batch).pooler_output)

    def test_one_document_a_row_is_not_packed(self):
        model, ids = build(Reward, "llama"), torch.tensor(examples([5, 5]))
        assert_close(model(ids, cu_seq_lens_q=torch.tensor([0, 5, 10])).logits, model(ids).logits)

    @pytest.mark.parametrize(
        "kind", [transformers.BertModel, transformers.BertForNextSentencePrediction]
    )
    def test_under_compile_they_raise(self, kind):
        model = torch.compile(build(kind), backend="aot_eager", fullgraph=True)
        model(**padded(ROWS), position_ids=torch.arange(9)[None])
        with pytest.raises(RuntimeError, match="one result for each"):
            model(**packed())

    def test_a_name_decides_nothing(self):
        model = build(EachForSequenceClassification, "llama")
        got = model(**packed())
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


def fused_forward(self, input_ids, labels=None, **kwargs):
    """As a library of fused losses has it: the class's own forward never runs."""
    logits = self.lm_head(self.model(input_ids, **kwargs)[0])
    loss = None if labels is None else cross_entropy(logits[0, :-1], labels[0, 1:])
    return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)


class TestLabels:
    @each_form
    @pytest.mark.parametrize(
        "how", ["plain", "lora", "own forward", "compiled", "compiled under lora", "replaced"]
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
        if how == "replaced":
            ours.forward = types.MethodType(fused_forward, ours)
        if how == "compiled":
            ours = torch.compile(ours, backend="eager", fullgraph=True)
        batch = packed(form)
        labels = packed()["input_ids"]
        got = ours(batch.pop("input_ids"), **batch, labels=labels).loss
        assert_close(got, eager(**with_labels(ROWS)).loss)
        assert torch.equal(labels, packed()["input_ids"])

    @pytest.mark.parametrize("kind", ["bert", "whisper"])
    def test_those_that_are_not_shifted_all_count(self, kind):
        family = tiny.MASKED if kind == "bert" else tiny.CAUSAL
        model = tiny.tiny_model(tiny.tiny_config(kind, family), "varattn", family)
        labels = packed()["input_ids"].roll(-1)
        out = model(**packed(), labels=labels)
        assert_close(out.loss, cross_entropy(out.logits[0], labels[0]))

    def test_those_of_embeddings_under_a_forward_of_ones_own_raise(self):
        class Own(transformers.LlamaForCausalLM):
            def forward(self, **kwargs):
                return super().forward(**kwargs)

        model, batch = build(Own, "llama"), packed()
        ids = batch.pop("input_ids")
        with pytest.raises(NotImplementedError, match=r"cannot tell.*label -100"):
            model(**batch, inputs_embeds=model.model.embed_tokens(ids), labels=ids)

    def test_shifted_labels_that_cross_are_not_scored(self):
        (eager, ours), batch = pair("llama"), flattened(ROWS)
        crossing = torch.nn.functional.pad(batch["input_ids"], (-1, 1), value=-100)
        assert_close(ours(**batch, shift_labels=crossing).loss, eager(**with_labels(ROWS)).loss)
        ends = crossing.masked_fill(batch["position_ids"].roll(-1) == 0, 0)  # an end token is meant
        got = ours(**batch, shift_labels=ends)
        assert_close(got.loss, cross_entropy(got.logits[0], ends[0]))

    def test_a_forward_of_ones_own_whose_labels_come_shifted(self):
        class Own(transformers.LlamaForCausalLM):
            def forward(self, input_ids, position_ids=None, labels=None):
                logits = self.lm_head(self.model(input_ids, position_ids=position_ids)[0])
                return logits if labels is None else cross_entropy(logits[0], labels[0])

        labels = torch.nn.functional.pad(packed()["input_ids"], (-1, 1), value=-100)
        want = build(transformers.LlamaForCausalLM, "llama", "eager")(**with_labels(ROWS)).loss
        assert_close(build(Own, "llama")(**packed(), labels=labels), want)

    @pytest.mark.parametrize("ignored", [-100, -1])
    def test_a_count_of_labels_must_leave_them_out(self, ignored):
        (eager, ours), batch = pair("llama"), packed() | {"ignore_index": ignored}
        batch["labels"], want = batch["input_ids"], eager(**with_labels(ROWS)).loss
        assert_close(ours(**batch, num_items_in_batch=16).loss, want)
        for count in (18, 19, torch.tensor(40)):
            with pytest.raises(ValueError, match=r"num_items_in_batch counts those.*label -100"):
                ours(**batch, num_items_in_batch=count)
        batch["labels"] = batch["labels"].masked_fill(batch["position_ids"] == 0, ignored)
        assert_close(ours(**batch, num_items_in_batch=32).loss, want / 2)


class TestRoberta:
    @each_form
    @pytest.mark.parametrize("rows", [ROWS, ROWS[:1], [[5, 0, 6, 7], [8, 9, 0, 4]]])
    def test_each_document_counts_from_after_the_pad(self, form, rows):
        eager, ours = twins(transformers.RobertaForMaskedLM, "roberta")
        assert_close(ours(**packed(form, rows)).logits[0], batches.one_by_one(eager, rows))

    def test_its_own_positions_and_a_padded_batchs_are_kept(self):
        (eager, ours), batch = twins(transformers.RobertaForMaskedLM, "roberta"), packed()
        batch["position_ids"] += 1
        assert_close(ours(**batch).logits[0], batches.one_by_one(eager, ROWS))
        batch = padded(ROWS) | {"position_ids": torch.arange(9)[None]}
        assert_close(ours(**batch).logits, eager(**batch).logits)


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
        with model.disable_adapter():
            model(**packed(form))
        runs_padded_and_is_refused_packed(model, form, "activated LoRA")

    @each_form
    @each_order
    @pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
    def test_prompt_learning(self, form, order, kind):
        model = self.adapted(kind(task_type="CAUSAL_LM", num_virtual_tokens=3), order)
        model(**padded(ROWS))
        with pytest.raises(NotImplementedError, match=r"prompt tuning.*Pad instead"):
            model(**packed(form))

    def test_an_adapter_that_a_call_names(self):
        model = self.adapted(peft.LoraConfig(task_type="CAUSAL_LM"), "chosen first")
        model.add_adapter("a", peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5]))
        model.eval()(**packed())
        with pytest.raises(NotImplementedError, match="activated LoRA"):
            model(**packed(), adapter_names=["a"])

    def test_a_method_that_is_not_known(self):
        model = self.adapted(peft.LilyConfig(target_modules=["v_proj"]), "chosen first")
        runs_padded_and_is_refused_packed(model, "position_ids", "LILY")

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


@each_form
def test_neftune_has_the_padded_batchs_noise(form):
    model = pair("llama")[1].train()
    activate_neftune(model, 5)
    clean = model.model.embed_tokens.weight[packed()["input_ids"]]
    noise = model(**packed(form), output_hidden_states=True).hidden_states[0] - clean
    assert noise.abs().max().item() == pytest.approx(5 / (9 * 48) ** 0.5, rel=0.01)
    assert model.model.embed_tokens.neftune_noise_alpha == 5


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
    batch = {
        name: torch.nn.functional.pad(x, (0, 30)) for name, x in packed("attention_mask").items()
    }
    assert_close(ours(**batch).logits[0, :19], batches.one_by_one(eager, ROWS))
    for rows in (ROWS, [ROWS[1], *examples([10])]):  # the first has no document past the threshold
        want = eager(**padded(rows)).logits[padded(rows)["input_ids"] > 0]
        assert_close(ours(**packed(form, rows)).logits[0], want)


def test_a_step_from_a_packed_batchs_cache_raises():
    model, token = pair("llama")[1], torch.tensor([[5]])
    cache = model(**packed()).past_key_values
    for _ in range(2):
        with pytest.raises(NotImplementedError, match=r"holds several documents.*one prompt a row"):
            model(token, past_key_values=cache)
    cache = model(**packed(rows=ROWS[:1])).past_key_values
    assert model(token, past_key_values=cache).logits.shape == (1, 1, 64)
    with pytest.raises(NotImplementedError, match="one prompt a row"):
        model(**packed(), logits_to_keep=1)


@pytest.mark.parametrize("form", ["position_ids", "attention_mask"])
@pytest.mark.parametrize("how", [{}, {"cache_implementation": "static"}, {"use_cache": False}])
def test_so_does_generate_on_a_packed_row(form, how):
    (eager, ours), holed = pair("qwen2"), padded(ROWS, "left")
    holed["attention_mask"][0, 3:5] = 0
    assert torch.equal(*(x.generate(**holed, max_new_tokens=2, **how) for x in (ours, eager)))
    with pytest.raises(NotImplementedError, match="one prompt a row"):
        ours.generate(**packed(form), max_new_tokens=1, **how)


def test_another_model_takes_a_packed_batch_in_the_middle_of_generate():
    (eager, scorer), scores = pair("llama"), []

    def processor(ids, logits):
        scores.append(scorer(**packed()).logits[0])
        return logits

    pair("llama")[1].generate(
        torch.tensor(ROWS[:1]), logits_processor=[processor], max_new_tokens=1
    )
    assert_close(scores, [batches.one_by_one(eager, ROWS)])


def test_context_parallel_is_refused():
    model, ids = pair("llama")[1], torch.tensor(examples([8]))
    with (
        one_process() as mesh,
        context_parallel(mesh, buffers=[ids], buffer_seq_dims=[1]),
        pytest.raises(NotImplementedError, match=r'context_parallel.*"sdpa"'),
    ):
        model(ids)
