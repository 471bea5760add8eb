"""Moves tokens between a padded batch and a pack."""

from einops import rearrange, repeat
from torch import Tensor

from varattn.api.packing import pad_input, unpad_input

__all__ = [
    "index_first_axis",
    "index_put_first_axis",
    "pad_input",
    "rearrange",
    "repeat",
    "unpad_input",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """The reverse, with zeros in the other rows."""
    return pad_input(values, indices, 1, first_axis_dim)[0]
