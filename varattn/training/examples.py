"""Takes a collated micro-batch apart into examples, and puts any examples together as a new one.

A row keeps its left pads, so that its tokens keep their positions. Only right pads come and go.
"""

import zlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from varattn.hf import models
from varattn.hf.autopack.layout import LEAST_SHARED
from varattn.hf.forward.batch import BOUNDARY_KEYWORDS, read_batch
from varattn.training.trainers import DPO, GRPO, CannotBalance

Batch = dict[str, Any]
Families = dict[tuple[str, ...], Tensor]  # entries of one shape, and the slots that are needed
IGNORED = -100
_MASK, _LABELS, _POSITIONS = "attention_mask", ("labels", "shift_labels"), "position_ids"
# The entries that have a value for each slot of the text, of the target, and of the completion.
_TEXT = ("input_ids", _MASK, _POSITIONS, "token_type_ids", "mm_token_type_ids", "completion_mask")
_TARGET = ("labels", "decoder_input_ids", "decoder_attention_mask")
_COMPLETION = (
    *("completion_ids", "completion_mask", "tool_mask", "sampling_mask", "old_per_token_logps"),
    *("ref_per_token_logps", "sampling_per_token_logps"),
)
_FOR_EACH_EXAMPLE = (
    *("labels", "ref_chosen_logps", "ref_rejected_logps"),
    *("prompt_ids", "prompt_mask", "advantages"),
)


class Size(NamedTuple):
    """What every rank must know of an example to deal it."""

    tokens: int  # that it adds to a packed pass, apart from `prompt`
    prompt: tuple[int, int]  # a checksum and the length that is computed once; or (0, 0)
    widths: tuple[int, ...]  # its slots in the text, and in the target or the completion
    labels: int  # that the loss scores
    form: Hashable  # examples of one form can be put together


class Example(NamedTuple):
    values: Batch  # a tensor's first axis is for its rows: two in a preference pair, otherwise one
    size: Size


def to_the_host(batch: Any) -> Batch:
    return {n: x.cpu() if isinstance(x, Tensor) else x for n, x in batch.items() if x is not None}


def is_flattened(batch: Batch) -> bool:
    return _MASK not in batch and any(x in batch for x in (_POSITIONS, *BOUNDARY_KEYWORDS))


def slots_in(batch: Batch, model: Any) -> int:
    names = ["input_ids", "labels"] if models.has_a_source(model) else ["input_ids"]
    names = ["prompt_ids", "completion_ids"] if "prompt_ids" in batch else names
    return sum(batch[name].numel() for name in names)


def split(batch: Batch, model: Any, trainer: str, shares: bool) -> list[Example]:
    """`shares` says that the model computes a repeated prompt once."""
    if trainer == GRPO:
        _require_one_rotation(
            model, batch["prompt_ids"].shape[1] + batch["completion_ids"].shape[1]
        )
        return _completions(batch, shares)
    ids = batch.get("input_ids")
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        raise CannotBalance("a batch needs input_ids of shape (rows, tokens)")
    if trainer != DPO and not isinstance(batch.get("labels"), Tensor):
        raise CannotBalance("a batch needs labels")
    text = _TEXT if models.has_a_source(model) or models.pools(model) else _TEXT + _LABELS
    if is_flattened(batch):
        return _documents(batch, model, text)
    batch = {_MASK: torch.ones_like(ids), **batch}
    _require_one_rotation(model, ids.shape[1])
    needed = batch[_MASK] != 0
    if needed.shape != ids.shape:
        raise CannotBalance(f"{_MASK} has shape {tuple(needed.shape)}, and not that of input_ids")
    for name in (x for x in _LABELS if x in text and x in batch and batch[x].shape == ids.shape):
        needed = needed | (batch[name] != IGNORED)
    if models.pools(model):  # its head reads the last token that is not the config's pad
        needed = needed | (ids != _pad_id(model))
    families: Families = {text: needed}
    if models.has_a_source(model):
        families[_TARGET] = batch["labels"] != IGNORED

    found = []
    count = len(ids) // (2 if trainer == DPO else 1)
    # A pad is computed too if it has a label, and may be if it lies between tokens.
    spans = (needed.cumsum(1) > 0) & (needed.flip(1).cumsum(1).flip(1) > 0)
    lengths = spans.sum(1).view(-1, count).sum(0).tolist()
    for values, tokens in zip(_rows(batch, count, families), lengths, strict=True):
        own, real = values["input_ids"], values[_MASK] != 0
        widths = [own.numel()]
        if models.has_a_source(model):
            widths.append(values["labels"].numel())
            tokens += widths[1]
        if shares and len(own) == 2:
            common = int(((own[0] == own[1]) & real.all(0)).cumprod(0).sum())
            tokens -= common if common >= LEAST_SHARED else 0
        size = Size(tokens, (0, 0), tuple(widths), _scored(values, model), _form(values, families))
        found.append(Example(values, size))
    return found


