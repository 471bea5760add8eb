"""One model trained one way, padded or packed, with its time and losses."""

import copy
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from varattn.cli.console import UsageError, first_line
from varattn.hf.support import doubt_about

Examples = list[list[int]]
_END_OF_TEXT = 256  # of the built-in model, whose other tokens are bytes


def load_model(name: str | None) -> tuple[Any, Callable[[str], list[int]]]:
    """A float32 model and its tokeniser, which ends each text. With no name, a new small Llama."""
    torch.manual_seed(0)
    if name is None:
        config = transformers.LlamaConfig(
            vocab_size=_END_OF_TEXT + 1,
            hidden_size=256,
            intermediate_size=512,
            num_hidden_layers=4,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=8192,
        )
        return transformers.LlamaForCausalLM(config), lambda text: [*text.encode(), _END_OF_TEXT]
    try:
        if doubt := doubt_about(transformers.AutoConfig.from_pretrained(name).get_text_config(), 0):
            raise ValueError(doubt)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="sdpa"
        )
    except (OSError, ValueError, NotImplementedError) as error:
        raise UsageError(f"cannot use the model {name!r}: {first_line(error)}") from error
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return model, lambda text: tokenizer(text, verbose=False)["input_ids"] + end


def padded(examples: Examples) -> dict[str, Tensor]:
    labels = pad_sequence([torch.tensor(x) for x in examples], batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def packed(examples: Examples) -> dict[str, Tensor]:
    return transformers.DataCollatorWithFlattening()([{"input_ids": x} for x in examples])


class Run:
    def __init__(
        self,
        model: Any,
        attention: str,
        collate: Callable[[Examples], dict[str, Tensor]],
        learning_rate: float,
        device: torch.device,
    ) -> None:
        self.model = copy.deepcopy(model).to(device).train()
        self.model.set_attn_implementation(attention)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), learning_rate, fused=True)
        self.collate, self.device = collate, device
        self.losses: list[float] = []
        self.seconds = 0.0
        self.slots = 0  # tokens processed, padding included

    def warm_up(self, examples: Examples) -> None:
        """Pay for imports and compilation without changing the weights."""
        self._backward(self.collate(examples))
        self.optimizer.zero_grad()

    def step(self, examples: Examples) -> None:
        start = time.perf_counter()
        batch = self.collate(examples)
        loss = self._backward(batch)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())  # waits for the device
        self.seconds += time.perf_counter() - start
        self.slots += batch["input_ids"].numel()

    def _backward(self, batch: dict[str, Tensor]) -> Tensor:
        inputs = {name: x.to(self.device) for name, x in batch.items()}
        loss = self.model(**inputs, use_cache=False).loss
        loss.backward()
        return loss.detach()
