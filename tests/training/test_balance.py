"""`balance` on one process: the run is the same, and what would change it raises."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
import trl

import varattn
from tests import models
from tests.hf.agreement import eager
from tests.training import runs
from varattn.training import backward, losses

pytestmark = pytest.mark.filterwarnings("error:varattn", "error::varattn.PerformanceWarning")
RUNS = {
    "padded": runs.plain,
    "lora, checkpointed": partial(runs.plain, lora=True, gradient_checkpointing=True),
    "flattened": runs.flattened,
    "left pads": runs.left_padded,
    "streamed": runs.streamed,
    "no accumulation": partial(runs.plain, gradient_accumulation_steps=1),
    "smoothed": partial(runs.plain, label_smoothing_factor=0.1),
    "a hybrid": lambda: runs.plain(eager("lfm2")),
    "own attention": lambda: runs.plain(eager("bloom")),
    "uncounted": runs.uncounted,
    "uncounted, smoothed": partial(runs.uncounted, label_smoothing_factor=0.1),
    "uncounted, flattened": partial(runs.uncounted, runs.flattened),
    "masked": runs.masked,
    "classifier": runs.classifier,
    "decoder as a classifier": lambda: torch.manual_seed(0) and runs.classifier(decoder=True),
    "regression": partial(runs.classifier, lambda n: n / 9, 1),
    "t5": runs.t5,
    "sft": runs.sft,
    "sft, lora, dft": partial(runs.sft, lora=True, loss_type="dft"),
    "sft, padding-free": partial(runs.sft, padding_free=True, max_length=None),
    "sft, packing": partial(runs.sft, packing=True, max_length=64, pad_to_multiple_of=16),
    "sft, uncounted": partial(runs.uncounted, runs.sft),
    "sft, uncounted, dft": partial(runs.uncounted, runs.sft, loss_type="dft"),
    "dpo": runs.dpo,
    "dpo, lora, two losses": partial(runs.dpo, lora=True, loss_type=["hinge", "sigmoid_norm"]),
    "dpo, precomputed": partial(runs.dpo, precompute_ref_log_probs=True, use_weighting=True),
    "grpo": runs.grpo,
    "grpo, by row, lora": partial(runs.grpo, lora=True, loss_type="grpo"),
    "grpo, reused": partial(runs.grpo, steps_per_generation=6, num_iterations=2),
    "grpo, two generations": partial(
        runs.grpo, gradient_accumulation_steps=6, steps_per_generation=3, loss_type="dr_grpo"
    ),
}


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(models, "DEVICE", "cpu")


@pytest.fixture
def steps():
    """The passes of each step."""
    found, run = [], backward.run
    with mock.patch.object(backward, "run", lambda *x, **y: found.append(x[2]) or run(*x, **y)):
        yield found


@pytest.mark.parametrize("name", RUNS)
def test_the_run_is_the_same(name, steps):
    runs.assert_unchanged(RUNS[name])
    assert len(steps) == 10


@pytest.mark.parametrize("name", ["padded", "flattened", "masked", "t5", "dpo", "grpo"])
@pytest.mark.parametrize("max_tokens", [1, 10_000])
def test_with_a_pass_for_each_example_or_one_for_all(name, max_tokens, steps):
    runs.assert_unchanged(partial(RUNS[name], max_steps=3), max_tokens)
    assert [len(x) for x in steps] == [6 if max_tokens == 1 else 1] * 3


def test_control_passes_that_weigh_alike_change_the_run():
    with mock.patch.object(losses.Loss, "count", return_value=1), pytest.raises(AssertionError):
        runs.assert_unchanged(runs.dpo, 10_000)


def test_a_loss_whose_micro_batches_cannot_be_mixed_says_so():
    with pytest.warns(varattn.PerformanceWarning, match="bnpo"):
        runs.assert_unchanged(partial(runs.grpo, loss_type="bnpo"), 50)


def test_every_loss_of_trl_that_it_takes():
    from varattn.training import trainers

    how = {"max_steps": 2, "label_smoothing": 0.1, "learning_rate": 0.01}
    runs.assert_unchanged(partial(runs.dpo, loss_type=list(trainers.DPO_OVER_PAIRS), **how), 150)
    for kind in trainers.GRPO_OVER_ROWS + trainers.GRPO_OVER_THE_STEP:
        runs.assert_unchanged(partial(runs.grpo, loss_type=kind, max_steps=2), 80)


def test_a_resumed_run(tmp_path):
    how = {"save_strategy": "steps", "save_steps": 4, "output_dir": tmp_path}
    want = runs.outcome(runs.plain(**how))
    for step in (4, 8):
        checkpoint = str(tmp_path / f"checkpoint-{step}")
        got = runs.outcome(varattn.balance(runs.plain()), resume_from_checkpoint=checkpoint)
        runs.assert_same(got, want)


def test_mixed_precision_and_evaluation():
    def build():
        trainer = runs.plain(bf16=True, max_steps=4)
        trainer.eval_dataset = runs.rows(8)
        return trainer

    theirs, ours = build(), varattn.balance(build())
    torch.testing.assert_close(runs.outcome(ours), runs.outcome(theirs), rtol=0.03, atol=0.01)
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"], 0.01)
    assert ours.predict(runs.rows(2)).predictions.shape[-1] == models.VOCABULARY


def test_trls_metrics_are_means_over_the_step():
    logs = []
    for trainer in (runs.dpo(max_steps=3), varattn.balance(runs.dpo(max_steps=3), max_tokens=150)):
        runs.outcome(trainer)
        logs.append(trainer.state.log_history[2])
    assert logs[0].keys() == logs[1].keys()
    for name in ("rewards/accuracies", "rewards/margins", "logps/chosen"):
        assert logs[1][name] == pytest.approx(logs[0][name], abs=1e-4)


def tokens_of(batch):
    return int(batch["attention_mask"].sum())


def drawn(trainer):
    """A list that gets the micro-batches of each step."""
    found, draw = [], trainer.get_batch_samples
    trainer.get_batch_samples = lambda *x: (y := draw(*x), found.append(y[0]))[0]
    return found


def test_the_default_budget_is_the_largest_micro_batch(steps):
    trainer = varattn.balance(runs.plain(varattn.autopack(runs.llama())))
    micro_batches = drawn(trainer)
    runs.outcome(trainer)
    for passes, theirs in zip(steps, micro_batches, strict=True):
        assert max(tokens_of(x.batch) for x in passes) <= max(map(tokens_of, theirs))
    assert sum(map(len, steps)) < sum(map(len, micro_batches))
    assert varattn.stats(trainer.model).passes == sum(map(len, steps))


@pytest.mark.parametrize("name", ["smoothed", "masked", "classifier", "own attention"])
def test_where_pads_take_memory_they_count(name, steps):
    trainer = varattn.balance(RUNS[name]())
    micro_batches = drawn(trainer)
    runs.outcome(trainer)
    for passes, theirs in zip(steps, micro_batches, strict=True):
        slots = max(x["input_ids"].numel() for x in theirs)
        assert max(x.batch["input_ids"].numel() for x in passes) <= slots


class Largest(torch.utils._python_dispatch.TorchDispatchMode):
    """Of the hidden states and logits."""

    size = 0

    def __torch_dispatch__(self, function, types, args, kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and result.shape[-1:] in ((48,), (models.VOCABULARY,)):
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("build", [runs.plain, runs.sft])
def test_one_long_row_and_many_short_build_nothing_padded(build):
    data = [{"input_ids": x, "labels": x} for x in models.examples([400] + [3] * 63)]
    trainer = build(per_device_train_batch_size=64, max_steps=1)
    trainer.train_dataset = data
    with Largest() as largest:
        runs.outcome(varattn.balance(trainer, max_tokens=600))
    assert varattn.stats(trainer.model).passes == 1
    assert 400 * 48 < largest.size < 64 * 400 * 48 / 4


def test_each_pass_offloads_its_activations_afresh(steps):
    """TRL's offloading needs a GPU."""
    trainer = runs.sft(max_steps=1)
    offloading = trainer.maybe_activation_offload_context = mock.MagicMock()
    offloading.__exit__.return_value = False
    runs.outcome(varattn.balance(trainer, max_tokens=1))
    assert offloading.__enter__.call_count == 3 + len(steps[0])  # and each micro-batch