def _completions(batch: Batch, shares: bool) -> list[Example]:
    families: Families = {_COMPLETION: batch["completion_mask"] != 0}
    found = []
    for values in _rows(batch, len(batch["prompt_ids"]), families):
        prompt, mask = values["prompt_ids"][values["prompt_mask"] != 0], values["completion_mask"]
        tokens, shared = int(mask.sum()), (zlib.crc32(prompt.numpy().tobytes()), len(prompt))
        if not shares or len(prompt) < LEAST_SHARED:
            tokens, shared = tokens + len(prompt), (shared[0], 0)
        widths = values["prompt_ids"].numel(), mask.numel()
        scored = int((mask * values.get("tool_mask", 1)).sum())
        found.append(Example(values, Size(tokens, shared, widths, scored, _form(values, families))))
    return found


def _rows(batch: Batch, count: int, families: Families) -> list[Batch]:
    """Each family of entries is cut after the last slot that an example needs."""
    found: list[Batch] = [{} for _ in range(count)]
    ends = {
        names: (
            (x * torch.arange(x.shape[1])).view(-1, count, x.shape[1]).amax((0, 2)) + 1
        ).tolist()
        for names, x in families.items()
    }
    for name, x in batch.items():
        family = next((names for names in families if name in names), None)
        if family is not None and getattr(x, "shape", ())[:2] == families[family].shape:
            # Copies, as a view would take its whole batch along to another rank.
            parts = [x[n::count, :end].clone() for n, end in enumerate(ends[family])]
        elif (
            family is None and name in _FOR_EACH_EXAMPLE and getattr(x, "shape", ())[:1] == (count,)
        ):
            parts = [x[n : n + 1] for n in range(count)]
        else:
            parts = [_for_all(name, x)] * count
        for values, part in zip(found, parts, strict=True):
            values[name] = part
    return found


def _documents(batch: Batch, model: Any, text: tuple[str, ...]) -> list[Example]:
    try:
        starts = read_batch(batch).documents
    except (ValueError, TypeError) as error:
        raise CannotBalance(str(error)) from error
    ids, firsts = batch["input_ids"], None if starts is None else starts.starts
    if firsts is None or models.has_a_source(model):
        raise CannotBalance(
            "a batch with position_ids and no attention_mask must be flattened text"
        )
    cuts, shifts = firsts.flatten().nonzero()[1:, 0], models.shifts_labels(model)
    found: list[Batch] = [{} for _ in range(len(cuts) + 1)]
    for name, x in batch.items():
        parts: Any
        if name in BOUNDARY_KEYWORDS:
            parts = [None] * len(found)  # `join` makes them anew
        elif name in text and getattr(x, "shape", None) == ids.shape:
            if name == "labels" and shifts and "shift_labels" not in batch:
                if (x[:, 1:][firsts[:, 1:]] != IGNORED).any():
                    raise CannotBalance("a document's first token has a label; set it to -100")
                x = x.masked_fill(firsts, IGNORED)
            parts = [part.clone() for part in x.reshape(1, -1).tensor_split(cuts, 1)]
        elif name == "labels" and name not in text and len(x) == len(found):
            parts = x.split(1)
        else:
            parts = [_for_all(name, x)] * len(found)
        for values, part in zip(found, parts, strict=True):
            values[name] = part
    lengths = [values["input_ids"].shape[1] for values in found]
    _require_one_rotation(model, max(lengths))
    # Where the positions do not fall back to the same start, two documents may look like one.
    forms = [(_form(x, [text]), _POSITIONS in x and x[_POSITIONS][0, 0].item()) for x in found]
    return [
        Example(values, Size(n, (0, 0), (n,), _scored(values, model), form))
        for values, n, form in zip(found, lengths, forms, strict=True)
    ]


