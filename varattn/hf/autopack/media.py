"""Which rows may share an image or a sound. Equal ids do not make equal images."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from varattn.backends.forest import Indices
from varattn.hf.activations import tensors_in
from varattn.hf.autopack import causes, inputs
from varattn.hf.forward.call import Call
from varattn.hf.rows import as_arrays, to_device
from varattn.internals import modules_in

_MEDIA = ("image", "video", "audio")  # in the names of a config's placeholder tokens


def identities(call: Call, outer: Call, ids: Indices) -> Indices | None:
    """(B, T): equal where the text model's inputs are, and for an image only if all of it is.

    `outer` is the call that merged them. None if equal inputs may need different gradients.
    """
    watched = any(x.requires_grad for _, x in tensors_in(outer.given))
    if watched or causes.hook_in(modules_in(outer.model)) or call.batch.tokens.ndim != 3:
        return None
    patterns = [mask.pattern for mask in inputs.ready_masks(call) if mask and mask.pattern]
    blocks = {str(n): x.images for n, x in enumerate(patterns) if x.images is not None}
    host = as_arrays(hashes=_hashes(call.batch.tokens), **blocks)
    hashes, is_media = host.pop("hashes"), np.isin(ids, _placeholders(outer.model.config))
    # A projector that starts at zero gives all images the same features, but not the same gradient.
    is_blank = is_media[:, 1:] & is_media[:, :-1] & (hashes[:, 1:] == hashes[:, :-1])
    if call.batch.tokens.requires_grad and is_blank.any():
        return None
    for numbers in host.values():
        is_media |= numbers[:, : ids.shape[1]] >= 0
    # Each slot of a run gets the sum of its hashes, each with a factor for its place.
    follows = np.pad(is_media[:, 1:] & is_media[:, :-1], ((0, 0), (1, 0))).flatten()
    firsts, run = np.flatnonzero(~follows), np.cumsum(~follows) - 1
    weights = _factors(ids.shape[1], 1)[np.arange(ids.size) - firsts[run]]
    return np.add.reduceat(hashes.flatten() * weights, firsts)[run].reshape(ids.shape)


def _placeholders(config: Any) -> list[int]:
    names = (x for x in config.to_dict() if "token_i" in x and any(y in x for y in _MEDIA))
    return [x for name in names if isinstance(x := getattr(config, name), int)]


def _factors(count: int, seed: int) -> Indices:
    return np.random.default_rng(seed).integers(2**63, size=count) | 1


def _hashes(vectors: Tensor) -> Tensor:
    """64 bits for each slot's vector. One row at a time keeps the integers small in memory."""
    bits = vectors.detach().contiguous().view(torch.int16)
    factors = to_device(_factors(bits.shape[2], 0), bits.device)
    return torch.stack([(row * factors).sum(1) for row in bits])
