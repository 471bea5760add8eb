"""Turns the micro-batches of an optimizer step into balanced passes.

The trainer draws, collates and prepares its micro-batches as ever, and calls `compute_loss` on
each. We keep them, and at the last one deal their examples out and run the passes. So its sampler,
counts, callbacks and checkpoints are as they were.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from varattn import diagnostics
from varattn.hf.rows import to_device
from varattn.training import (
    backward,
    examples,
    exchange,
    losses,
    metrics,
    packing,
    passes,
    trainers,
)
from varattn.training.backward import Pass
from varattn.training.examples import Batch, Example
from varattn.training.losses import Loss
from varattn.training.passes import Budget, Entry, Summary
from varattn.training.trainers import CannotBalance


class MicroBatch(NamedTuple):
    batch: Any
    counted: Any  # its num_items_in_batch
    divisor: int  # see `losses.divisor`


class Steps:
    def __init__(self, trainer: Any) -> None:
        self.max_tokens: int | None = None
        self._trainer, self._name = trainer, trainers.base_of(trainer).__name__
        self._their_step = trainer.training_step
        self._was_padded = self._may_leak = False  # before we called autopack
        self._ranks, self._device = trainer.accelerator.num_processes, trainer.args.device
        self._begin()

    def _begin(self) -> None:
        """Again for each run, whose settings or model may be new."""
        trainers.require_exact(self._trainer)
        self._may_leak |= not packing.keeps_documents_apart(trainers.model_of(self._trainer))
        self._was_padded |= packing.turn_on(self._trainer)
        self._state, self._model = self._trainer.state, trainers.model_of(self._trainer)
        self._kept: list[MicroBatch] = []
        self._loss: Loss | None = None  # known from the first step on

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        trainer, their_loss = self._trainer, self._trainer.compute_loss
        total = torch.zeros((), device=self._device)
        if trainer.state is not self._state:
            self._begin()

        def compute(batch: Batch, counted: Any) -> Tensor:
            return their_loss(model, dict(batch), num_items_in_batch=counted)

        def keep(_: Any, batch: Any, num_items_in_batch: Any = None) -> Tensor:
            divisor = losses.divisor(trainer, num_items_in_batch)
            self._kept.append(MicroBatch(batch, num_items_in_batch, divisor))
            if trainer.accelerator.sync_gradients:
                kept, self._kept = self._kept, []
                total.add_(self._step(compute, kept))
            return torch.zeros_like(total, requires_grad=True)  # its backward pass does nothing

        with losses.replaced(trainer, compute_loss=keep):
            self._their_step(model, inputs, num_items_in_batch)
        return total

    def _step(self, compute: Any, kept: list[MicroBatch]) -> Tensor:
        own: list[Example] = []
        try:
            everyone = exchange.results_of(lambda: self._take_apart(kept, own), self._ranks)
        except CannotBalance as error:
            if self._loss is None:
                raise
            # The run is under way, and the trainer's own micro-batches are always exact.
            diagnostics.warn_once(
                f"varattn.balance runs a step without balancing it: {error.args[0]}."
            )
            as_they_came = [Pass(x.batch, x.counted, 1 / x.divisor) for x in kept]
            return backward.run(self._trainer, compute, as_they_came, keeps_logits=True)

        shortest = min(own, key=lambda x: (min(x.size.widths) < 2, sum(x.size.widths))).values
        loss = self._loss = self._loss or self._find_the_loss(compute, shortest, kept[0].counted)
        # GRPO's rows stay on the rank that generated them, where their prompts repeat.
        entries = passes.entries_of(everyone, loss, may_move=self._name != trainers.GRPO)
        dealt = passes.passes_of(entries, self._ranks, self._budget(everyone, loss))
        values, rank = self._fetch(own, entries, dealt), self._trainer.accelerator.process_index
        todo = [
            self._pass_of([entries[n] for n in indices], [values[n] for n in indices], loss)
            if indices
            else Pass(self._joined([shortest]), kept[0].counted, 0, is_idle=True)
            for indices in dealt[rank]
        ]
        sizes = [[entries[n].size for x in each for n in x] for each in zip(*dealt, strict=True)]
        with metrics.weighted(self._trainer, sizes, len(kept)):
            return backward.run(self._trainer, compute, todo)

    def _take_apart(self, kept: list[MicroBatch], into: list[Example]) -> list[Summary]:
        trainer, model, summaries = self._trainer, self._model, []
        if hook := trainers.own_hook(trainer):
            raise CannotBalance(f"the hook {hook} may mix the examples of a micro-batch")
        shares = packing.shares_prompts(trainer)
        pads_are_free = packing.pads_are_free(trainer, self._name)
        for given, counted, divisor in kept:
            batch = examples.to_the_host(given)
            has_pads = not examples.is_flattened(batch)
            into += (found := examples.split(batch, model, self._name, shares))
            if self._may_leak and not has_pads and len(found) > len(batch["input_ids"]):
                raise CannotBalance(packing.MAY_LEAK)
            sizes, slots = [x.size for x in found], examples.slots_in(batch, model)
            count = None if counted is None else torch.as_tensor(counted).item()
            summaries.append(Summary(sizes, slots, has_pads, pads_are_free, count, divisor))
        return summaries

    def _find_the_loss(self, compute: Any, example: Batch, counted: Any) -> Loss:
        arguments = self._trainer, compute, self._joined([example]), counted is not None
        trial = functools.partial(losses.found_by_trial, *arguments)
        known = losses.of_the_settings(self._trainer, self._name)
        return known or exchange.results_of(trial, self._ranks)[0]

    def _budget(self, everyone: list[list[Summary]], loss: Loss) -> Budget:
        """By default, what the step's largest micro-batch would have taken."""
        summaries = [x for theirs in everyone for x in theirs]
        each = [x.slots if self._was_padded else passes.tokens_in(x.sizes) for x in summaries]
        reads_logits = loss.by_label and self._name == trainers.PLAIN
        pads_count = any(x.has_pads and (reads_logits or not x.pads_are_free) for x in summaries)
        slots = (self.max_tokens or max(x.slots for x in summaries)) if pads_count else None
        if self.max_tokens or self._name == trainers.PLAIN:
            return Budget(self.max_tokens or max(each), slots)
        label = packing.tokens_a_label(self._model)
        labels = (sum(size.labels for size in x.sizes) for x in summaries)
        most = max(n + label * count for n, count in zip(each, labels, strict=True))
        return Budget(max(each), slots, label, most)

    def _fetch(self, own: list[Example], entries: list[Entry], dealt: Any) -> dict[int, Batch]:
        """The values of this rank's share, by their places among the entries."""
        rank = self._trainer.accelerator.process_index
        here = (n for n, entry in enumerate(entries) if entry.rank == rank)
        values = {n: example.values for n, example in zip(here, own, strict=True)}
        coming = [
            [n for indices in share for n in indices if entries[n].rank != to]
            for to, share in enumerate(dealt)
        ]
        parcels = [{n: values[n] for n in indices if n in values} for indices in coming]
        for parcel in exchange.swap(parcels, self._device) if any(coming) else ():
            values |= parcel
        return values

    def _pass_of(self, entries: list[Entry], values: list[Batch], loss: Loss) -> Pass:
        first = entries[0]
        counted = (
            None if first.counted is None else torch.tensor(first.counted, device=self._device)
        )
        weight: Any = first.weight * loss.count([x.size for x in entries])
        if loss.by_label:
            weights = [x.weight * loss.by_label for x in entries for _ in range(x.size.labels)]
            weight = to_device(torch.tensor(weights), self._device)
        return Pass(self._joined(values), counted, weight)

    def _joined(self, values: list[Batch]) -> Batch:
        batch = examples.join(values, self._model)
        # By identity, so that cu_seq_lens_q and cu_seq_lens_k stay one tensor.
        moved = {id(x): to_device(x, self._device) for x in batch.values() if isinstance(x, Tensor)}
        return {name: moved.get(id(x), x) for name, x in batch.items()}