def _for_all(name: str, x: Any) -> Any:
    if not isinstance(x, (bool, int, float, str)) and getattr(x, "ndim", None) != 0:
        raise CannotBalance(f"varattn does not know how to split the batch's {name} by example")
    return x


def _require_one_rotation(model: Any, width: int) -> None:
    threshold = models.rope_threshold(model.config.get_text_config())
    if threshold is not None and width > threshold:
        raise CannotBalance(
            f"past {threshold} tokens, RoPE depends on each micro-batch's longest row"
        )


def _scored(values: Batch, model: Any) -> int:
    if "labels" not in values:
        return int(values["completion_mask"].sum())
    if models.pools(model):
        return int((values["labels"] != IGNORED).any())
    return int((targets(values, model) != IGNORED).sum())


def targets(batch: Batch, model: Any) -> Tensor:
    """The label that each slot predicts."""
    shift = int(models.shifts_labels(model))
    return batch.get("shift_labels", pad(batch["labels"], (-shift, shift), value=IGNORED))


def _form(values: Batch, families: Any) -> Hashable:
    def described(name: str, x: Any) -> Any:
        if isinstance(x, Tensor) and x.ndim:
            is_cut = any(name in names for names in families)
            return str(x.dtype), None if is_cut else tuple(x.shape)
        return x.item() if isinstance(x, Tensor) else x

    return tuple((name, described(name, x)) for name, x in values.items())


def _pad_id(model: Any) -> int:
    pad_id = models.pad_id(model)
    return pad_id if isinstance(pad_id, int) and pad_id >= 0 else 0


def join(examples: list[Batch], model: Any) -> Batch:
    """Examples of one form as a micro-batch, padded or flattened as they came."""
    batch, flattened = dict(examples[0]), is_flattened(examples[0])
    for name, x in batch.items():
        parts = [values[name] for values in examples]
        if not getattr(x, "ndim", 0):
            continue
        if flattened:
            batch[name] = torch.cat(parts, int(name != "labels" or not models.pools(model)))
        else:
            fill = IGNORED if name in _LABELS else -1 if name == "sampling_mask" else 0
            fill = _pad_id(model) if name.endswith(("input_ids", "completion_ids")) else fill
            batch[name] = _stacked(parts, fill)
    return batch | _boundaries(examples) if flattened else batch


def _stacked(parts: list[Tensor], fill: int) -> Tensor:
    """All first rows come before all second rows, as DPO has its chosen and rejected answers."""
    if parts[0].ndim > 1:
        width, later = max(x.shape[1] for x in parts), (0, 0) * (parts[0].ndim - 2)
        parts = [pad(x, (*later, 0, width - x.shape[1]), value=fill) for x in parts]
    return torch.stack(parts, 1).flatten(0, 1)


def _boundaries(examples: list[Batch]) -> Batch:
    lengths = torch.tensor([values["input_ids"].shape[1] for values in examples])
    cu, longest = pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())
    every = cu, cu, longest, longest, torch.repeat_interleave(lengths).int()[None]
    return {n: x for n, x in zip(BOUNDARY_KEYWORDS, every, strict=True) if n in examples[0]}
