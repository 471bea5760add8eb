"""Runs a rank's passes, forward and backward, in place of the trainer's micro-batches."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from varattn.hf.autopack import head
from varattn.training import exchange, losses, trainers
from varattn.training.examples import Batch


class Pass(NamedTuple):
    batch: Batch
    counted: Any  # its num_items_in_batch
    weight: float | Tensor  # of the trainer's loss on it, or of each label's loss
    is_idle: bool = False  # it only keeps this rank in step with the others


def run(
    trainer: Any,
    compute: Callable[[Batch, Any], Tensor],
    passes: list[Pass],
    keeps_logits: bool = False,
) -> Tensor:
    """Returns this rank's part of the step's loss. `compute` gives the trainer's own on a batch."""
    total, model = torch.zeros((), device=trainer.args.device), trainers.model_of(trainer)
    keeps_logits = keeps_logits or trainer.label_smoother is not None
    for number, (batch, counted, weight, is_idle) in enumerate(passes, start=1):
        with _a_pass(trainer, is_idle, is_last=number == len(passes)):
            if isinstance(weight, Tensor):
                loss = _by_label(trainer, compute, batch, counted, weight)
            else:
                with head.without_logits(None if keeps_logits else model):
                    loss = compute(batch, counted)
                loss = loss * weight if weight else loss.nan_to_num() * 0  # NaN with no labels
            trainer.accelerator.backward(loss)
        total += loss.detach().to(total.device)
    return total


def _by_label(trainer: Any, compute: Any, batch: Batch, counted: Any, weights: Tensor) -> Tensor:
    with losses.outputs_of(trainer) as outputs:
        compute(batch, counted)  # which notes TRL's metrics too
    each = losses.of_labels(trainer, outputs[0], batch)
    return (each * weights.to(each.device)).sum()


@contextlib.contextmanager
def _a_pass(trainer: Any, is_idle: bool, is_last: bool) -> Iterator[None]:
    accelerator = trainer.accelerator
    # FSDP holds whole gradients until it reduces them, which only a run that accumulates has done.
    reduces = trainer.is_fsdp_enabled and trainer.args.gradient_accumulation_steps == 1
    reduces = reduces or accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
    collectives = exchange.uneven_collectives(accelerator.num_processes, is_idle)
    nothing = contextlib.nullcontext()
    with (
        nothing if is_last or reduces else accelerator.no_sync(trainer.model_wrapped),
        getattr(trainer, "maybe_activation_offload_context", nothing),
        losses.replaced(accelerator, **collectives),
    ):
        yield
