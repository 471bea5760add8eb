"""Decides, from one read of a padded batch, which slots to compute and where each goes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from varattn.backends.forest import Indices
from varattn.hf import models
from varattn.hf.autopack import causes
from varattn.hf.autopack.layout import Layout, lay_out
from varattn.hf.forward.call import Call
from varattn.hf.masks.mask import PackedRow
from varattn.hf.models import Head
from varattn.hf.rows import Marks, as_arrays
from varattn.internals import has_backward_hooks, modules_in


class Packing(NamedTuple):
    backbone: Any
    slots: Indices  # (N,): the slot of the flattened batch that each packed token is taken from
    tokens: Indices  # (B, T): the packed token whose results each slot gets, or -1
    row: PackedRow
    may_cache: bool  # the padded pass would keep a cache, if the call or the config asks
    plain_embedding: bool  # if not, that runs on the padded ids
    scored: Marks  # (B, T): the slots that predict a label
    columns: Any  # those that get logits
    # The slots that the head runs on, if the backbone is to hand it only those, as one row.
    head_slots: Indices | None = None


def plan(call: Call, backbone: Any, head: Head, shares: bool, read: list[str]) -> Any:
    """The Packing, or why the batch stays padded, or None if packing would save nothing.

    `read` has the sides on which the head reads the slots of pads.
    """
    batch, config = call.batch, backbone.config.get_text_config()
    decoder = backbone if config is backbone.config else backbone.get_decoder()
    embedding = models.embedding_of(backbone)
    # The embedding's forward hooks see the padded batch. So do the backbone's own, unless a library
    # has replaced its forward, when our wrapper may stand outside them.
    spared = None if embedding is None or has_backward_hooks(embedding) else embedding
    layers = modules_in(decoder, but=spared)[decoder is backbone :]
    layers += [backbone] if "forward" in vars(backbone) else []
    if cause := causes.of_the_call(call, backbone) or causes.of_the_code(backbone, layers):
        return cause
    causal = models.is_causal(layers) and call.setting("is_causal") is not False
    is_plain = batch.tokens.ndim == 3 or causes.is_a_plain_lookup(backbone, embedding)

    host = _read(call, backbone, head, causal)
    real, width = host["real"], host["real"].shape[1]
    if causal and any(host[name].any() for name in causes.TOKEN_TYPES if name in host):
        return "token_type_ids may mark tokens that are attended both ways"
    if batch.mask is None and (np.diff(host["position_ids"]) != 1).any():
        return None  # it has no padding, and its position ids may cut it into documents
    sides = {"left": not real[:, 0].all(), "right": not real[:, -1].all()}
    if any(sides[side] for side in read):
        return (
            "its head or its forward reads the slots of pads, or could not be tested for that; "
            "mask them there, or call autopack on its backbone alone"
        )

    keeps_holes = models.least_reach(config.to_dict()) < width
    layout = _layout(config, host, keeps_holes, shares and causal and is_plain)
    if layout and layout.shares and causes.draws_at_random(call, config):
        layout = _layout(config, host, keeps_holes, False)  # each row needs its own draw
    if layout is None:
        return None
    count = len(layout.slots)
    if fault := models.fault(config, count, ()):
        return fault
    tokens = np.where(host["shown"], layout.tokens, -1)
    row = PackedRow(layout.cuts, count, width, layout.shares, keeps_holes)
    recomputes = [x for x in layers if x.__dict__.get("gradient_checkpointing") and x.training]
    decodes = causal or getattr(config, "is_decoder", True)
    may_cache = decodes and not (torch.is_grad_enabled() and recomputes)
    for_the_head = host["scored"], host["columns"]
    return Packing(backbone, layout.slots, tokens, row, may_cache, is_plain, *for_the_head)


def by_slot(call: Call, backbone: Any) -> dict[str, Tensor]:
    """The positions and the token types, as (B, T) tensors beside the tokens."""
    tokens, real = call.batch.tokens, call.batch.real
    given = {name: call.given.get(name) for name in ("position_ids", *causes.TOKEN_TYPES)}
    if given["position_ids"] is None:
        given["position_ids"] = models.default_positions(backbone, tokens, real)
    return {name: x.to(real.device).expand_as(real) for name, x in given.items() if x is not None}


def _read(call: Call, backbone: Any, head: Head, causal: bool) -> dict[str, Any]:
    """All that the layout depends on, after the pass's one wait for the device."""
    real = call.batch.real
    ids = call.batch.tokens if call.batch.tokens.ndim == 2 else None
    slot, scored = torch.arange(real.shape[1], device=real.device), _scored(call, real)
    kept = (x.given.get("logits_to_keep") for x in call.callers())
    columns = next((x for x in kept if x is not None), 0)
    # The slots whose results someone may read, masked or not.
    shown = real | scored
    pad_id, pools = models.pad_id(backbone), head is Head.PER_ROW
    if causal and not pools:  # a loss outside the model reads the slot before a token
        shown = shown | pad(real, (-1, 1))
    if getattr(backbone, "pooler", None) is not None or (pools and not causal):
        shown = shown | (slot == 0)
    if pools and ids is not None and pad_id is not None:
        shown = shown | (slot == (slot * (ids != pad_id)).amax(1, keepdim=True))
    elif pools or (isinstance(columns, int) and columns == 1):
        shown = shown | (slot == slot[-1])
    starts = real & False if call.batch.documents is None else call.batch.documents.starts
    read = {"shown": shown, "real": real, "scored": scored, "ids": ids, "starts": starts}
    host = as_arrays(**read, columns=columns, **by_slot(call, backbone))
    is_a_count = np.ndim(host["columns"]) == 0
    return host | ({"columns": slice(-int(host["columns"]), None)} if is_a_count else {})


def _scored(call: Call, real: Tensor) -> Tensor:
    """The slots that predict a label, by the labels of this call and of those around it."""
    marks = torch.zeros_like(real)
    for caller in call.callers():
        for name in ("labels", "shift_labels"):
            labels = caller.given.get(name)
            if isinstance(labels, Tensor) and labels.shape == real.shape:
                own = labels.to(real.device) != caller.ignored_label
                shifts = name == "labels" and models.shifts_labels(caller.model)
                marks = marks | (pad(own, (-1, 1)) if shifts else own)
    return marks


def _layout(config: Any, host: dict[str, Any], keeps_holes: bool, shares: bool) -> Layout | None:
    """None if packing would save nothing."""
    kept, real, positions = host["shown"].copy(), host["real"], host["position_ids"]
    if models.rope_threshold(config) is not None:  # the highest position sets every rotation
        kept.flat[positions.argmax()] = True
    if keeps_holes:  # a window counts them
        kept = (kept.cumsum(1) > 0) & (kept[:, ::-1].cumsum(1)[:, ::-1] > 0)
    if not kept.any():
        return None
    starts, keys = host["starts"], None
    if shares and host["ids"] is not None and not starts[:, 1:].any():
        keys = [host["ids"], positions.astype(np.float64).view(np.int64)]
    layout = lay_out(kept, real, starts, keys)
    return layout if 1 < len(layout.slots) < kept.size else None
