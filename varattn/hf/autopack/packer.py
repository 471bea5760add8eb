"""Packs a backbone's inputs, and gives its outputs back padded."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from varattn import tracing
from varattn.backends.forest import Indices
from varattn.hf import adapters, model_table, screening
from varattn.hf.autopack import heads, limits
from varattn.hf.autopack.layout import Layout, lay_out
from varattn.hf.autopack.moves import spread, take
from varattn.hf.batches import Batch
from varattn.hf.inputs import CACHES, Inputs
from varattn.hf.mask import PackedRow
from varattn.hf.model_table import Head
from varattn.hf.transfer import on_the_host


class NoCache:
    """Stands where a cache would be. With None there, a next step would lose its context unseen."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            "varattn.autopack kept no cache of this batch; call the model with use_cache=True"
        )


class _Unpacking(NamedTuple):
    tokens: Indices  # (B, T): the packed token whose results each slot gets, or -1 for zeros
    length: int  # of the packed row
    as_a_tuple: bool
    owes_a_cache: bool


class Packer:
    """What autopack gives each transformers model in a model. `batches` calls it.

    `head` is that of the whole model, for a backbone that is called by itself.
    """

    def __init__(self, part: Any, head: Head, share_prefixes: bool, warner: limits.Warner) -> None:
        self.head, self.share_prefixes, self.warner = head, share_prefixes, warner
        self.is_backbone = limits.is_backbone(part)
        decoder = part if part.config.get_text_config() is part.config else part.get_decoder()
        flags = [x.is_causal for x in decoder.modules() if hasattr(x, "is_causal")]
        self.causal = bool(flags) and all(flags)
        self.reach = model_table.least_reach(part.config.get_text_config().to_dict())

    def enter(self, noted: Batch, inputs: Inputs) -> dict[str, Any]:
        """The arguments that are to change."""
        if not self.is_backbone or noted.module is not noted.model:
            outermost = noted.module is noted.model is noted.callers()[-1].model  # but for PEFT's
            as_a_tuple = _wants_a_tuple(noted.model, inputs.given)
            if outermost and not as_a_tuple and tracing.values_are_known():
                noted.scored = heads.Scored.in_call(inputs.given, inputs.tokens)
            return {} if noted.scored is None else {"labels": noted.scored.labels}

        callers = noted.callers()
        asked = callers[-1].inputs or inputs  # what the user passed
        already_packed = inputs.documents.cu_seq_lens is not None
        if noted.has_a_cache or asked.given.get("use_cache") or already_packed:
            return {}
        if any(caller.has_tried for caller in callers):
            return {}
        noted.has_tried = True  # so that an inner backbone does not try again
        head = self.head if noted.outer is None else screening.head_of(noted.outer.model)
        cause = limits.of_the_call(noted.model, head, inputs, _adapters_of(callers))
        if cause is None and asked.given.get("adapter_names") is not None:
            cause = "adapter_names gives each row an adapter of its own"
        if cause is not None:
            self.warner.warn(cause)
            return {}
        return self._pack(noted, inputs, asked, head)

    def leave(self, noted: Batch, output: Any) -> Any:
        if noted.unpacking is not None:
            output = _unpacked(noted.model, noted.unpacking, output)
        if noted.scored is not None:
            return _changed(output, {name: noted.scored.padded(x) for name, x in output.items()})
        scored = None if noted.outer is None else noted.outer.scored
        if scored is not None:
            hidden_states = scored.hidden_states(output.last_hidden_state)
            return _changed(output, {"last_hidden_state": hidden_states})
        return output

    def _pack(self, noted: Batch, inputs: Inputs, asked: Inputs, head: Head) -> dict[str, Any]:
        model, given, (batch, width) = noted.model, inputs.given, inputs.tokens.shape[:2]
        config, device = model.config.get_text_config(), inputs.tokens.device
        causal = (
            self.causal
            and getattr(config, "is_causal", True)
            and given.get("is_causal") is not False
        )
        mask, ids = given.get("attention_mask"), given.get("input_ids")
        real = (
            torch.ones(1, 1, dtype=torch.bool, device=device)
            if mask is None
            else mask.to(device) != 0
        )
        real, positions = real.expand(batch, width), given.get("position_ids")
        if positions is None:
            positions = model_table.default_positions(model, inputs.tokens, real)
        types = {name: given[name] for name in limits.TOKEN_TYPES if given.get(name) is not None}
        by_slot = {
            name: x.to(device).expand(batch, width)
            for name, x in {**types, "position_ids": positions}.items()
        }
        shown = real | _labelled(noted, asked, real) | _pooled(model, head, causal, ids, real)

        columns = asked.given.get("logits_to_keep", 0)
        read = {
            "shown": shown,
            "real": real,
            "ids": ids,
            "starts": inputs.starts,
            "columns": columns,
        }
        host = on_the_host(read | by_slot)  # the one wait for the device
        host = {name: _array(x) if torch.is_tensor(x) else x for name, x in host.items()}
        if causal and any(host[name].any() for name in types):
            self.warner.warn(f"{next(iter(types))} may mark tokens that are attended both ways")
            return {}
        if mask is None and (np.diff(host["position_ids"]) != 1).any():
            return {}  # it has no padding, and its position ids may cut it into documents

        keeps_holes = self.reach < width
        layout = _layout(config, host, keeps_holes, self.share_prefixes and causal)
        if layout is None:
            return {}
        count = len(layout.slots)
        if fault := model_table.quirks(config).fault(config, max(count, width)):
            self.warner.warn(fault)
            return {}

        tokens = np.where(host["shown"], layout.tokens, -1)
        as_a_tuple = _wants_a_tuple(model, given)
        caches = asked.given.get("use_cache") is None and getattr(config, "use_cache", False)
        noted.unpacking = _Unpacking(
            tokens, count, as_a_tuple, causal and caches and not model.training
        )
        noted.row = PackedRow(layout.sequences, count, width, layout.shares, keeps_holes)
        _expect_the_head(noted.outer, tokens, host["columns"])

        by_slot["attention_mask"] = real if mask is None else mask.expand(batch, width)
        by_slot["inputs_embeds" if ids is None else "input_ids"] = inputs.tokens
        changes: dict[str, Any] = {
            name: take(x.flatten(0, 1), layout.slots)[None] for name, x in by_slot.items()
        }
        if given.get("seq_idx") is not None:
            changes["seq_idx"] = None
        return changes | {"use_cache": False, "return_dict": True}


