"""`context_parallel`'s stage: varattn sees the whole row, and the model one slice."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from varattn.api.parallel import as_if_whole, ranks
from varattn.hf import RANKS, models, user_code
from varattn.hf.autopack import causes
from varattn.hf.forward import arguments, refusals
from varattn.hf.forward.batch import BOUNDARY_KEYWORDS, cache_in, tokens_in
from varattn.hf.forward.call import Call, Proceed
from varattn.hf.masks.mask import PackedRow
from varattn.hf.masks.sequences import cuts_of_a_row
from varattn.hf.parallel.slices import IGNORED, LEAST_WIDTH, shifted
from varattn.hf.rows import on_the_host

# They have one number a token, so gathering them costs next to nothing.
_BY_TOKEN = (*causes.BY_TOKEN, "seq_idx", "labels", "shift_labels")


def run(call: Call, complete: Callable[[Call], Call], proceed: Proceed) -> Any:
    """`complete` reads the whole row's batch, and gives it what its documents need."""
    sliced, weight = _sliced(call, complete)
    return _with_the_whole_loss(sliced, weight, proceed(sliced))


def refuse(cause: str | None) -> None:
    if cause is not None:
        raise NotImplementedError(
            f"varattn.context_parallel cannot cut this row across ranks: {cause}. For such a "
            "batch, call varattn.context_parallel(model, group, enabled=False), and give it whole "
            "rows"
        )


@torch.compiler.disable  # the whole row's values must be read
def _sliced(call: Call, complete: Callable[[Call], Call]) -> tuple[Call, Tensor | None]:
    """This rank's call, and the weight of its loss."""
    model, group = call.model, vars(call.model)[RANKS].group
    if not models.has_chosen_varattn(model):
        raise RuntimeError(
            "this model's attention was changed after varattn.context_parallel, and would stay "
            'within each rank\'s slice; set it back to "varattn", or pass enabled=False there'
        )
    whole = arguments.with_offset_positions(complete(call.changed(_whole_row(call, group))))
    batch, config = whole.batch, model.config.get_text_config()
    total, positions = batch.real.shape[1], whole.given["position_ids"]
    if positions is None and not batch.packed:
        positions = models.default_positions(model, batch.tokens, batch.real)
    refuse(_why_not(whole, positions))

    width = total // group.size()
    own = slice(group.rank() * width, (group.rank() + 1) * width)
    changes: dict[str, Any] = {x: None for x in BOUNDARY_KEYWORDS if x in call.given}
    changes |= {"attention_mask": batch.real[:, own], "position_ids": positions[:, own]}
    changes |= {"use_cache": False} if getattr(config, "use_cache", False) else {}
    for_the_loss, weight = _loss_arguments(call, whole.given, own, group)
    starts = (batch.documents or [torch.arange(total, device="cpu")[None] == 0])[0]
    cuts = cuts_of_a_row(**on_the_host({"real": batch.real, "starts": starts}))
    row = PackedRow(cuts, width, total, False, True, group)
    # A result for the whole row is wrong for a slice too, as it is for a packed row.
    batch = dataclasses.replace(batch, tokens=batch.tokens[:, own], packed=torch.tensor(True))
    return call.changed(changes | for_the_loss, batch=batch, row=row, is_first=True), weight


def _whole_row(call: Call, group: Any) -> dict[str, Any]:
    """The arguments that one process would get. Embeddings are whole only in their shape."""
    # This comes before any collective, as one rank often generates alone.
    given, kept = call.given, call.given.get("logits_to_keep")
    if cache_in(given) is not None or given.get("use_cache") or torch.is_tensor(kept) or kept:
        refuse("a cache, or logits_to_keep, would hold only this rank's tokens")
    slices = {name: given.get(name) for name in _BY_TOKEN}
    cu, tokens = given.get("cu_seq_lens_q"), tokens_in(given)
    ranks.require_agreement(group, slices, {"cu_seq_lens_q": cu})
    if tokens is None or len(tokens) != 1 or tokens.shape[1] < LEAST_WIDTH:
        raise ValueError(
            f"under varattn.context_parallel a model takes one row of {LEAST_WIDTH} or more "
            "tokens; varattn.context_parallel_batch makes it from any batch"
        )
    whole = {n: None if x is None else _gathered(n, x, tokens, group) for n, x in slices.items()}
    total = group.size() * tokens.shape[1]
    if isinstance(cu, Tensor) and cu.numel() and (end := int(cu.flatten()[-1])) != total:
        raise ValueError(
            f"cu_seq_lens_q ends at {end}; under varattn.context_parallel it must describe "
            f"all {total} tokens of the ranks' slices"
        )
    for name in ("labels", "shift_labels"):  # `context_parallel_batch` pads with the usual value
        if (labels := whole[name]) is not None:
            whole[name] = labels.masked_fill(labels == IGNORED, call.ignored_label)
    # One process's count, which every rank must judge alike, is the sum of the ranks' own.
    count = given.get("num_items_in_batch")
    return whole | ({} if count is None else {"num_items_in_batch": count * group.size()})


