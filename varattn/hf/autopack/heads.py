"""Runs a language model's output head, and its loss, on packed tokens.

The backbone gives its results back padded, as its callers expect. These hooks pack them again.
Models hold the hooks, so each keeps its name and arguments for pickles.
"""

import dataclasses
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad
from transformers.loss.loss_utils import ForCausalLMLoss

from varattn import internals
from varattn.backends.forest import Indices
from varattn.hf import batches
from varattn.hf.autopack.moves import spread, take


@dataclasses.dataclass
class PackedHead:
    """One call of a model's head."""

    module: Any
    tokens: Indices  # (B, T'): the packed token at each slot that gets logits, or -1
    rows: Indices | None = None  # the same, counted among the head's rows, once it has its input
    logits: Tensor | None = None  # (1, rows, V)
    padded: Tensor | None = None  # what the head gave back
    edits: int = 0  # of `padded`, at that time


def expect(model: Any, tokens: Indices) -> PackedHead | None:
    """The head may be replaced at any time, as by resizing it, so it gets its hooks only now."""
    head = model.get_output_embeddings()
    if head is None or not (tokens >= 0).any():
        return None
    if _unpack not in head._forward_hooks.values():
        head.register_forward_pre_hook(_pack, prepend=True)
        head.register_forward_hook(_unpack)
    return PackedHead(head, tokens)


def take_over_the_loss(model: Any) -> None:
    if isinstance(model, transformers.GenerationMixin) and model.loss_function is ForCausalLMLoss:
        model.loss_function = _loss


def release(model: Any) -> None:
    if vars(model).get("_loss_function") is _loss:
        del model._loss_function
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook in (_pack, _unpack)]:
                del hooks[key]


def _running() -> PackedHead | None:
    noted = batches.innermost()
    return None if noted is None else noted.head


def _pack(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    head = _running()
    if head is None or head.module is not module or head.rows is not None:
        return None
    if not args or args[0].shape[:-1] != head.tokens.shape:
        return None
    found, slots, rows = np.unique(head.tokens, return_index=True, return_inverse=True)
    skipped = int(found[0] < 0)
    head.rows = rows.reshape(head.tokens.shape) - skipped
    return take(args[0].flatten(0, 1), slots[skipped:])[None], *args[1:]


def _unpack(module: Any, args: Any, logits: Tensor) -> Tensor | None:
    head = _running()
    if head is None or head.module is not module or head.rows is None or head.logits is not None:
        return None
    head.logits, head.padded = logits, spread(logits[0], head.rows)
    head.edits = internals.edit_count(head.padded)
    return head.padded


def _loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """transformers' loss, over the slots that have logits."""
    head = _running()
    if shift_labels is None:
        shift_labels = pad(labels, (0, 1), value=ignore_index)[..., 1:].contiguous()
    if head and head.rows is not None and shift_labels.shape == head.rows.shape == logits.shape[:2]:
        slots = np.flatnonzero(head.rows >= 0)
        rows = head.rows.flatten()[slots]
        # An inference tensor does not count its edits.
        as_given = logits is head.padded and not logits.is_inference()
        if head.logits is None or not as_given or internals.edit_count(logits) != head.edits:
            logits = take(logits.flatten(0, 1), slots)  # the model has scaled or capped them
        elif len(rows) > head.logits.shape[1]:
            logits = take(head.logits[0], rows)
        else:
            logits, slots = head.logits, slots[rows.argsort()]
        shift_labels = take(shift_labels.flatten(), slots)
    return ForCausalLMLoss(
        logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs
    )


class Scored:
    """The slots that predict a label, in a call with TRL's `fused_lm_head=True`.

    That head reads its weights directly, and on a CPU scores every slot. So it is handed one row,
    of these slots alone, and its results are spread out again.
    """

    def __init__(self, labels: Tensor) -> None:
        marks = (labels[:, 1:] != -100).numpy()
        self._rows = np.where(marks, marks.cumsum().reshape(marks.shape) - 1, -1)
        self._slots = np.flatnonzero(np.pad(marks, ((0, 0), (0, 1))))
        self.labels = pad(take(labels.flatten(), self._slots + 1), (1, 0), value=-100)[None]

    @staticmethod
    def in_call(given: dict[str, Any], tokens: Tensor) -> "Scored | None":
        labels = given.get("labels")
        if given.get("fused_lm_head") is not True or not isinstance(labels, Tensor):
            return None
        if any(
            given.get(name) is not None for name in ("shift_labels", "support_ids", "score_ids")
        ):
            return None
        fit = labels.is_cpu and labels.shape == tokens.shape[:2]
        return Scored(labels) if fit and (labels[:, 1:] != -100).any() else None

    def hidden_states(self, padded: Tensor) -> Tensor:
        """With a last token that predicts nothing, as the head drops it."""
        return pad(take(padded.flatten(0, 1), self._slots), (0, 0, 0, 1))[None]

    def padded(self, x: Any) -> Any:
        by_slot = torch.is_tensor(x) and x.shape[:2] == (1, len(self._slots))
        return spread(x[0], self._rows) if by_slot else x
