"""Decides, from one read of a padded batch, which slots to compute and where each goes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from varattn import tracing
from varattn.backends.call import UNBOUNDED
from varattn.hf import NAME, models
from varattn.hf.autopack import cache, causes, inputs, media
from varattn.hf.autopack.decisions import Later, Packing, Padded, Readers
from varattn.hf.autopack.layout import Layout, lay_out
from varattn.hf.forward.batch import cache_in
from varattn.hf.forward.call import Call, thread
from varattn.hf.masks.mask import PackedRow
from varattn.hf.mixers import table
from varattn.hf.mixers.rows import Rows
from varattn.hf.models import Head
from varattn.hf.rows import Marks, as_arrays
from varattn.internals import has_backward_hooks, is_one_graph, modules_in

_READS_PADS = (
    "its head or its forward reads the hidden states of pads, or could not be tested for that; "
    "mask them there, or call autopack on its base model alone"
)


def plan(
    call: Call, backbone: Any, readers: Readers, shares: bool, later: Later | None, by_layer: bool
) -> Packing | Padded:
    config, outer = backbone.config.get_text_config(), call if later is None else later.call
    decoder = backbone if config is backbone.config else backbone.get_decoder()
    modules = _that_see_the_row(backbone, decoder, by_layer)
    mixers = table.mixers_in(decoder, by_layer) if by_layer or models.needs_rows(config) else []
    unfound = None if mixers else models.mixing_layers(config)
    if cause := unfound or causes.of_the_code(backbone, modules):
        return Padded(cause)
    whole_graphs = (x for x in modules_in(decoder) if mixers and is_one_graph(x))
    if any(set(modules_in(x)[1:]).intersection(mixers) for x in whole_graphs):
        return Padded(
            "some of its layers cannot run on a packed row under fullgraph=True; compile it "
            "without that option"
        )
    attention = [x for mixer in mixers for x in modules_in(mixer)] if by_layer else modules
    causal = models.is_causal(attention, config) and call.setting("is_causal") is not False
    crosses = call.given.get("encoder_hidden_states") is not None
    decodes = causal or crosses or getattr(config, "is_decoder", True)
    whole = by_layer and decodes and cache.is_asked_for(call)
    host = _read(call, backbone, outer, readers.head, causal, whole)
    if padded := _by_its_values(call, host, readers, causal and later is None):
        return padded

    width, compiled = host["real"].shape[1], tracing.has_left_a_graph()
    if compiled:  # or there would be a graph for each width
        width = getattr(config, "attention_chunk_size", None) or UNBOUNDED
    # A window counts a hole in the mask, and a recurrence steps over it.
    keeps_holes = not by_layer and models.least_reach(config.to_dict()) < width
    keeps_holes = keeps_holes or any(map(table.is_recurrent, mixers))
    kept = _kept(config, host, keeps_holes, by_layer)
    has_left_pads = not host["real"][:, 0].all()
    host["pads_reach"] = (whole or has_left_pads) and table.left_pads_matter(config, mixers)
    if host["pads_reach"]:  # a cache holds what the right pads leave too
        kept = kept[:, ::-1].cumsum(1)[:, ::-1] >= int(not whole)
    if not kept.any():
        return Padded()
    if has_left_pads and config.model_type in table.MASK_NO_PADS and not _gives_zeros(config):
        return Padded('under eager attention its left pads reach real tokens; load it with "sdpa"')

    has_ids, embedding = outer.batch.tokens.ndim == 2, models.embedding_of(backbone)
    is_plain = not has_ids or causes.is_a_plain_lookup(backbone, embedding)
    shares = shares and causal and is_plain and not crosses and not causes.unplaced(call)
    # What runs before the layers may have hooks then, and treat equal rows differently.
    shares = shares and not (by_layer and causes.of_the_code(backbone, modules_in(backbone)[1:]))
    layout = _layout(call, outer, host, kept, shares, by_layer)
    count = len(layout.slots)
    # A batch with nothing to drop would need a graph of its own, and its source may have pads.
    packs_anyway = compiled or (crosses and not host["source"].all())
    if count < 2 or (count == kept.size and not packs_anyway):
        return Padded()
    if not by_layer and (fault := models.fault(config, count)):
        return Padded(fault)

    length = None if compiled else count
    checkpoints = any(x.__dict__.get("gradient_checkpointing") and x.training for x in modules)
    return Packing(
        backbone,
        layout,
        np.where(host["shown"], layout.tokens, -1),
        None if by_layer else PackedRow(layout.cuts(), length, width, layout.shares, keeps_holes),
        _rows(call, decoder, mixers, layout, host, by_layer, whole) if mixers else None,
        may_cache=decodes and not (torch.is_grad_enabled() and checkpoints),
        plain_embedding=is_plain or call.batch.tokens.ndim == 3,
        scored=host["scored"],
        columns=host["columns"],
    )


def _by_its_values(call: Call, host: Any, readers: Readers, makes_masks: bool) -> Padded | None:
    """`makes_masks` says that the backbone is causal, and is not handed masks for its images."""
    real, positions = host["real"], host["position_ids"]
    if makes_masks and any(host[name].any() for name in inputs.TOKEN_TYPES if name in host):
        return Padded("token_type_ids may mark tokens with bidirectional attention")
    has_images_axes = positions.shape[2] == 3
    if call.batch.mask is None and not has_images_axes and (np.diff(positions[..., 0]) != 1).any():
        return Padded()  # it has no padding, and its position ids may cut it into documents
    has_pads = {"left": not real[:, 0].all(), "right": not real[:, -1].all()}
    return Padded(_READS_PADS) if any(has_pads[side] for side in readers.sides) else None


def _that_see_the_row(backbone: Any, decoder: Any, by_layer: bool) -> list[Any]:
    if by_layer:
        return [x for layer in table.layers_of(decoder) for x in modules_in(layer)]
    # The embedding's forward hooks see the padded batch. So do the backbone's own, unless a library
    # has replaced its forward, when our wrapper may stand outside them.
    embedding = models.embedding_of(backbone)
    spared = None if embedding is None or has_backward_hooks(embedding) else embedding
    modules = modules_in(decoder, but=spared)[decoder is backbone :]
    return modules + ([backbone] if "forward" in vars(backbone) else [])


def _read(
    call: Call, backbone: Any, with_ids: Call, head: Head, causal: bool, whole: bool
) -> dict[str, Any]:
    """All that the layout depends on, after one wait for the device."""
    real, source, pad_id = call.batch.real, causes.source_of(call), models.pad_id(backbone)
    ids = next(
        (x.batch.tokens for x in (call, with_ids) if x.batch.tokens.shape == real.shape), None
    )
    slot, scored = torch.arange(real.shape[1], device=real.device), _scored(call, real)
    if source is not None and scored is not None and ids is not None and not whole:
        # A target seldom has a mask. Its pads are those at its end that have no label.
        needed = scored | (slot == 0) | (pad_id is None or ids != pad_id)
        real = real & (slot <= (slot * needed).amax(1, keepdim=True))
    scored = torch.zeros_like(real) if scored is None else scored
    kept = (x.given.get("logits_to_keep") for x in call.callers())
    columns = next((x for x in kept if x is not None), 0)
    # The slots whose results someone may read, masked or not.
    shown, pools = real | scored, head is Head.PER_ROW
    if source is None and models.has_a_source(with_ids.model):
        shown = shown | ~real.any(1, keepdim=True)  # a decoder attends to all of an empty source
    if getattr(backbone, "pooler", None) is not None or (pools and not causal):
        shown = shown | (slot == 0)
    if pools and ids is not None and pad_id is not None:
        shown = shown | (slot == (slot * (ids != pad_id)).amax(1, keepdim=True))
    elif pools or (isinstance(columns, int) and columns == 1) or thread.now.generating:
        shown = shown | (slot == slot[-1])
    reads_a_pad = (shown & ~real).any(1)
    predicts = causal or getattr(backbone.config, "is_decoder", False)
    if predicts and not pools and not thread.now.generating:
        shown = shown | pad(real, (-1, 1))  # a loss outside the model reads the slot before a token
    starts = real & False if call.batch.documents is None else call.batch.firsts()
    read: dict[str, Any] = {
        "shown": shown,
        "real": real,
        "scored": scored,
        "ids": ids,
        "starts": starts,
    }
    read |= {"reads_a_pad": reads_a_pad, "source": source, "columns": columns}
    host = as_arrays(**read, **inputs.by_slot(call, backbone))
    is_a_count = np.ndim(host["columns"]) == 0
    return host | ({"columns": slice(-int(host["columns"]), None)} if is_a_count else {})


def _scored(call: Call, real: Tensor) -> Tensor | None:
    """The slots that predict a label, by the labels of this call and of those around it."""
    marks = None
    for caller in call.callers():
        for name in ("labels", "shift_labels"):
            labels = caller.given.get(name)
            if isinstance(labels, Tensor) and labels.shape == real.shape:
                own = labels.to(real.device) != caller.ignored_label
                shifts = name == "labels" and models.shifts_labels(caller.model)
                own = pad(own, (-1, 1)) if shifts else own
                marks = own if marks is None else marks | own
    return marks


def _kept(config: Any, host: dict[str, Any], keeps_holes: bool, by_layer: bool) -> Marks:
    """The slots that must be computed."""
    kept = host["shown"].copy()
    if models.rope_threshold(config) is not None:  # the highest position sets every rotation
        kept.flat[host["position_ids"].max(2).argmax()] = True
    if keeps_holes:
        kept = (kept.cumsum(1) > 0) & (kept[:, ::-1].cumsum(1)[:, ::-1] > 0)
    if by_layer and not _gives_zeros(config):
        kept[host["reads_a_pad"]] = True  # as that pad may see no key
    return kept


def _gives_zeros(config: Any) -> bool:
    """For a token that sees no key. Under eager attention it attends to every slot of its row."""
    is_fused = config._attn_implementation in (NAME, "sdpa")
    return is_fused and config.model_type not in table.COMPUTE_ON_MASKS


def _layout(
    call: Call, outer: Call, host: dict[str, Any], kept: Marks, shares: bool, by_layer: bool
) -> Layout:
    real, starts, ids = host["real"], host["starts"], host["ids"]
    if shares and ids is not None and not starts[:, 1:].any():
        keys = [ids, *np.moveaxis(host["position_ids"].astype(np.float64).view(np.int64), 2, 0)]
        keys += [np.indices(ids.shape)[1]] if by_layer else []  # its masks go by the slot
        layout = lay_out(kept, real, starts, keys, host["pads_reach"])
        if not layout.shares:
            return layout
        # With dropout, each row needs its own draw.
        if not causes.draws_at_random(outer, call.model.config.get_text_config()):
            if outer is call or call.batch.tokens.ndim == 2:
                return layout
            if (identities := media.identities(call, outer, ids)) is not None:
                return lay_out(kept, real, starts, [*keys, identities], host["pads_reach"])
    return lay_out(kept, real, starts, None)


def _rows(
    call: Call, stack: Any, mixers: Any, layout: Layout, host: Any, by_layer: bool, whole: bool
) -> Rows:
    """A document's row is its path through the shared prefixes, if it has a token of its own."""
    tokens, shape, real = layout.tokens, (1, len(layout.slots)), host["real"].flat[layout.slots]
    owners, device = np.unique(layout.slots // tokens.shape[1]), call.batch.real.device
    if not by_layer:
        cuts = (np.flatnonzero(host["starts"][row]) for row in owners)
        paths = [
            x[x >= 0]
            for row, at in zip(owners, cuts, strict=True)
            for x in np.split(tokens[row], at)
        ]
        return Rows(mixers, shape, dict(enumerate(filter(len, paths))), real, device)
    if whole:  # equal rows run once, if their cache can be copied afterwards
        copies = type(cache_in(call.given)) is DynamicCache
        copies = copies and stack.config.model_type not in table.KEEP_STATE_IN_LAYERS
        distinct = np.unique(tokens, axis=0, return_index=True)[1]
        owners = np.sort(distinct) if copies else np.arange(len(tokens))
    for_layers = table.layers_of(stack), layout.slots, tokens, host["source"], whole
    return Rows(mixers, shape, {row: tokens[row] for row in owners}, real, device, *for_layers)
