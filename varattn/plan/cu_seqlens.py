"""Makes a batch's `cu_seq_lens`, or adds to them, on any device and with nothing read back."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from varattn.backends.boundaries import check_without_waiting, read_boundaries, require_within


def with_row_starts(cu_seq_lens: Tensor, batch: int, width: int, device: torch.device) -> Tensor:
    """The boundaries, and one more at each end of each row. A repeat is an empty sequence."""
    if cu_seq_lens.ndim != 1 or cu_seq_lens.is_floating_point() or not len(cu_seq_lens):
        raise ValueError(
            f"cu_seq_lens_q is {cu_seq_lens.dtype} of shape {tuple(cu_seq_lens.shape)}; it must be "
            "one row of integers, over the flattened batch"
        )
    cu_seq_lens = _checked(cu_seq_lens, batch * width)
    rows = torch.arange(batch + 1, dtype=torch.int32, device=device) * width
    given = cu_seq_lens.clamp(0, batch * width).to(rows, non_blocking=not rows.is_cpu)
    return torch.cat([given, rows]).sort().values


@torch.library.custom_op("varattn::checked_boundaries", mutates_args=())
def _checked(cu_seq_lens: Tensor, tokens: int) -> Tensor:
    """It is an op so that a compiled graph checks too, when it runs."""
    name = "cu_seq_lens_q"
    check_without_waiting(
        lambda cu: require_within(name, read_boundaries(name, cu), tokens), cu_seq_lens
    )
    return cu_seq_lens.clone()


_checked.register_fake(lambda cu_seq_lens, tokens: cu_seq_lens.clone())
_checked.register_vmap(
    lambda _, dims, cu, tokens: (torch.stack([_checked(x, tokens) for x in cu.unbind(dims[0])]), 0)
)


def with_chunks(cu: Tensor, chunk: int, tokens: int) -> Tensor:
    """The boundaries, and one more every `chunk` tokens into each sequence."""
    # Every such cut is the first one at or after some multiple of `chunk`, so probing at those
    # multiples finds them all, in a tensor whose size does not depend on the boundaries.
    probes = torch.arange(0, tokens, chunk, dtype=cu.dtype, device=cu.device)
    after = torch.searchsorted(cu, probes, right=True)
    cuts = torch.minimum(probes + (cu[after - 1] - probes) % chunk, cu[after])
    return torch.cat([cu, cuts]).sort().values


def padded_boundaries(starts: Tensor) -> Tensor:
    """`boundaries_at`, with the last repeated up to the most that there could be."""
    slots = torch.arange(starts.numel() + 1, dtype=torch.int32, device=starts.device)
    return torch.where(pad(starts.flatten(), (0, 1)), slots, starts.numel()).sort().values
