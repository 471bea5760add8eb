"""Moves tokens between a padded batch and a pack."""

import torch
from einops import rearrange, repeat
from torch import Tensor

from varattn.api.packing import boundaries_of, longest, pad_input, unpad_input

__all__ = [
    "index_first_axis",
    "index_put_first_axis",
    "pad_input",
    "rearrange",
    "repeat",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """The reverse, with zeros in the other rows."""
    return pad_input(values, indices, 1, first_axis_dim)[0]


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """`unpad_input`, less `seqused`, for rows that each hold several sequences and then pads.

    Each row of the (B, S) mask lists its sequences' lengths, and is 0 elsewhere.
    """
    lengths = attention_mask_in_length.long()
    totals, slots = lengths.sum(1, keepdim=True), lengths.shape[1]
    if (lengths < 0).any() or (totals > slots).any():
        raise ValueError(
            f"attention_mask_in_length must hold lengths of at least 0, whose sum in each row is "
            f"at most its {slots} slots"
        )
    real = torch.arange(slots, device=lengths.device) < totals
    packed, indices, *_ = unpad_input(hidden_states, real)
    lengths = lengths[lengths > 0]
    return packed, indices, boundaries_of(lengths), longest(lengths)
