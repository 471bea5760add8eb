"""What the ranks send each other in a balanced step."""

import io
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from varattn.training.trainers import CannotBalance


def _from_everyone(own: Any, ranks: int) -> list[Any]:
    everyone = [own] * ranks
    if ranks > 1:
        distributed.all_gather_object(everyone, own)
    return everyone


def results_of(function: Callable[[], Any], ranks: int) -> list[Any]:
    """Each rank's. If one cannot balance, all of them raise, and none is left waiting."""
    try:
        result = function()
    except CannotBalance as error:
        result = error
    everyone = _from_everyone(result, ranks)
    for theirs in everyone:
        if isinstance(theirs, CannotBalance):
            raise theirs
    return everyone


def swap(parcels: list[Any], device: torch.device) -> list[Any]:
    """Send each rank its parcel of tensors, and return the parcel that each has sent here."""
    packed = list(map(_as_bytes, parcels))
    going, sizes = list(map(len, packed)), torch.zeros(len(parcels), device=device).long()
    distributed.all_to_all_single(sizes, torch.tensor(going, device=device))
    coming = sizes.tolist()
    received = torch.empty(sum(coming), dtype=torch.uint8, device=device)
    distributed.all_to_all_single(received, torch.cat(packed).to(device), coming, going)
    return [torch.load(io.BytesIO(x.numpy().tobytes())) for x in received.cpu().split(coming)]


def _as_bytes(parcel: Any) -> Tensor:
    torch.save(parcel, stream := io.BytesIO())
    return torch.frombuffer(bytearray(stream.getbuffer()), dtype=torch.uint8)


def uneven_collectives(ranks: int, is_idle: bool) -> dict[str, Any]:
    """For the accelerator, whose own need as many rows on each rank. TRL gathers its metrics so.

    An idle rank adds nothing.
    """

    def gather(x: Tensor) -> Tensor:
        own = torch.atleast_1d(x.detach())[: 0 if is_idle else None]
        return own if ranks == 1 else torch.cat(_from_everyone(own.cpu(), ranks)).to(x.device)

    def reduce(x: Tensor, reduction: str = "sum") -> Tensor:
        return getattr(gather(x[None]), reduction)(0)

    return {"gather": gather, "gather_for_metrics": gather, "reduce": reduce}