def _wants_a_tuple(model: Any, given: dict[str, Any]) -> bool:
    """`return_dict=None`, which PEFT passes, leaves the choice to the config."""
    asked = given.get("return_dict")
    return not (model.config.return_dict if asked is None else asked)


def _array(x: Tensor) -> Any:
    return (x.double() if x.is_floating_point() else x).detach().numpy()


def _adapters_of(callers: list[Batch]) -> list[Any]:
    """PEFT's active settings, by its wrapper if that was called, or else all that were loaded."""
    for caller in callers:
        if caller.module is not caller.model and caller.inputs is not None:
            return adapters.active_settings(caller.module, caller.inputs.given)
    return [x for caller in callers for x in getattr(caller.model, "peft_config", {}).values()]


def _labelled(noted: Batch, asked: Inputs, real: Tensor) -> Tensor:
    """The slots that predict a label."""
    model, marks = noted.callers()[-1].model, torch.zeros_like(real)
    shifts = model_table.shifts_labels(model)
    for name in ("labels", "shift_labels"):
        labels = asked.given.get(name)
        if isinstance(labels, Tensor) and labels.shape == real.shape:
            marks = labels.to(real.device) != -100
            marks = pad(marks, (-1, 1)) if shifts and name == "labels" else marks
    return marks


def _pooled(model: Any, head: Head, causal: bool, ids: Tensor | None, real: Tensor) -> Tensor:
    """The slot that a pooling head reads, masked or not: the first, or the last but for pads."""
    slot = torch.arange(real.shape[1], device=real.device)
    if head is not Head.PER_ROW and getattr(model, "pooler", None) is None:
        return slot < 0
    pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)
    if not causal or hasattr(model, "pooler"):
        return slot == 0
    if ids is None or pad_id is None:
        return slot == slot[-1]
    return slot == (slot * (ids != pad_id)).amax(1, keepdim=True)


def _layout(config: Any, host: dict[str, Any], keeps_holes: bool, shares: bool) -> Layout | None:
    """None if packing would save nothing."""
    kept, positions, starts = host["shown"].copy(), host["position_ids"], host["starts"]
    if model_table.rope_threshold(config) is not None:  # the highest position sets every rotation
        kept.flat[positions.argmax()] = True
    if keeps_holes:  # a window counts them
        kept = (kept.cumsum(1) > 0) & (kept[:, ::-1].cumsum(1)[:, ::-1] > 0)
    if not kept.any():
        return None
    starts = np.zeros_like(kept) if starts is None else starts
    keys = None
    if shares and host["ids"] is not None and not starts[:, 1:].any():
        keys = [host["ids"], positions.astype(np.float64).view(np.int64)]
    layout = lay_out(kept, host["real"], starts, keys)
    return layout if 1 < len(layout.slots) < kept.size else None


def _expect_the_head(outer: Batch | None, tokens: Indices, columns: Any) -> None:
    if outer is not None and model_table.has_upstream_forward(type(outer.model)):
        columns = slice(-(columns or 0), None) if np.ndim(columns) == 0 else columns
        outer.head = heads.expect(outer.model, tokens[:, columns])


def _unpacked(model: Any, how: _Unpacking, output: Any) -> Any:
    def padded(x: Any) -> Any:
        if isinstance(x, (tuple, list)):
            return type(x)(map(padded, x))
        if not isinstance(x, Tensor):
            return x
        for dim in (0, 1):  # a few models stack several streams of hidden states
            if x.shape[dim : dim + 2] == (1, how.length):
                return spread(x.squeeze(dim), how.tokens, dim)
        # A router's logits have one axis for all the slots.
        return spread(x, how.tokens.flatten()) if x.shape[:1] == (how.length,) else x

    changes = {name: padded(x) for name, x in output.items() if name != "pooler_output"}
    if output.get("pooler_output") is not None:
        changes["pooler_output"] = model_table.pooled(model, changes["last_hidden_state"])
    if how.owes_a_cache:
        fields = (field.name for field in dataclasses.fields(output))
        changes |= {name: NoCache() for name in fields if name in CACHES}
    output = _changed(output, changes)
    return output.to_tuple() if how.as_a_tuple else output


def _changed(output: Any, changes: dict[str, Any]) -> Any:
    """A new ModelOutput, so that its keys keep the order of its fields."""
    return type(output)(**{**output, **changes})
