"""Trainer, TRL and PEFT, with their own collators and packers, against padded training."""

import datasets
import peft
import pytest
import torch
import transformers
import trl

import varattn
from tests.models import (
    assert_close,
    examples,
    exercises,
    flattened,
    gradients,
    padded,
    save_with_tokenizer,
    tiny,
    with_labels,
)

SETTINGS = {
    **{"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "max_steps": 4},
    **{"optim": "sgd", "learning_rate": 0.2, "logging_steps": 1, "bf16": False, "use_cpu": True},
    **{"report_to": "none", "save_strategy": "no", "disable_tqdm": True},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("model"))


def load(folder, attention):
    if attention == "autopack":
        return varattn.autopack(load(folder, "sdpa"))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention)


def outcome(trainer):
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    figures = torch.tensor([*losses, trainer.evaluate()["eval_loss"]])
    return {"losses": figures, **trainer.model.state_dict()}


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)


def with_trainer(folder, attention, collator, **settings):
    rows = examples([3, 25, 9, 14, 2, 30, 7, 11] * 2)
    data = datasets.Dataset.from_list([{"input_ids": x, "labels": [-100, *x[1:]]} for x in rows])
    arguments = transformers.TrainingArguments(f"{folder}/out", **SETTINGS, **settings)
    model = load(folder, attention)
    return outcome(transformers.Trainer(model, arguments, collator, data, data))


def padding(folder, side="right", **how):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side=side)
    return transformers.DataCollatorForSeq2Seq(tokenizer, **how)


@pytest.mark.parametrize("boundaries", [False, True])
def test_trainer_with_flattening(folder, boundaries):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=boundaries)
    how = {"gradient_accumulation_steps": 2, "gradient_checkpointing": boundaries}
    got, want = (
        with_trainer(folder, *arm, **how)
        for arm in (("varattn", collator), ("eager", padding(folder)))
    )
    assert_same(got, want)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("form", ["longest", "max_length", "grouped"])
def test_trainer_with_padding(folder, side, form, kernel_calls):
    how = {"padding": "max_length", "max_length": 40} if form == "max_length" else {}
    settings = {"train_sampling_strategy": "group_by_length"} if form == "grouped" else {}
    got = with_trainer(folder, "varattn", padding(folder, side, **how), **settings)
    assert_same(got, with_trainer(folder, "eager", padding(folder), **settings))
    if form == "max_length":  # the last four batches are the evaluation's, of 202 real tokens
        calls = [call.args[0] for call in kernel_calls.call_args_list[-8::2]]
        assert sum(call.used_k.sum() for call in calls) == 202


def sft(folder, attention, **settings):
    data = datasets.Dataset.from_list(exercises(24))
    arguments = trl.SFTConfig(f"{folder}/out", **SETTINGS, **settings)
    return trl.SFTTrainer(load(folder, attention), arguments, None, data, data)


def unpacked(trainer):
    """The same trainer, but each of its batches is cut at its position ids and padded."""
    collate = trainer.data_collator

    def collate_and_unpack(features):
        batch = collate(features)
        if "position_ids" not in batch:
            return batch
        starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()[1:]
        ids, labels = (batch[x].flatten().tensor_split(starts) for x in ("input_ids", "labels"))
        fills = {"input_ids": (ids, 0), "labels": (labels, -100)}
        fills["attention_mask"] = ([torch.ones_like(x) for x in ids], 0)
        return {n: torch.nn.utils.rnn.pad_sequence(x, True, fill) for n, (x, fill) in fills.items()}

    trainer.data_collator = collate_and_unpack
    return trainer


@pytest.mark.parametrize("completion_only", [False, True])
def test_sft_without_padding(folder, completion_only, kernel_calls):
    how = {"completion_only_loss": completion_only, "max_length": None}
    got = outcome(sft(folder, "varattn", padding_free=True, **how))
    assert kernel_calls.call_args.args[0].used_k is None
    assert_same(got, outcome(sft(folder, "sdpa", **how)))


@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
@pytest.mark.parametrize("eval_packing", [False, True])
def test_sft_with_packing(folder, strategy, eval_packing):
    how = {"packing": True, "packing_strategy": strategy, "eval_packing": eval_packing}
    how |= {"max_length": 64, "pad_to_multiple_of": 16}
    want = outcome(unpacked(sft(folder, "eager", **how)))
    assert_same(outcome(sft(folder, "varattn", **how)), want)


