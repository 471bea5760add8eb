"""Loads a model and its tokenizer by name, or makes a small pair that needs no network."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from varattn.cli.console import UsageError, first_line


class ByteTokenizer:
    eos_token_id = 256

    def __call__(self, texts: list[str], **_: Any) -> dict[str, list[list[int]]]:
        return {"input_ids": [list(text.encode()) for text in texts]}


def load_tokenizer(name: str | None) -> Any:
    if name is None:
        return ByteTokenizer()
    with _naming(f"the tokenizer of {name!r}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        if not tokenizer("a 1", add_special_tokens=False)["input_ids"]:  # made from a config alone
            raise ValueError("it has no vocabulary")
        return tokenizer


def load_config(name: str) -> Any:
    with _naming(f"the model {name!r}"):
        return transformers.AutoConfig.from_pretrained(name).get_text_config()


def load_model(name: str | None, attention: str | None, dtype: torch.dtype = torch.float32) -> Any:
    """With no name, a new small Llama over bytes. With no attention, transformers' own choice."""
    maker, how = (
        transformers.AutoModelForCausalLM,
        {"attn_implementation": attention, "dtype": dtype},
    )
    if name is not None:
        with _naming(f"the model {name!r}"):
            return maker.from_pretrained(name, **how)
    config = transformers.LlamaConfig(
        vocab_size=ByteTokenizer.eos_token_id + 1,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=8192,
    )
    return maker.from_config(config, **how)


@contextlib.contextmanager
def _naming(what: str) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # a missing file, the network, a damaged checkpoint, and more
        raise UsageError(f"cannot use {what}: {first_line(error)}") from error
