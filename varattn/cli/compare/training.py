"""One arm of a comparison. `arms.run_arm` runs `main` in a new process.

Every token counts in the loss, and dropout is off. The time is that of the steps, AdamW included,
after one pass to warm up. Peak memory is what torch allocated on a GPU, and the whole process on a
CPU.
"""

import contextlib
import functools
import json
import math
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from varattn.cli.compare.arms import ARMS, Arm, Batch, Job
from varattn.cli.console import UsageError, default_device, first_line, progress
from varattn.cli.pretrained import load_model
from varattn.hf.autopack.api import autopack


def padded(examples: Batch) -> dict[str, Any]:
    labels = pad_sequence([torch.tensor(x) for x in examples], batch_first=True, padding_value=-100)
    return {
        "input_ids": labels.clamp(min=0),
        "attention_mask": (labels >= 0).long(),
        "labels": labels,
    }


def packed(examples: Batch, boundaries: bool = False) -> dict[str, Any]:
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=boundaries)
    return collate([{"input_ids": x} for x in examples])


class Run:
    """`arm` and `build(attention)` take the place of the arm of this name and the job's model."""

    def __init__(
        self,
        name: str,
        job: Job,
        arm: Arm | None = None,
        build: Callable[[str | None], Any] | None = None,
    ) -> None:
        self.name, self.job, self.arm, self.device = name, job, arm or ARMS[name], default_device()
        self.dtype = getattr(torch, job.dtype)
        torch.manual_seed(job.seed)
        # Weights that are trained stay in float32. Those that LoRA freezes need not.
        stored = self.dtype if job.lora else torch.float32
        build = build or functools.partial(load_model, job.model, dtype=stored)
        model = build(self.arm.attention)
        if self.arm.autopack:
            autopack(model).get_input_embeddings().register_forward_hook(self._count_slots)
        self.attention = model.config._attn_implementation
        _require_known_tokens(model, job)
        self.parameters = model.num_parameters()
        self.model = (_with_lora(model, job.lora) if job.lora else model).to(self.device)
        self.model.eval()  # no dropout, which would make two right runs differ
        weights = [x for x in self.model.parameters() if x.requires_grad]
        self.optimizer = torch.optim.AdamW(weights, job.learning_rate, fused=True)
        self.scaler = torch.amp.GradScaler(self.device.type, 1024.0, enabled=job.dtype == "float16")
        self.slots = 0  # tokens processed, padding included

    def figures(self) -> dict[str, Any]:
        self._loss(self.job.batches[0]).backward()  # pays for imports and compilation
        self.optimizer.zero_grad()
        self.slots, losses, start = 0, [], time.perf_counter()
        for batch in self.job.batches:
            losses.append(self.step(batch))
            if not math.isfinite(losses[-1]):
                raise UsageError(
                    f"the loss is not finite at step {len(losses)}; try a --learning-rate below "
                    f"{self.job.learning_rate:g}, or --dtype float32"
                )
            progress(len(losses), len(self.job.batches), f"steps of {self.name}")
        seconds = time.perf_counter() - start
        tokens = sum(len(ids) for batch in self.job.batches for ids in batch)
        return {
            "attention": self.attention,
            "parameters": self.parameters,
            "slots": self.slots,
            "seconds": seconds,
            "tokens_a_second": tokens / seconds,
            "peak_bytes": peak_bytes(self.device),
            "losses": losses,
            "held_out_loss": self._held_out_loss(),
        }

    def step(self, examples: Batch) -> float:
        loss = self._loss(examples)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.item()  # waits for the device

    def collate(self, examples: Batch) -> dict[str, Any]:
        return packed(examples, self.attention != "sdpa") if self.arm.packed else padded(examples)

    def forward(self, batch: dict[str, Any]) -> Any:
        inputs = {name: x.to(self.device) if torch.is_tensor(x) else x for name, x in batch.items()}
        mixed = self.dtype != torch.float32
        with torch.autocast(self.device.type, self.dtype) if mixed else contextlib.nullcontext():
            return self.model(**inputs, use_cache=False)

    def _loss(self, examples: Batch) -> Tensor:
        batch = self.collate(examples)
        if not self.arm.autopack:
            self.slots += batch["input_ids"].numel()
        return self.forward(batch).loss

    def _count_slots(self, embeddings: Any, ids: Any, vectors: Tensor) -> None:
        self.slots += vectors.shape[:-1].numel()

    @torch.no_grad()
    def _held_out_loss(self) -> float | None:
        counts = [sum(len(ids) - 1 for ids in batch) for batch in self.job.held_out]
        total = sum(
            self._loss(x).item() * n for x, n in zip(self.job.held_out, counts, strict=True)
        )
        return total / sum(counts) if counts else None


def _require_known_tokens(model: Any, job: Job) -> None:
    examples = [ids for batch in job.batches + job.held_out for ids in batch]
    highest, known = max(map(max, examples)), model.get_input_embeddings().weight.shape[0]
    if highest >= known:
        raise UsageError(
            f"the data has the token id {highest}, but the model has only {known} tokens"
        )
    longest, most = max(map(len, examples)), getattr(model.config, "max_position_embeddings", None)
    if most and 0 < most < longest:
        raise UsageError(f"an example has {longest} tokens; give --max-length the model's {most}")


def _with_lora(model: Any, rank: int) -> Any:
    import peft

    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def peak_bytes(device: torch.device) -> int | None:
    """On a GPU, what torch allocated. On a CPU, the whole process; None where that is not told."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with contextlib.suppress(OSError):  # on Linux, getrusage would count the parent's peak too
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    with contextlib.suppress(ImportError):
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
    return None


def figures_or_error(name: str, job: Job) -> dict[str, Any]:
    try:
        return Run(name, job).figures()
    except (UsageError, NotImplementedError) as error:
        return {"error": first_line(error), "usage": True}
    except Exception as error:  # out of memory, above all; the other arms still run
        return {"error": f"{type(error).__name__}: {first_line(error)}", "usage": False}


def main() -> None:
    arm, given, answer = sys.argv[1:]
    with contextlib.suppress(KeyboardInterrupt):  # the parent has had it too
        result = figures_or_error(arm, Job(*json.loads(Path(given).read_text())))
        Path(answer).write_text(json.dumps(result))
