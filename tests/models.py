"""Tiny real models, and the batches that people feed them."""

import copy
import random
import string

import tokenizers
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import varattn  # noqa: F401  (registers the attention)
from tests.targets import HAS_GPU

DEVICE = "cuda" if HAS_GPU else "cpu"
VOCABULARY = 64
# Mistral has a window in every layer, and Qwen2 in its second alone.
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
}


def tiny(family, attention="eager", **changes):
    config = transformers.AutoConfig.for_model(
        family,
        **{
            "vocab_size": VOCABULARY,
            "hidden_size": 48,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "initializer_range": 0.15,  # large enough that attention is far from uniform
            "pad_token_id": 0,
            "eos_token_id": None,
            **FAMILIES.get(family, {}),
            **changes,
        },
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.to(DEVICE).eval()


def pair(family, **changes):
    """One model twice: with eager attention, and with ours."""
    eager = tiny(family, **changes)
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("varattn")
    return eager, ours


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def examples(lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(1, VOCABULARY) for _ in range(length)] for length in lengths]


def padded(rows, side="right"):
    ids = pad_sequence([tensor(row) for row in rows], batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def flattened(rows, **how):
    batch = transformers.DataCollatorWithFlattening(**how)([{"input_ids": row} for row in rows])
    return {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items()}


def one_by_one(model, rows):
    """The logits of every token, from running each example alone."""
    return torch.cat([model(tensor([row])).logits[0] for row in rows])


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=2e-5)


def with_labels(rows, side="right"):
    """Padded, and scored on the same tokens as when packed: not on any example's first."""
    batch = padded(rows, side)
    scored = batch["attention_mask"].cumsum(1) * batch["attention_mask"] > 1
    return {**batch, "labels": batch["input_ids"].masked_fill(~scored, -100)}


def gradients(model, batch):
    model.zero_grad()
    torch.manual_seed(0)
    model.train()(**batch).loss.backward()
    return {name: p.grad for name, p in model.named_parameters()}


def save_with_tokenizer(folder):
    """A tiny Llama whose tokens are characters."""
    names = ["<pad>", "<end>", *string.digits, *string.ascii_lowercase, *" ?+=."]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(names)}, []))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>"
    ).save_pretrained(folder)
    tiny("llama", eos_token_id=1).save_pretrained(folder)
    return str(folder)


def exercises(count):
    """Prompts and completions of uneven length."""
    sums = [range(i % 5 + 1, i % 5 + 3 + i * 7 % 9) for i in range(count)]
    return [{"prompt": "+".join(map(str, x)) + "=", "completion": f"{sum(x)}."} for x in sums]


def in_one_form(form, rows):
    """A packed row whose boundaries only the argument `form` gives."""
    batch = flattened(rows, return_flash_attn_kwargs=True, return_seq_idx=True)
    batch["attention_mask"] = batch["seq_idx"] + 1
    return {name: batch[name] for name in ("input_ids", form)}
