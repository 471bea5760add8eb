"""Cuts a collator's batch into the ranks' slices."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from varattn.api.packing import boundaries_at
from varattn.hf.forward.batch import BOUNDARY_KEYWORDS, read_batch

IGNORED = -100  # the label that transformers' losses leave out
LEAST_WIDTH = 2  # transformers takes a single token for a step of decoding


def slice_of(batch: Mapping[str, Any], rank: int, size: int) -> dict[str, Any]:
    given = dict(batch)
    read = read_batch(given)
    if not read.tokens.numel():
        raise ValueError(
            "batch must hold input_ids or inputs_embeds, as a tensor of (rows, tokens)"
        )
    tokens, (rows, width) = read.tokens, read.real.shape
    row_starts = (torch.arange(width, device=tokens.device) == 0).expand(rows, width)
    starts = row_starts if read.documents is None else read.documents.starts

    given = {name: x for name, x in given.items() if name not in BOUNDARY_KEYWORDS}
    by_token = {
        name: x.expand(rows, *x.shape[1:])
        for name, x in given.items()
        if isinstance(x, Tensor) and x.shape[:2] in ((rows, width), (1, width))
    }
    for name in ("labels", "shift_labels", "position_ids", "attention_mask"):
        if given.get(name) is not None and (name not in by_token or by_token[name].ndim != 2):
            raise ValueError(
                f"{name} must be a tensor with one number for each token, of shape ({rows}, "
                f"{width})"
            )
    if "labels" in by_token and "shift_labels" not in by_token:
        labels = by_token["labels"]
        by_token["shift_labels"] = shifted(labels.masked_fill(starts.to(labels.device), IGNORED))
    if "attention_mask" in by_token:
        by_token["attention_mask"] = real = by_token["attention_mask"] != 0
        if (~real[:, 0] & real.any(1)).any():
            raise ValueError(
                "a row is padded on the left, and once the rows are joined its pads would belong "
                'to the row before; pack the batch, or set padding_side="right"'
            )

    share = max(-(-rows * width // size), LEAST_WIDTH)
    extra = share * size - rows * width
    # The padding is a document of its own.
    cu = boundaries_at(torch.cat([starts.flatten(), torch.arange(extra).to(tokens.device) == 0]))
    own = {
        name: _padded(name, x.flatten(0, 1), extra)[None, rank * share : (rank + 1) * share]
        for name, x in by_token.items()
    }
    return given | own | {"cu_seq_lens_q": cu, "cu_seq_lens_k": cu}


def shifted(labels: Tensor, ignored: int = IGNORED) -> Tensor:
    """Each slot gets the label that it predicts."""
    return pad(labels, (-1, 1), value=ignored)


def _padded(name: str, x: Tensor, extra: int) -> Tensor:
    """Position ids repeat their last, which says nothing of where documents start."""
    value = IGNORED if name in ("labels", "shift_labels") else 0
    filler = x[-1:] if name == "position_ids" else torch.full_like(x[-1:], value)
    return torch.cat([x, filler.expand(extra, *x.shape[1:])])