@pytest.mark.parametrize("own_loss", ["smoothed", "function"])
def test_a_loss_that_trainer_works_out_itself(folder, own_loss):
    def function(outputs, labels, num_items_in_batch=None):
        logits = outputs.logits[:, :-1].flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten())

    def loss(model, batch, **how):
        smoothing = {"label_smoothing_factor": 0.1 * (own_loss == "smoothed")}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **smoothing)
        chosen = function if own_loss == "function" else None
        trainer = transformers.Trainer(model, arguments, compute_loss_func=chosen)
        return trainer.compute_loss(model, dict(batch), **how)

    rows, sdpa = examples([9, 4, 6]), tiny("llama", "sdpa")
    ours, packed = varattn.autopack(tiny("llama")), flattened(rows)
    for side in ("left", "right"):  # every pad is scored too
        batch = padded(rows, side) | {"labels": padded(rows, side)["input_ids"]}
        batch["labels"][2, batch["attention_mask"][2] == 0] = -100
        assert_close(loss(ours, batch), loss(sdpa, batch))
    assert varattn.stats(ours).tokens < varattn.stats(ours).slots
    packed["labels"] = packed["input_ids"]
    assert_close(loss(ours, packed), loss(sdpa, with_labels(rows)))
    with pytest.raises(ValueError, match="num_items_in_batch counts those"):
        loss(ours, packed, num_items_in_batch=18)


def test_control_documents_that_leak_change_the_outcome(folder):
    collator = transformers.DataCollatorWithFlattening(return_position_ids=False)
    leaky, want = (with_trainer(folder, "eager", x) for x in (collator, padding(folder)))
    with pytest.raises(AssertionError):
        assert_same(leaky["losses"], want["losses"])


@pytest.mark.parametrize("method", ["lora", "prefix"])
def test_peft(models, method):
    how = {"task_type": "CAUSAL_LM"}
    if method == "lora":
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **how)
    else:
        config = peft.PrefixTuningConfig(num_virtual_tokens=3, **how)
    eager, ours = (torch.manual_seed(0) and peft.get_peft_model(x, config) for x in models)
    rows = examples([9, 20, 3])
    want = gradients(eager, with_labels(rows))
    assert any(x is not None and x.any() for x in want.values())
    torch.testing.assert_close(gradients(ours, with_labels(rows)), want)
    if method == "lora":
        torch.testing.assert_close(gradients(ours, flattened(rows)), want)
    else:
        with pytest.raises(NotImplementedError, match="cached prefix"):
            ours(**flattened(rows))


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_prompt_tuning_on_a_packed_batch_is_refused(models):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.raises(NotImplementedError, match="prompt tuning"):
        peft.get_peft_model(models[1], config)(
            **flattened(examples([9, 4]), return_flash_attn_kwargs=True)
        )


@pytest.mark.filterwarnings("error:varattn")
class TestAutopack:
    @pytest.mark.parametrize("side", ["left", "right"])
    def test_trainer(self, folder, side, kernel_calls):
        how = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}
        got = with_trainer(folder, "autopack", padding(folder, side), **how)
        assert_same(got, with_trainer(folder, "sdpa", padding(folder, side), **how))
        tokens = sum(len(call.args[0].q) for call in kernel_calls.call_args_list[-8::2])
        assert tokens == 202 + 12 * (
            side == "left"
        )  # twelve rows have a pad before their first token

    def test_sft(self, folder):
        assert_same(*(outcome(sft(folder, name, max_length=None)) for name in ("autopack", "sdpa")))

    @pytest.mark.parametrize("lora", [False, True])
    @pytest.mark.parametrize("job", ["dpo", "grpo"])
    def test_trl_shares_prompts(self, folder, job, lora, kernel_calls):
        def run(name):
            torch.manual_seed(0)
            adapters = peft.LoraConfig(target_modules="all-linear") if lora else None
            trainer = {"dpo": dpo, "grpo": grpo}[job](folder, name, adapters)
            trainer.train()
            logs = [x for x in trainer.state.log_history if "loss" in x]
            figures = [[x["loss"], x["grad_norm"], x["entropy"]] for x in logs]
            return {"figures": torch.tensor(figures), **trainer.model.state_dict()}

        got, want = run("autopack"), run("sdpa")
        assert_same(got, want)
        assert want["figures"][:, 1].min() > 0.01
        calls = [call.args[0] for call in kernel_calls.call_args_list]
        shared = [x for x in calls if x.parents is not None and x.parents.tolist().count(0) > 1]
        # Two layers and four steps, each with the reference and a forward that is run again.
        assert len(shared) == 2 * 4 * 3


def long_prompts():
    return [{**x, "prompt": "what is the sum of " + x["prompt"]} for x in exercises(16)]


def dpo(folder, attention, adapters):
    rows = [
        {"prompt": x["prompt"], "chosen": x["completion"], "rejected": "no"} for x in long_prompts()
    ]
    reference = None if adapters else load(folder, attention)
    arguments, data = trl.DPOConfig(f"{folder}/out", **SETTINGS), datasets.Dataset.from_list(rows)
    return trl.DPOTrainer(
        load(folder, attention), reference, arguments, train_dataset=data, peft_config=adapters
    )


def grpo(folder, attention, adapters):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    how = {"num_generations": 4, "max_completion_length": 6, "beta": 0.1}
    arguments = trl.GRPOConfig(f"{folder}/out", **SETTINGS, **how)
    data = datasets.Dataset.from_list(long_prompts()).select_columns("prompt")
    trainer = trl.GRPOTrainer(
        load(folder, attention), reward, arguments, data, peft_config=adapters
    )
    if trainer.ref_model is not None and attention == "autopack":
        varattn.autopack(trainer.ref_model)
    return trainer
