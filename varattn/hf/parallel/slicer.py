"""Lets varattn see the whole row, while the model runs one slice of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from varattn.api.packing import boundaries_at
from varattn.api.parallel import as_if_whole, ranks
from varattn.hf import NAME, adapters, batches, continuous, model_table, screening
from varattn.hf.autopack import limits
from varattn.hf.autopack.switch import models_in, parts_of
from varattn.hf.batches import Batch
from varattn.hf.inputs import Inputs, tokens_in
from varattn.hf.mask import PackedRow
from varattn.hf.parallel import loss
from varattn.hf.parallel.batch import BOUNDARY_KEYWORDS, LEAST_WIDTH
from varattn.hf.sequences import Sequences, chains
from varattn.hf.transfer import on_the_host

# They have one number a token, so gathering them costs next to nothing.
_BY_TOKEN = (*limits.BY_TOKEN, "seq_idx", "labels", "shift_labels")
_TURN_OFF = "call varattn.context_parallel(model, group, enabled=False), and give it whole rows"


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

    def __reduce__(self) -> Any:
        raise TypeError(
            "a model under varattn.context_parallel cannot be pickled, as its process group "
            "cannot; use save_pretrained, or first call context_parallel with enabled=False"
        )

    @torch.compiler.disable
    def untraced(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The whole row's values must be read, which traced code cannot do."""
        return function(*arguments)

    def whole_row(self, noted: Batch, given: dict[str, Any]) -> dict[str, Any]:
        """The arguments that one process would get. Embeddings are whole only in their shape."""
        # This comes before any collective, as one rank often generates alone.
        caches = noted.has_a_cache or given.get("use_cache") or continuous.KEYWORD in given
        if caches or _keeps_few_logits(given):
            _refuse("a cache, or logits_to_keep, would hold only this rank's tokens")
        slices = {name: given.get(name) for name in _BY_TOKEN}
        cu = given.get("cu_seq_lens_q")
        ranks.require_agreement(self._group, slices, {"cu_seq_lens_q": cu})
        tokens = tokens_in(given)
        if tokens is None or len(tokens) != 1 or tokens.shape[1] < LEAST_WIDTH:
            raise ValueError(
                f"under varattn.context_parallel a model takes one row of {LEAST_WIDTH} or more "
                "tokens; varattn.context_parallel_batch makes it from any batch"
            )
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
            if inputs.packed is not None and inputs.packed:
                _refuse("this model needs position_ids that say where each document starts")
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
        return changes | loss.arguments(noted, given, own, self._group)

    def leave(self, noted: Batch, output: Any) -> Any:
        return loss.of_the_whole_row(noted, output, self._group)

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
