"""Cuts a mixer's arguments into those of each group of rows, and joins the groups' results."""

import dataclasses
from collections.abc import MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from varattn.backends.forest import Indices
from varattn.hf.forward.batch import BOUNDARY_KEYWORDS
from varattn.hf.masks.mask import UNFIT, Mask
from varattn.hf.masks.tensor import MaskTensor, mask_in
from varattn.hf.mixers.groups import Group, Grouping
from varattn.hf.rows import Marks, take, to_device

# A layer's own code reads these, and its first argument, so they are packed with it.
FOR_THE_LAYER = (
    *("block_states", "input_ids", "original_hidden_states", "ple_input_ids", "query_states"),
    *("messages", "prev_router_hidden_states", "prev_topk_indices"),
)
SOURCES = ("encoder_hidden_states", "key_value_states")
_MASKS = ("attention_mask", "conv_mask", "encoder_attention_mask", "mask")
# The last axes of what a backbone makes for padded rows: b for the rows, q for the queries and k
# for the keys. With Q and K a value depends only on their distance, so any square will do.
_AXES = {
    "position_ids": "bq",
    "position_embeddings": "bq.",
    "sinusoidal_pos": "q.",
    "alibi": "b.k",
    **dict.fromkeys(("position_bias", "relative_distance", "relative_pos"), "b.QK"),
    **dict.fromkeys(("attn_prompt", "rel_embeddings"), ""),
}
_MASK_AXES = {2: "bk", 3: "bqk", 4: "b.qk"}
_UNKNOWN = "varattn cannot split this model's {} by document; pad the batch, and turn autopack off"


