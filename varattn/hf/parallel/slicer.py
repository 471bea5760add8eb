"""Lets varattn see the whole row, while the model runs one slice of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from varattn.api.packing import boundaries_at
from varattn.api.parallel import as_if_whole, ranks
from varattn.hf import NAME, adapters, batches, continuous, model_table, screening, telling
from varattn.hf.autopack import limits
from varattn.hf.autopack.switch import models_in, parts_of
from varattn.hf.batches import Batch
from varattn.hf.completing import IGNORED
from varattn.hf.inputs import Inputs, tokens_in
from varattn.hf.mask import PackedRow
from varattn.hf.parallel.batch import BOUNDARY_KEYWORDS, LEAST_WIDTH, shifted
from varattn.hf.sequences import Sequences, chains
from varattn.hf.transfer import on_the_host

# They have one number a token, so gathering them costs next to nothing.
_BY_TOKEN = (*limits.BY_TOKEN, "seq_idx", "labels", "shift_labels")
_TURN_OFF = "call varattn.context_parallel(model, group, enabled=False), and give it whole rows"


class _LossPart(NamedTuple):
    """The labels that a slice's loss is the mean over, and what their sum is to be divided by."""

    count: Tensor
    divisor: Tensor


def switch(module: Any, group: Any) -> None:
    """Turn it on, or with no group, off."""
    for model in models_in(module):
        if group is None:
            for part in parts_of(model):
                vars(part).pop(batches.SLICER, None)
            continue
        _refuse(limits.of_the_model(model) or screening.refusal(model, []))
        model.set_attn_implementation(NAME)
        for part in parts_of(model):
            batches.watch(part, part)
            setattr(part, batches.SLICER, Slicer(group))


