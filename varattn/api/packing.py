"""Between padded batches and packs."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from varattn import tracing
from varattn.plan.checks import require_integer, require_tensor


def cu_seqlens_from_position_ids(position_ids: Tensor) -> tuple[Tensor, int]:
    """The int32 boundaries of the documents in (T,) or (B, T) position ids, and the longest length.

    The boundaries index the flattened tokens. A document starts at each row's start and wherever
    an id is not greater than the one before it. This waits for the device.
    """
    require_tensor("position_ids", position_ids)
    if position_ids.ndim not in (1, 2):
        raise ValueError(
            f"position_ids has shape {tuple(position_ids.shape)}; it must be (tokens) or "
            "(batch, tokens)"
        )
    if position_ids.is_floating_point() or position_ids.dtype == torch.bool:
        raise TypeError(f"position_ids is {position_ids.dtype}; it must have an integer dtype")
    starts = torch.ones_like(position_ids, dtype=torch.bool)
    starts[..., 1:] = position_ids[..., 1:] <= position_ids[..., :-1]
    cu_seqlens = boundaries_at(starts)
    return cu_seqlens, longest(cu_seqlens.diff())


def boundaries_at(starts: Tensor) -> Tensor:
    """The int32 boundaries of the flattened tokens, cut wherever `starts` is true."""
    return pad(starts.flatten(), (0, 1), value=True).nonzero().flatten().int()


def boundaries_of(lengths: Tensor) -> Tensor:
    """The int32 boundaries of sequences of these lengths."""
    return pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def longest(lengths: Tensor) -> int:
    """The greatest of the lengths, or 0 if there are none."""
    return int(lengths.max()) if len(lengths) else 0


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens of a padded (B, S, ...) batch.

    `attention_mask` (B, S) marks the real tokens. `unused_mask` marks slots that are kept in the
    pack but not used; they must follow their row's real tokens.

    Returns:
        The pack (T, ...), its tokens' indices in the flattened batch, `cu_seqlens`, `max_seqlen`
        and `seqused`.
    """
    require_tensor("hidden_states", hidden_states)
    if hidden_states.ndim < 2:
        raise ValueError(
            f"hidden_states has shape {tuple(hidden_states.shape)}; it must be (batch, tokens, ...)"
        )
    kept = real = _as_mask("attention_mask", attention_mask, hidden_states)
    if unused_mask is not None:
        unused = _as_mask("unused_mask", unused_mask, hidden_states)
        if (real & (unused.cumsum(1) > 0)).any():
            raise ValueError(
                "unused_mask marks a slot at or before a real token; unused slots must follow "
                "their row's real tokens, as seqused counts from the start"
            )
        kept = real | unused
    lengths = kept.sum(1)
    indices = kept.flatten().nonzero().flatten()
    packed = hidden_states.flatten(0, 1).index_select(0, indices.to(hidden_states.device))
    seqused = real.sum(1, dtype=torch.int32)
    return packed, indices, boundaries_of(lengths), longest(lengths), seqused


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`: (T, ...) to (batch, seqlen, ...), with zeros for padding."""
    require_tensor("hidden_states", hidden_states)
    require_tensor("indices", indices, "tokens")
    batch, seqlen = require_integer("batch", batch), require_integer("seqlen", seqlen)
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices is {indices.dtype}; it must be torch.int32 or torch.int64")
    if hidden_states.shape[:1] != indices.shape:
        raise ValueError(
            f"hidden_states has shape {tuple(hidden_states.shape)}; it must have one row for each "
            f"of the {indices.shape[0]} indices"
        )
    if batch < 0 or seqlen < 0:
        raise ValueError(f"batch and seqlen are {batch} and {seqlen}; neither may be negative")
    readable = indices.is_cpu and tracing.values_are_known(indices)
    if readable and ((indices < 0) | (indices >= batch * seqlen)).any():
        raise ValueError(
            f"indices run from {int(indices.min())} to {int(indices.max())}; they must lie within "
            f"batch x seqlen = {batch * seqlen} slots"
        )
    rest = hidden_states.shape[1:]
    padded = hidden_states.new_zeros(batch * seqlen, *rest)
    padded.index_copy_(0, indices.to(padded.device, torch.int64), hidden_states)
    return padded.view(batch, seqlen, *rest)


def _as_mask(name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    require_tensor(name, mask)
    if mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} has shape {tuple(mask.shape)}; it must be hidden_states' (batch, tokens), "
            f"{tuple(hidden_states.shape[:2])}"
        )
    if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
        raise ValueError(f"{name} holds values other than 0 and 1; it must be 1 at the slots meant")
    return mask.bool()
