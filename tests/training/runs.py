"""Small training runs, each of which is compared with and without `balance`."""

import functools
import random
import tempfile

import datasets
import peft
import torch
import transformers
import trl

import varattn
from tests import models
from tests.hf.agreement import eager
from tools.model_matrix import tiny

FOLDER = tempfile.TemporaryDirectory()
SETTINGS = {
    **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "max_steps": 10},
    **{"optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "bf16": False, "use_cpu": True},
    **{"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "max_grad_norm": 0},
    **{"output_dir": FOLDER.name, "gradient_checkpointing": False},
}
COUNT = 41  # so that an epoch ends with a short step, and that with a short micro-batch


@functools.cache
def saved():
    path = models.save_with_tokenizer(f"{FOLDER.name}/llama")
    if torch.distributed.is_initialized():
        torch.distributed.barrier()  # only the first rank writes the weights
    return path


def tokenizer(side="right"):
    return transformers.AutoTokenizer.from_pretrained(saved(), padding_side=side)


def llama():
    return transformers.AutoModelForCausalLM.from_pretrained(saved())


def rows(count=COUNT):
    """Of heavy-tailed length. Some have no label, and most have a prompt that has none."""
    rng = random.Random(0)
    lengths = [min(2 + int(rng.lognormvariate(2, 1)), 60) for _ in range(count)]
    found = [(x, rng.randrange(1, len(x))) for x in models.examples(lengths)]
    return [
        {"input_ids": x, "labels": [-100] * prompt + x[prompt:], "attention_mask": [1] * len(x)}
        for x, prompt in found
    ]


def with_lora(model, lora):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config) if lora else model


def plain(model=None, collator=None, data=None, lora=False, kind=transformers.Trainer, **settings):
    arguments = transformers.TrainingArguments(**SETTINGS | settings)
    collator = collator or transformers.DataCollatorForSeq2Seq(tokenizer())
    return kind(with_lora(model or llama(), lora), arguments, collator, data or rows())


def flattened(model=None, **how):
    model = model or llama()
    model.set_attn_implementation("varattn")
    collator = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    return plain(model, collator, **how)


def left_padded(**how):
    """GPT-2's positions are absolute, so its rows must keep their left pads."""
    collator = transformers.DataCollatorForSeq2Seq(tokenizer("left"))
    return plain(eager("gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0), collator, **how)


def uncounted(build=plain, **how):
    """Its loss is a mean for each micro-batch."""
    trainer = build(**how)
    trainer.model_accepts_loss_kwargs = False
    return trainer


def streamed(dispatches=False, **how):
    """If it `dispatches`, one rank reads for all, and so every batch must have one width."""
    data = datasets.Dataset.from_list(rows(36)).to_iterable_dataset()
    padding = {"padding": "max_length", "max_length": 60} if dispatches else {}
    collator = transformers.DataCollatorForSeq2Seq(tokenizer(), **padding)
    return plain(None, collator, data, accelerator_config={"dispatch_batches": dispatches}, **how)


def bert(kind, **changes):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(
        vocab_size=models.VOCABULARY, num_hidden_layers=1, **sizes, **rates, **changes
    )
    torch.manual_seed(0)
    return kind(config)


def masked(**how):
    """BERT takes num_items_in_batch, and ignores it."""
    return plain(bert(transformers.BertForMaskedLM), **how)


def classifier(label=lambda n: n % 3, labels=3, decoder=False, **how):
    model = bert(transformers.BertForSequenceClassification, num_labels=labels)
    if decoder:
        model = transformers.LlamaForSequenceClassification.from_pretrained(saved(), num_labels=3)
    data = [{"input_ids": x["input_ids"], "labels": label(len(x["input_ids"]))} for x in rows()]
    return plain(model, transformers.DataCollatorWithPadding(tokenizer()), data, **how)


def t5(**how):
    model, data = eager("t5", tiny.SEQ2SEQ, dropout_rate=0.0), rows()
    data = [x | {"labels": y["input_ids"][:9]} for x, y in zip(data, data[::-1], strict=True)]
    collator = transformers.DataCollatorForSeq2Seq(tokenizer(), model)
    return plain(model, collator, data, learning_rate=0.01, **how)


def prompts():
    return [{**x, "prompt": "what is the sum of " + x["prompt"]} for x in models.exercises(COUNT)]


def sft(lora=False, **settings):
    model, data = with_lora(llama(), lora), datasets.Dataset.from_list(prompts())
    if settings.get("padding_free") or settings.get("packing"):
        model.set_attn_implementation("varattn")
    return trl.SFTTrainer(model, trl.SFTConfig(**SETTINGS | settings), train_dataset=data)


def dpo(lora=False, **settings):
    pairs = [
        {"prompt": x["prompt"], "chosen": x["completion"], "rejected": "no" * (1 + n % 7)}
        for n, x in enumerate(prompts())
    ]
    arguments, data = trl.DPOConfig(**SETTINGS | settings), datasets.Dataset.from_list(pairs)
    return trl.DPOTrainer(with_lora(llama(), lora), None, arguments, train_dataset=data)


def grpo(lora=False, data=None, model=None, **settings):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    # The end token is made likely, so that completions are of uneven length.
    how = {"num_generations": 3, "max_completion_length": 6, "beta": 0.1, "learning_rate": 0.02}
    how |= {"generation_kwargs": {"sequence_bias": [[[1], 3.0]]}}
    data = datasets.Dataset.from_list(data or prompts()).select_columns("prompt")
    arguments = trl.GRPOConfig(**SETTINGS | how | settings)
    return trl.GRPOTrainer(
        with_lora(model or llama(), lora),
        reward,
        arguments,
        data,
        processing_class=tokenizer("left"),
    )


def outcome(trainer, **how):
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(**how)
    logs = [x for x in trainer.state.log_history if "loss" in x]
    figures = {x: torch.tensor([y[x] for y in logs]) for x in ("loss", "grad_norm", "epoch")}
    # In an epoch's last micro-batch, TRL's own count leaves out some of the ranks.
    counts = [x["num_tokens"] for x in logs if "num_tokens" in x and x["epoch"] < 1]
    figures["num_tokens"] = torch.tensor(counts)
    weights = trainer.model.state_dict()
    return figures | {name: getattr(x, "full_tensor", x.detach)() for name, x in weights.items()}


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=5e-5)


def assert_unchanged(build, max_tokens=None):
    """Returns the balanced trainer."""
    want, ours = outcome(build()), varattn.balance(build(), max_tokens=max_tokens)
    got = outcome(ours)
    assert want["grad_norm"].max() > 0.01
    assert_same(got, want)
    return ours
