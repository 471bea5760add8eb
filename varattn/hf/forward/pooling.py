"""Gives a packed batch one result for each document, where a model gives one for each row.

A head gets the documents as right-padded rows, and autopack packs them again for its backbone.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from varattn.backends.boundaries import peek
from varattn.backends.forest import Indices
from varattn.hf import models
from varattn.hf.forward.batch import BOUNDARY_KEYWORDS, read_batch
from varattn.hf.forward.call import Call
from varattn.hf.forward.refusals import check_output, refuse_if
from varattn.hf.rows import as_arrays, spread

_BY_DOCUMENT = ("labels", "start_positions", "end_positions")
_POOLS = "its head gives one result for each document"


def is_packed(call: Call, need: str) -> bool:
    """Whether the batch is. Where that cannot be read, a packed one fails an assertion."""
    packed = call.batch.packed is not None and peek(call.batch.packed, wait=True)
    if packed is None:
        refuse_if(
            call.batch.packed,
            f"{need}, and under torch.compile the number of documents cannot vary",
        )
    return bool(packed)


def documents_as_rows(call: Call) -> Indices:
    """(documents, longest): the slots of the flattened batch that each has, and then -1."""
    tokens, real, pad_id = call.batch.tokens, call.batch.real, models.pad_id(call.model)
    content = real if tokens.ndim == 3 or pad_id is None else tokens != pad_id
    host = as_arrays(starts=call.batch.firsts(), real=real, content=content)
    slots = np.flatnonzero(host["real"])
    _, firsts = np.unique(host["starts"].cumsum()[slots], return_index=True)
    # A collator may end a row with pads that no mask hides. They are no document.
    kept = (host["content"][:, ::-1].cumsum(1)[:, ::-1] > 0).flatten()[slots[firsts]]
    begins, lasts = slots[firsts][kept], slots[np.append(firsts[1:], len(slots)) - 1][kept]
    rows = begins[:, None] + np.arange((lasts - begins).max(initial=0) + 1)
    return np.where(rows <= lasts[:, None], rows, -1)


def unflattened(call: Call) -> Call:
    """For a classifier, a reward model or question answering: the call with one document a row."""
    batch = call.batch
    if not (call.forward.upstream and models.pools(call.model) and is_packed(call, _POOLS)):
        return call
    if batch.tokens.ndim == 3 and models.is_causal(call.model.modules(), call.model.config):
        cause = "its head finds each document's last token by the input_ids"
        refuse_if(batch.packed, cause, "Give it those in place of inputs_embeds.")
    return as_rows(call, documents_as_rows(call))


def as_rows(call: Call, rows: Indices) -> Call:
    batch, given, (count, width) = call.batch, call.given, call.batch.real.shape
    if any(
        getattr(x, "ndim", 2) != 2 or isinstance(x, dict)
        for x in (batch.mask, given.get("position_ids"))
    ):
        cause = (
            "varattn must give each document a row of its own, and for that attention_mask and "
            "position_ids must be 2-D"
        )
        refuse_if(batch.packed, cause)
    changes: dict[str, Any] = {name: None for name in BOUNDARY_KEYWORDS if name in given}
    for name, x in {**given, "attention_mask": batch.real.long(), **changes}.items():
        shape = x.shape if isinstance(x, Tensor) else None
        if name in _BY_DOCUMENT and shape is not None and shape[:1] != (len(rows),):
            raise ValueError(
                f"{name} has shape {tuple(shape)}, but {_POOLS}; it needs one entry for each of "
                f"this batch's {len(rows)} documents"
            )
        if name not in _BY_DOCUMENT and shape and shape[:2] in ((count, width), (1, width)):
            filler = (name == "input_ids" and models.pad_id(call.model)) or 0
            changes[name] = spread(x.expand(count, *shape[1:]).flatten(0, 1), rows, pad=filler)
    if (ids := changes.get("position_ids")) is not None:
        from_zero = ids == torch.arange(ids.shape[1], device=ids.device)
        if (from_zero | (changes["attention_mask"].to(ids.device) == 0)).all():
            changes["position_ids"] = None  # the model's own may start elsewhere
    return call.changed(changes, batch=read_batch(given | changes), unflattened=True)


def with_pooler_by_document(call: Call, output: Any) -> Any:
    """A backbone's output, with its `pooler_output` for each document. The rest stays packed."""
    model, packed, outer = call.model, call.batch.packed, call.outer
    is_unused = outer and outer.forward.upstream and models.has_a_token_head(outer.model)
    pools = packed is not None and call.forward.plain and not is_unused and models.has_pooler(model)
    if not (pools and peek(packed, wait=True)):
        check_output(call, output)
        return output
    each = models.pooled(model, spread(output[0].flatten(0, 1), documents_as_rows(call)))
    if isinstance(output, tuple):
        return output[0], each, *output[2:]
    output["pooler_output"] = each
    return output