class Slicer:
    """What `context_parallel` gives each transformers model in a model. `batches` calls it."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def __deepcopy__(self, memo: Any) -> "Slicer":
        return self  # a process group cannot be copied

    @torch.compiler.disable
    def untraced(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The whole row's values must be read, which traced code cannot do."""
        return function(*arguments)

    def whole_row(self, noted: Batch, given: dict[str, Any]) -> dict[str, Any]:
        """The arguments that one process would get. Embeddings are whole only in their shape."""
        slices = {name: given.get(name) for name in _BY_TOKEN}
        cu = given.get("cu_seq_lens_q")
        ranks.require_agreement(self._group, slices, {"cu_seq_lens_q": cu})
        tokens = tokens_in(given)
        if tokens is None or len(tokens) != 1 or tokens.shape[1] < LEAST_WIDTH:
            raise ValueError(
                f"under varattn.context_parallel a model takes one row of {LEAST_WIDTH} or more "
                "tokens; varattn.context_parallel_batch makes it from any batch"
            )
        caches = noted.has_a_cache or given.get("use_cache") or continuous.KEYWORD in given
        if caches or _keeps_few_logits(given):
            _refuse("a cache, or logits_to_keep, would hold only this rank's tokens")
        if not model_table.shifts_labels(noted.model):
            slices["shift_labels"] = None
        elif slices["shift_labels"] is not None:
            slices["labels"] = None  # the model does not read them
        slices = {
            name: None if x is None else self._gathered(name, x, tokens)
            for name, x in slices.items()
        }
        total = self._group.size() * tokens.shape[1]
        if isinstance(cu, Tensor) and cu.numel() and (end := int(cu.flatten()[-1])) != total:
            raise ValueError(
                f"cu_seq_lens_q ends at {end}; under varattn.context_parallel it must describe "
                f"all {total} tokens of the ranks' slices"
            )
        noted.own_arguments = given
        return given | slices

    def enter(self, noted: Batch, inputs: Inputs) -> dict[str, Any]:
        """From the whole row's completed inputs, the arguments that are to change."""
        model, given, total = noted.model, inputs.given, inputs.tokens.shape[1]
        width, mask = total // self._group.size(), given["attention_mask"]
        own = slice(self._group.rank() * width, (self._group.rank() + 1) * width)
        real = inputs.tokens.new_ones(1, total, dtype=torch.bool) if mask is None else mask != 0
        positions = given["position_ids"]
        if positions is None:
            backbone = next(filter(limits.is_backbone, parts_of(model)))
            positions = model_table.default_positions(backbone, inputs.tokens, real)
        _refuse(_why_not(noted, inputs, positions))

        sequences = _sequences(real, inputs.starts)
        noted.row = PackedRow(sequences, width, total, False, True, self._group)
        inputs.packed = torch.tensor(True)  # a result for the whole row is wrong for a slice too

        changes: dict[str, Any] = {x: None for x in BOUNDARY_KEYWORDS if x in given}
        changes |= {"attention_mask": real[:, own], "position_ids": positions[:, own]}
        if getattr(model.config.get_text_config(), "use_cache", False):
            changes["use_cache"] = False
        if noted.own_arguments.get("labels") is None:
            return changes

        labels = given["labels"]
        if model_table.shifts_labels(model):
            labels = shifted(labels) if given["shift_labels"] is None else given["shift_labels"]
            changes["shift_labels"] = labels[:, own]
        elif "shift_labels" in noted.own_arguments:
            changes["shift_labels"] = None
        scored, divisor = labels != IGNORED, given.get("num_items_in_batch")
        if divisor is None:
            divisor = scored.sum() / self._group.size()
        else:  # not every model reads it, so `leave` applies it to all
            changes["num_items_in_batch"] = None
        noted.loss_part = _LossPart(scored[:, own].sum(), torch.as_tensor(divisor))
        return changes

    def leave(self, noted: Batch, output: Any) -> Any:
        """Give the loss the whole row's value, and the gradient of this rank's part in it."""
        if isinstance(output, dict) and output.get("aux_loss") is not None:
            telling.warn_if(
                torch.tensor(True),
                "under varattn.context_parallel a router's auxiliary loss balances each rank's "
                "slice by itself, so it differs from one process's",
            )
        if noted.loss_part is None:
            return output
        mean = output["loss"] if isinstance(output, dict) else output[0]
        count, divisor = (x.to(mean.device) for x in noted.loss_part)
        part = torch.where(count > 0, mean, 0) * (count / divisor)  # the mean of nothing is NaN
        total = part.detach().clone()
        distributed.all_reduce(total, group=self._group)
        loss = total / self._group.size() + (part - part.detach())
        if isinstance(output, dict):
            output["loss"] = loss
            return output
        return loss, *output[1:]

    def _gathered(self, name: str, x: Any, tokens: Tensor) -> Tensor:
        if name == "inputs_embeds":
            return as_if_whole(x, self._group.size(), 1)
        if not isinstance(x, Tensor) or x.shape != tokens.shape[:2]:
            _refuse(f"{name} does not have just one number for each of this rank's tokens")
        x = x.to(tokens.device).contiguous()
        parts = [torch.empty_like(x) for _ in range(self._group.size())]
        distributed.all_gather(parts, x, self._group)
        return torch.cat(parts, 1)


def _sequences(real: Tensor, starts: Tensor | None) -> Sequences:
    first = torch.arange(real.shape[1], device=real.device)[None] == 0
    real, starts = on_the_host(
        {"real": real, "starts": first if starts is None else starts}
    ).values()
    if not real.all():
        return chains(real, starts, None, boundaries_at)
    cu = boundaries_at(starts)
    return Sequences(cu, cu)


def _keeps_few_logits(given: dict[str, Any]) -> bool:
    kept = given.get("logits_to_keep")
    return isinstance(kept, Tensor) or bool(kept)


def _why_not(noted: Batch, inputs: Inputs, positions: Tensor) -> str | None:
    """A slice must meet all that autopack's packed row must, and more."""
    model, config = noted.model, noted.model.config.get_text_config()
    given = {name: x for name, x in inputs.given.items() if name not in BOUNDARY_KEYWORDS}
    inputs = Inputs(given, inputs.tokens, inputs.documents)
    active = [] if noted.module is model else adapters.active_settings(noted.module, given)
    threshold = model_table.rope_threshold(config)
    if threshold is not None and positions.max() >= threshold:
        return f"past {threshold} positions, dynamic or long RoPE would differ between the slices"
    cause = limits.of_the_call(model, screening.head_of(model), inputs, active)
    return cause or model_table.quirks(config).fault(config, inputs.tokens.shape[1])


def _refuse(cause: str | None) -> None:
    if cause is not None:
        raise NotImplementedError(
            f"varattn.context_parallel cannot cut this row across ranks: {cause}. "
            f"For such a batch, {_TURN_OFF}"
        )
