"""Moves tokens between a padded batch and a packed row, with no wait for the device."""

import numpy as np
import torch
from torch import Tensor

from varattn.backends.forest import Indices


def take(x: Tensor, index: Indices, dim: int = 0) -> Tensor:
    """`index_select`, whose gradient sums a repeated entry's shares in a fixed order."""
    on_device = torch.from_numpy(index).to(x.device, non_blocking=x.is_cuda)
    # Each of these two has a gradient that uses atomics on the other's device.
    return x.index_select(dim, on_device) if x.is_cpu else x[(slice(None),) * dim + (on_device,)]


def spread(x: Tensor, tokens: Indices, dim: int = 0) -> Tensor:
    """Put the axes of `tokens` in the place of x's axis `dim`. A token of -1 gives zeros."""
    flat = tokens.flatten()
    empty = torch.from_numpy(np.flatnonzero(flat < 0)).to(x.device, non_blocking=x.is_cuda)
    filled = take(x, flat.clip(min=0), dim)
    if len(empty):
        filled.index_fill_(dim, empty, 0)
    return filled.unflatten(dim, tokens.shape)