def _gathered(name: str, x: Any, tokens: Tensor, group: Any) -> Tensor:
    if name == "inputs_embeds":
        return as_if_whole(x, group.size(), 1)
    if not isinstance(x, Tensor) or x.shape != tokens.shape[:2]:
        refuse(f"{name} does not have just one number for each of this rank's tokens")
    x = x.to(tokens.device).contiguous()
    parts = [torch.empty_like(x) for _ in range(group.size())]
    distributed.all_gather(parts, x, group)
    return torch.cat(parts, 1)


def _why_not(whole: Call, positions: Tensor | None) -> str | None:
    """A slice must meet all that autopack's packed row must, and more."""
    model, config = whole.model, whole.model.config.get_text_config()
    if positions is None:
        return "this model needs position_ids that say where each document starts"
    threshold = models.rope_threshold(config)
    if threshold is not None and positions.max() >= threshold:
        return f"past {threshold} positions, dynamic or long RoPE would differ between the slices"
    if models.adds_noise(model):
        return "NEFTune scales its noise by the row's length"
    if whole.setting("output_router_logits"):
        return "a router's auxiliary loss is over the whole row; set output_router_logits=False"
    return causes.of_the_call(whole) or causes.against_one_row(whole, models.backbone_in(model))


def _loss_arguments(call: Call, whole: dict[str, Any], own: slice, group: Any) -> tuple[Any, Any]:
    """The arguments that make the slices' losses add up to the whole row's, and a loss's weight."""
    model, given, labels = call.model, call.given, whole["labels"]
    if models.is_backbone(model):
        if vars(model)[RANKS].own_forward or (labels is None and "shift_labels" in given):
            refuse("a forward that you have put on the model must be called as model(...)")
        return {}, None
    if labels is None:
        return {}, None
    if not (models.has_the_usual_loss(model) and user_code.passes_on(model.forward)):
        raise NotImplementedError(
            f"varattn.context_parallel cannot tell how the loss of {type(model).__name__} divides "
            "among the ranks; leave out labels, and work it out from the logits and shift_labels"
        )
    shifts, ignored = models.shifts_labels(model), call.ignored_label
    if shifts:
        labels, ready = shifted(labels, ignored), whole["shift_labels"]
        cuts = slice(own.stop - own.start - 1, None, own.stop - own.start)
        if ready is not None and ((ready == ignored) & (labels != ignored))[:, cuts].any():
            raise ValueError(
                "shift_labels leaves out a label at a cut between two ranks' slices; shift the "
                "labels before you cut them, or leave out shift_labels"
            )
        labels = labels if ready is None else ready
    scored, divisor = labels != ignored, given.get("num_items_in_batch")
    if divisor is None:
        divisor = scored.sum() / group.size()
    if shifts:
        return {"shift_labels": labels[:, own], "num_items_in_batch": divisor}, torch.ones(())
    # Few other heads read `num_items_in_batch`. So the slice's mean is weighted.
    unread = {name: None for name in ("shift_labels", "num_items_in_batch") if name in given}
    return unread | {"labels": labels[:, own]}, scored[:, own].sum() / divisor


@torch.compiler.disable
def _with_the_whole_loss(call: Call, weight: Tensor | None, output: Any) -> Any:
    """Give the loss the mean of the ranks' values, and the gradient of this rank's."""
    refusals.check_output(call, output)
    if weight is None:
        return output
    group = vars(call.model)[RANKS].group
    part = output["loss"] if isinstance(output, dict) else output[0]
    weight = weight.to(part.device)
    part = torch.where(weight > 0, part, 0) * weight  # the mean of no labels is NaN
    total = part.detach().clone()
    distributed.all_reduce(total, group=group)
    loss = total / group.size() + (part - part.detach())
    if isinstance(output, dict):
        output["loss"] = loss
        return output
    return loss, *output[1:]