@dataclasses.dataclass
class Cutter:
    """For one call of a mixer."""

    grouping: Grouping
    slots: tuple[int, ...]  # the first two axes of an argument that has a value for each token
    real: Marks  # for each packed token: false if it is masked
    batch: tuple[int, ...] | None  # the shape of the padded batch, if the backbone ran on that
    named: tuple[str, ...]  # the mixer's parameters. Other keywords only pass through it.

    def each(self, name: str, x: Any) -> list[Any]:
        """The argument, for each group."""
        groups = self.grouping.groups
        if name == "shared_kv_states" and x is not None and len(groups) > 1:
            # A layer leaves its keys there for later ones, so each group needs a store of its own.
            return [x.setdefault(f"group {n}", type(x)()) for n in range(len(groups))]
        if type(x) in (tuple, list) and x:
            return list(map(type(x), zip(*(self.each(name, y) for y in x), strict=True)))
        if type(x) is dict and x:
            values = self.each(name, list(x.values()))
            return [dict(zip(x, y, strict=True)) for y in values]
        if name in (*BOUNDARY_KEYWORDS, "cache_position"):
            return [None] * len(groups)
        if not isinstance(x, (Tensor, Mask)):
            if isinstance(x, MutableMapping) and name in self.named and len(groups) > 1:
                raise NotImplementedError(_UNKNOWN.format(name))
            return [x] * len(groups)
        if self.batch is None and name in _MASKS:
            return [self._mask_of_rows(x, group) for group in groups]
        if self.batch is not None and name in _MASKS:
            return [self._cropped_mask(x, group) for group in groups]
        assert isinstance(x, Tensor)
        if self.batch is not None and name in _AXES:
            return [self._cropped(x, _AXES[name], group) for group in groups]
        if name in SOURCES:
            slots = np.arange(x.shape[:2].numel()).reshape(x.shape[:2])
            return _gathered(x, [slots[group.rows, group.keys] for group in groups])
        if x.shape[1:2] == self.slots[1:] and len(x) in (1, self.slots[0]):
            return _gathered(x.expand(*self.slots, *x.shape[2:]), [y.tokens for y in groups])
        if name in self.named:
            raise NotImplementedError(_UNKNOWN.format(name))
        return [x] * len(groups)

    def _mask_of_rows(self, x: Any, group: Group) -> Tensor:
        """In the form that the backbone gave the packed row's."""
        if mask_in(x) or x.ndim > 2:
            raise NotImplementedError(UNFIT)
        real = to_device(self.real[group.tokens] & (group.tokens >= 0), x.device)
        # An indexer's mask counts the real tokens before each slot, and after the last.
        return real.to(x.dtype) if x.shape == self.slots else pad(real.cumsum(1), (1, 0))

    def _cropped_mask(self, x: Any, group: Group) -> Any:
        if (mask := mask_in(x)) is None:
            # An indexer's mask has one more entry than there are slots.
            counts = self.batch is not None and x.shape[1:] == (self.batch[1] + 1,)
            if counts and group.keys is group.columns and group.keys.stop:
                group = group._replace(keys=slice(group.keys.start, group.keys.stop + 1))
            return self._cropped(x, _MASK_AXES[x.ndim], group)
        if id(group) not in mask.plans:  # the layers share it, and so its plan
            mask.plans[id(group)] = group, self._cropped_description(mask, group)
        return MaskTensor(mask.plans[id(group)][1], mask.device)

    def _cropped_description(self, mask: Mask, group: Group) -> Mask:
        def crop(x: Any, axes: str) -> Any:
            return None if x is None else self._cropped(x, axes, group)

        pattern, build = mask.pattern, mask.build
        if pattern is not None:
            origin = crop(pattern.chunk_origin, "b")
            pattern = dataclasses.replace(
                pattern,
                groups=crop(pattern.groups, "bq"),
                images=crop(pattern.images, "bk"),
                chunk_origin=None if origin is None else origin - (group.keys.start or 0),
            )
        rows, queries = group.tokens.shape
        shape = rows, queries, len(range(mask.keys)[group.keys]), mask.device, mask.first_query
        whole = build and (lambda: crop(build(), "b.qk"))
        return Mask(*shape, pattern, whole, crop(mask.real, "bk"), mask.packable, settled=True)

    def _cropped(self, x: Tensor, axes: str, group: Group) -> Tensor:
        assert self.batch is not None
        rows, keys = self.batch[0], group.keys
        square = slice(None) if keys.stop is None else slice(-group.tokens.shape[1], None)
        parts = {"q": group.columns, "k": keys, "Q": square, "K": square}
        for axis, letter in zip(range(-1, -x.ndim - 1, -1), axes[::-1], strict=False):
            if letter in parts and x.shape[axis] > 1:
                x = x.movedim(axis, 0)[parts[letter]].movedim(0, axis)
            elif letter == "b" and x.shape[axis] >= rows:
                heads = x.shape[axis] // rows  # BLOOM's slopes have one axis for both
                index = group.rows[:, None] * heads + np.arange(heads)
                x = take(x, index.flatten(), x.ndim + axis)
        return x

    def joined(self, results: list[Any]) -> Any:
        """What the mixer would have returned for the packed tokens."""
        if isinstance(results[0], Tensor):
            rows = torch.cat([x.flatten(0, 1) for x in results])
            return take(rows, self.grouping.places).unflatten(0, self.slots)
        group, axes, parts = self.grouping.groups[0], results[0][0].ndim, []
        for each in zip(*results, strict=True):
            x = each[0]
            if isinstance(x, Tensor) and x.ndim == axes and x.shape[:2] == group.tokens.shape:
                parts.append(self.joined(list(each)))
            else:  # T5 hands its bias on to later layers, and the widest group's serves all
                parts.append(x if group.keys is group.columns else None)
        return type(results[0])(parts)


def _gathered(x: Tensor, slots: list[Indices]) -> list[Tensor]:
    """One gather serves all the groups. A pad gets some token's value, which nothing reads."""
    flat = take(x.flatten(0, 1), np.concatenate([y.flatten() for y in slots]).clip(min=0))
    parts = flat.split_with_sizes([y.size for y in slots])
    return [part.unflatten(0, y.shape) for part, y in zip(parts, slots, strict=True)]
