"""`autopack` and `stats`. Importing this loads none of transformers."""

import collections
import dataclasses
from typing import Any, TypeVar

import torch

from varattn.hf import AUTOPACK, EARLIER_ATTENTION, NAME
from varattn.hf.autopack import settings as state
from varattn.plan.checks import require_flag

Model = TypeVar("Model", bound=torch.nn.Module)


def autopack(model: Model, *, share_prefixes: bool = True, enabled: bool = True) -> Model:
    """Make a transformers model skip its batches' padding and repeated prompts, and return it.

    A forward pass then runs the layers on one packed row, with varattn's attention if the model
    can use it, and gives the padded model's results in the padded shapes. What cannot be packed
    exactly runs padded, with one `PerformanceWarning`. `stats` says what was saved.

    - A pad's output is exact if it predicts a label or a real token, or if a pooling head reads it.
      Other pads get finite values that vary along the last axis, so a norm there gives no NaN, and
      no gradient flows from them. With `labels`, a decoder's pads include the pad tokens at a row's
      end whose label is -100.
    - An embedding that has a hook, a `forward` of your own or NEFTune runs on the padded ids, and
      nothing is shared. Hooks on the model, its base model and its output head see padded tensors.
    - Rows share an image only if its features are equal bit for bit, and its pixels need no
      gradient. Decoders that have an encoder share nothing.
    - The output head and the loss skip the pads if that saves an eighth of the slots.
    - With `output_hidden_states` under checkpointing, those states are held both packed and padded.
    - A batch that has `cu_seq_lens_q`, or nothing to drop, runs as it is.
    - Where layers need rows, a cache that only the config asks for is filled at its first use, by a
      padded pass. With a static cache they stay padded. Under `torch.compile` they run between the
      graphs. A recurrence computes the holes in a mask, and left pads where they reach real tokens.
      An indexer's `topk` may break exact ties otherwise, as it does when a batch is padded further.
    - It survives `deepcopy`, pickling, PEFT, checkpointing, DDP and FSDP2.

    Args:
        model: A transformers model, or a module that holds one, as PEFT's wrapper does.
        share_prefixes: Compute only once the tokens with which several rows begin.
        enabled: False undoes an earlier call.
    """
    share_prefixes = require_flag("share_prefixes", share_prefixes)
    enabled = require_flag("enabled", enabled)
    for found in models_in(model):
        _turn_off(found)
        if enabled:
            _turn_on(found, share_prefixes)
    return model


def _turn_on(model: Any, share_prefixes: bool) -> None:
    from varattn.hf import models, register
    from varattn.hf.autopack import causes

    cause = causes.of_the_model(model, models.backbone_in(model))
    by_layer = cause is None and models.packs_by_layer_alone(model)
    if cause is None and not by_layer and models.has_own_attention(models.text_model_in(model)):
        cause = "it has attention code of its own"
    settings = state.new(share_prefixes, models.head_of(model).name, cause, by_layer)
    if cause is not None:
        state.warn(settings, type(model).__name__, cause)
    elif not by_layer:
        parts = {name: getattr(model.config, name) for name in model.config.sub_configs}
        configs = {"": model.config, **parts}
        earlier = {name: x._attn_implementation for name, x in configs.items() if x is not None}
        setattr(model, EARLIER_ATTENTION, earlier)
        # A tower may have attention code of its own.
        only_text = any(map(models.has_own_attention, models.parts_of(model)))
        model.set_attn_implementation({"text_config": NAME} if only_text else NAME)
    register.choose(model)
    for part in models.parts_of(model):
        setattr(part, AUTOPACK, settings)


def _turn_off(model: Any) -> None:
    from varattn.hf import models

    for part in model.modules():
        vars(part).pop(AUTOPACK, None)
    earlier = vars(model).pop(EARLIER_ATTENTION, None)
    if earlier is not None and models.has_chosen_varattn(model):
        model.set_attn_implementation(earlier)


@dataclasses.dataclass(frozen=True)
class Stats:
    """What `autopack` has done with a model's forward passes. It prints as a sentence."""

    passes: int
    slots: int  # in the batches as they came, pads included
    tokens: int  # that the layers computed
    padded: dict[str, int]  # the number of passes that stayed padded, by their cause

    def __str__(self) -> str:
        if not self.passes:
            return "autopack has seen no forward pass of this model."
        causes = "".join(f"; {n:,} stayed padded, as {x}" for x, n in self.padded.items())
        return (
            f"In {self.passes:,} forward pass{'es' * (self.passes > 1)}, the batches had "
            f"{self.slots:,} tokens with their pads, and {self.tokens:,} were computed "
            f"({self.tokens / max(self.slots, 1):.0%}){causes}."
        )


def stats(model: torch.nn.Module, reset: bool = False) -> Stats:
    """The counts since `autopack`, or since the last call with `reset=True`.

    They are all 0 for a model that `autopack` is not on.
    """
    reset, total = require_flag("reset", reset), collections.Counter[str]()
    padded = collections.Counter[str]()
    parts = (part for found in models_in(model) for part in found.modules())
    for settings in {id(x): x for part in parts if (x := vars(part).get(AUTOPACK))}.values():
        state.add_traced_passes(settings)
        total.update(settings.counts)
        padded.update(settings.padded)
        if reset:
            settings.counts, settings.padded = collections.Counter(), collections.Counter()
    return Stats(total["passes"], total["slots"], total["tokens"], dict(padded))


def models_in(module: Any) -> list[Any]:
    """The outermost transformers models."""
    from varattn.hf import models

    parts = list(models.parts_of(module)) if isinstance(module, torch.nn.Module) else []
    if not parts:
        kind = type(module).__name__
        raise TypeError(f"model is a {kind}; it must be a transformers model, or hold one")
    return [x for n, x in enumerate(parts) if not any(models.holds(y, x) for y in parts[:n])]