def test_a_hook_that_comes_later_still_gets_its_logits():
    class Watch(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            model.register_forward_hook(lambda *x: rows.append(len(x[2].logits)))

    trainer, rows = varattn.balance(runs.plain(max_steps=2)), []
    trainer.add_callback(Watch)
    with pytest.warns(varattn.PerformanceWarning, match="without balancing it: the hook"):
        runs.outcome(trainer)
    assert rows == [2, 2, 2]


def test_pads_that_have_labels_count(steps):
    data = [x + [0] * (32 - len(x)) for x in models.examples([5, 9, 3] * 2)]
    data = [{"input_ids": x, "labels": x, "attention_mask": [1] * 3 + [0] * 29} for x in data]
    runs.assert_unchanged(partial(runs.plain, data=data, max_steps=1))
    assert [len(x.batch["input_ids"]) for x in steps[0]] == [2, 2, 2]


@pytest.mark.parametrize("kind", ["lfm2", "hooked"])
def test_a_prompt_that_each_row_computes_counts_for_each(kind, steps):
    model = eager("lfm2") if kind == "lfm2" else runs.llama()
    if kind == "hooked":
        model.get_input_embeddings().register_forward_hook(lambda *_: None)
    data = [{"prompt": "what is the sum " * 4}] * 2
    how = {"num_generations": 6, "beta": 0, "max_steps": 1}
    runs.outcome(varattn.balance(runs.grpo(model=model, data=data, **how)))
    assert max(len(x.batch["prompt_ids"]) for x in steps[0]) == 2


def test_grpo_computes_each_prompt_once(steps):
    data = [{"prompt": f"{n} " + x["prompt"] * 2} for n, x in enumerate(runs.prompts())]
    how = {"num_generations": 8, "per_device_train_batch_size": 8, "beta": 0, "max_steps": 2}
    trainer = runs.grpo(data=data, gradient_accumulation_steps=4, **how)
    varattn.balance(trainer).add_callback(transformers.PrinterCallback)
    varattn.autopack(trainer.model)
    computed, run = [], backward.run

    def counted(*arguments):
        varattn.stats(trainer.model, reset=True)
        return (run(*arguments), computed.append(varattn.stats(trainer.model).tokens))[0]

    with mock.patch.object(backward, "run", counted):
        runs.outcome(trainer)
    for passes, tokens in zip(steps, computed, strict=True):
        batches = [x.batch for x in passes]
        prompts = {tuple(y[y > 0].tolist()) for x in batches for y in x["prompt_ids"]}
        distinct = sum(map(len, prompts)) + sum(int(x["completion_mask"].sum()) for x in batches)
        assert len(prompts) == 4
        assert tokens <= 1.2 * distinct


def test_a_pass_does_not_spend_a_long_prompts_room_on_labels(steps):
    """TRL's head takes memory for each label, so the long example's micro-batch is a small one."""
    long, *short = models.examples([90] + [15] * 5)
    trainer = runs.sft(per_device_train_batch_size=1, gradient_accumulation_steps=6, max_steps=1)
    trainer.train_dataset = [{"input_ids": long, "labels": [-100] * 89 + long[-1:]}]
    trainer.train_dataset += [{"input_ids": x, "labels": x} for x in short]
    runs.outcome(varattn.balance(trainer))
    assert sorted(len(x.batch["labels"]) for x in steps[0]) == [1, 1, 2, 2]


def test_it_packs_the_reference_model_and_leaves_a_flattened_one_alone():
    trainer = runs.dpo(max_steps=1)
    assert varattn.balance(trainer) is trainer
    runs.outcome(varattn.balance(trainer))  # a second call changes nothing
    assert varattn.stats(trainer.ref_model).passes == varattn.stats(trainer.model).passes > 0
    runs.outcome(trainer := varattn.balance(runs.flattened(max_steps=1)))
    assert varattn.stats(trainer.model).passes == 0


def test_a_run_that_was_interrupted_leaves_nothing_behind():
    class Stop(transformers.TrainerCallback):
        def on_substep_end(self, *_, **__):
            raise KeyboardInterrupt

    trainer = varattn.balance(runs.plain())
    trainer.add_callback(Stop)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.remove_callback(Stop)
    runs.assert_same(runs.outcome(trainer), runs.outcome(runs.plain()))


class OwnLoss(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) ** 2


class OwnForward(transformers.LlamaForCausalLM):
    def forward(self, **kwargs):
        return super().forward(**kwargs)


def changed(change, build=runs.plain):
    trainer = build(max_steps=2)
    change(trainer)
    return trainer


def with_a_collator(change):
    collate = transformers.DataCollatorForSeq2Seq(runs.tokenizer())
    return runs.plain(collator=lambda rows: change(dict(collate(rows))))


def reward_trainer():
    data = runs.dpo().train_dataset.select_columns(["prompt", "chosen", "rejected"])
    return trl.RewardTrainer(runs.saved(), trl.RewardConfig(**runs.SETTINGS), train_dataset=data)


DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
REFUSED = {
    "compute_loss of its own": partial(runs.plain, kind=OwnLoss),
    "RewardTrainer has a": reward_trainer,
    "compute_loss_func": partial(changed, lambda x: setattr(x, "compute_loss_func", print)),
    "loss_function": partial(changed, lambda x: setattr(x.model, "loss_function", lambda: 0)),
    "OwnForward.forward": lambda: runs.plain(OwnForward.from_pretrained(runs.saved())),
    "may mix examples": partial(
        changed, lambda x: setattr(x.model.model.norm, "forward", lambda y: y - y.mean())
    ),
    "the hook": partial(changed, lambda x: x.model.model.norm.register_forward_hook(print)),
    "hook builtins": partial(changed, lambda x: x.model.register_forward_hook(print)),
    "label_smoother of your own": partial(changed, lambda x: setattr(x, "label_smoother", print)),
    "pad_token_id": partial(
        changed, lambda x: setattr(x.model.config, "pad_token_id", None), runs.classifier
    ),
    "see each other": lambda: runs.plain(collator=transformers.DataCollatorWithFlattening()),
    "call varattn.autopack": lambda: runs.plain(
        collator=lambda rows: transformers.DataCollatorWithFlattening()(rows)
    ),
    "longest row": lambda: runs.grpo(
        model=models.tiny("llama", rope_parameters=DYNAMIC, max_position_embeddings=20), beta=0
    ),
    "NEFTune": partial(runs.plain, neftune_noise_alpha=5),
    "auxiliary loss": lambda: runs.plain(eager("mixtral", output_router_logits=True)),
    "adds a term": lambda: runs.plain(eager("bamba", z_loss_coefficient=1e-3)),
    "RoPE depends on": lambda: runs.plain(
        models.tiny("llama", rope_parameters=DYNAMIC, max_position_embeddings=4)
    ),
    "not a language model": lambda: runs.plain(runs.bert(transformers.BertForQuestionAnswering)),
    "'aot' is not a mean": partial(runs.dpo, loss_type=["sigmoid", "aot"]),
    "'sft' is not a mean": partial(runs.dpo, loss_type="sft"),
    "top_entropy_quantile": partial(runs.grpo, top_entropy_quantile=0.5),
    "entropy bonus": partial(runs.grpo, entropy_coef=0.1),
    "DataParallel": partial(changed, lambda x: setattr(x.args, "_n_gpu", 2)),
    "batch's pixel_values": partial(with_a_collator, lambda x: x | {"pixel_values": x["labels"]}),
    "needs labels": partial(with_a_collator, lambda x: x | {"labels": None}),
    "first token has a label": lambda: runs.plain(
        models.tiny("llama", "varattn"), transformers.DataCollatorWithFlattening(separator_id=1)
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_exact_raises_before_the_first_step(cause):
    trainer = REFUSED[cause]()
    before = copy.deepcopy(trainer.model.state_dict())
    with pytest.raises(NotImplementedError, match=f"cannot keep this run's gradient.*{cause}"):
        varattn.balance(trainer).train()
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)


def test_a_change_after_the_call_is_seen():
    trainer = varattn.balance(runs.plain())
    trainer.compute_loss_func = print
    with pytest.raises(NotImplementedError, match="compute_loss_func"):
        trainer.train()


def test_a_later_step_that_cannot_be_dealt_runs_as_it_came():
    def build():
        widths = iter(range(100))
        odd = {"cache_position": torch.arange(2)}
        return with_a_collator(lambda x: x | odd if next(widths) == 10 else x)

    with pytest.warns(varattn.PerformanceWarning, match="without balancing it: .*cache_position"):
        runs.assert_unchanged(build)


def test_bad_arguments():
    with pytest.raises(TypeError, match="trainer is a LlamaForCausalLM"):
        varattn.balance(runs.llama())
    for value, error in ((0, ValueError), (2.5, TypeError), (True, TypeError)):
        with pytest.raises(error, match="max_tokens"):
            varattn.balance(runs.plain(), max_tokens=value)
