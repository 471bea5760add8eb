"""What autopack keeps on a model: its settings and its counts."""

import collections
import threading
from types import SimpleNamespace as Settings

import torch

from varattn import diagnostics, tracing
from varattn.internals import constant_when_traced

TRACED = (
    "fullgraph=True, torch.export or torch.func is on, or only an inner module is compiled; to "
    "pack, compile the whole model without fullgraph"
)
_counting = threading.Lock()  # DataParallel's threads share one model's counts


def new(share_prefixes: bool, head: str, cause: str | None, by_layer: bool = False) -> Settings:
    """The parts of a model share one. It is plain data, as pickles hold it."""
    with torch.inference_mode(False):
        traced = torch.zeros(2, dtype=torch.int64, device="cpu")
    return Settings(
        share_prefixes=share_prefixes,
        head=head,  # the name of the whole model's Head, for when its backbone is called by itself
        cause=cause,  # why no batch of this model can be packed
        by_layer=by_layer,  # it is only ever packed a layer at a time, with any attention
        reads_pads={},  # the sides on which it does, for the code of each head that was tested
        warned=set(),
        counts=collections.Counter(),  # of "passes", "slots" and "tokens"
        padded=collections.Counter(),  # passes, by cause
        traced=traced,  # passes and slots. A graph that counted in Python would compile each time.
    )


def is_by_layer(settings: Settings | None) -> bool:
    return getattr(settings, "by_layer", False)  # older pickles lack it


def count(settings: Settings, slots: int, tokens: int, cause: str | None = None) -> None:
    if tracing.values_are_known():
        with _counting:
            settings.counts.update(passes=1, slots=int(slots), tokens=int(tokens))
            settings.padded.update([] if cause is None else [cause])
    elif not tracing.is_exporting():
        settings.traced[0] += 1
        settings.traced[1] += slots


def add_traced_passes(settings: Settings) -> None:
    passes, slots = settings.traced.tolist()
    if passes:
        settings.traced.zero_()
        settings.counts.update(passes=passes, slots=slots, tokens=slots)
        settings.padded[settings.cause or TRACED] += passes


def warn(settings: Settings, model: str, cause: str) -> None:
    """Once for each model and cause, or under a tracer once a process."""
    message = f"varattn leaves {model} padded, so it runs no faster than before: {cause}."
    if not tracing.values_are_known():
        _warn_while_tracing(message)
    elif cause not in settings.warned:
        settings.warned.add(cause)
        diagnostics.warn(message)


@constant_when_traced
def _warn_while_tracing(message: str) -> None:
    diagnostics.warn_once(message)
