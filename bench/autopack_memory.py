"""The peak memory of a pass under `autopack`, as a share of the same pass padded.

The models have two layers and a vocabulary of 50,000, so their logits are most of their memory.
"""

import argparse
import copy
import functools
from typing import Any

import torch
import transformers

import varattn
from varattn.cli.bench.measure import peak_bytes
from varattn.cli.console import default_device, hardware, table

_ROWS, _WIDTH = 8, 128
_PADS = (0.05, 0.15, 0.6)
_SIZES = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 2, "head_dim": 64}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "pad_token_id": 0}


def _training(model: Any, batch: dict[str, Any], labels: torch.Tensor) -> None:
    model.train()(**batch, labels=labels).loss.backward()
    model.zero_grad()


def _own_loss(model: Any, batch: dict[str, Any], labels: torch.Tensor) -> None:
    logits = model.train()(**batch).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
    model.zero_grad()


@torch.no_grad()
def _evaluation(model: Any, batch: dict[str, Any], labels: torch.Tensor) -> None:
    model.eval()(**batch, labels=labels)


@torch.no_grad()
def _logits(model: Any, batch: dict[str, Any], labels: torch.Tensor) -> None:
    model.eval()(**batch)


PASSES = {
    "training": _training,
    "own loss": _own_loss,
    "evaluation": _evaluation,
    "logits": _logits,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabulary", type=int, default=50_000)
    vocabulary, device = parser.parse_args().vocabulary, default_device()
    rows = [["model", "pads", *PASSES]]
    for family in ("llama", "gemma2", "granite"):
        config = transformers.AutoConfig.for_model(family, vocab_size=vocabulary, **_SIZES)
        padded = transformers.AutoModelForCausalLM.from_config(config)
        models = varattn.autopack(copy.deepcopy(padded)).to(device), padded.to(device)
        for pads in _PADS:
            ids = torch.randint(1, vocabulary, (_ROWS, _WIDTH), device=device)
            ids[1:, _WIDTH - round(pads * _WIDTH * _ROWS / (_ROWS - 1)) :] = 0
            given = {"input_ids": ids, "attention_mask": ids > 0}, ids.where(ids > 0, -100)
            shares = []
            for job in PASSES.values():
                ours, theirs = (
                    peak_bytes(functools.partial(job, x, *given), device) for x in models
                )
                shares.append(ours / theirs)
            rows.append([family, f"{pads:.0%}", *(f"{x:.3f}" for x in shares)])
    print(f"{hardware(device)}\n\n{table(rows)}")


if __name__ == "__main__":
    main()
