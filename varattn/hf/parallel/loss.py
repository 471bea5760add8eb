"""Makes a slice's loss the whole row's."""

from typing import Any

import torch
from torch import distributed

from varattn.hf import model_table, telling
from varattn.hf.autopack.limits import is_backbone
from varattn.hf.batches import Batch
from varattn.hf.completing import IGNORED
from varattn.hf.parallel.batch import shifted


def arguments(noted: Batch, whole: dict[str, Any], own: slice, group: Any) -> dict[str, Any]:
    """The arguments that are to change, given the `whole` row's. It notes the loss's weight."""
    model, given = noted.model, noted.own_arguments
    has_labels = given.get("labels") is not None
    if is_backbone(model):
        if given.get("shift_labels") is not None and not has_labels:
            raise NotImplementedError(
                "under varattn.context_parallel, call the model itself and not its forward, whose "
                "loss would be this rank's alone. If you call its backbone, leave out shift_labels"
            )
        return {}
    if not has_labels:
        return {}
    if not model_table.has_the_usual_loss(model):
        raise NotImplementedError(
            f"varattn.context_parallel cannot tell how the loss of {type(model).__name__} divides "
            "among the ranks; leave out labels, and work it out from the logits and shift_labels"
        )
    _warn_of_a_router(model.config.get_text_config(), given)

    labels, shifts = whole["labels"], model_table.shifts_labels(model)
    if shifts:
        labels = shifted(labels) if whole["shift_labels"] is None else whole["shift_labels"]
    scored, divisor = labels != IGNORED, given.get("num_items_in_batch")
    if divisor is None:
        divisor = scored.sum() / group.size()
    if shifts:
        noted.loss_weight = torch.ones(())
        return {"shift_labels": labels[:, own], "num_items_in_batch": divisor}
    # Few other heads read `num_items_in_batch`. So the slice's mean is weighted.
    noted.loss_weight = scored[:, own].sum() / divisor
    return {name: None for name in ("shift_labels", "num_items_in_batch") if name in given}


def of_the_whole_row(noted: Batch, output: Any, group: Any) -> Any:
    """Give the loss the mean of the ranks' values, and the gradient of this rank's."""
    if noted.loss_weight is None:
        return output
    part = output["loss"] if isinstance(output, dict) else output[0]
    weight = noted.loss_weight.to(part.device)
    part = torch.where(weight > 0, part, 0) * weight  # the mean of no labels is NaN
    total = part.detach().clone()
    distributed.all_reduce(total, group=group)
    loss = total / group.size() + (part - part.detach())
    if isinstance(output, dict):
        output["loss"] = loss
        return output
    return loss, *output[1:]


def _warn_of_a_router(config: Any, given: dict[str, Any]) -> None:
    asked = given.get("output_router_logits")
    if getattr(config, "output_router_logits", False) if asked is None else asked:
        telling.warn_if(
            torch.tensor(True),
            "under varattn.context_parallel a router's auxiliary loss balances each rank's slice "
            "by itself, so it differs from one process's",
        )
