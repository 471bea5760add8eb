"""Turns autopack on and off. All that it adds to a model is found again here."""

from typing import Any

import torch
from transformers import PreTrainedModel

from varattn.hf import NAME, batches, model_table, screening
from varattn.hf.autopack import heads, limits
from varattn.hf.autopack.packer import Packer

_EARLIER_ATTENTION = "_varattn_earlier_attention"  # an attribute that we give a model


def models_in(module: Any) -> list[Any]:
    """The outermost transformers models."""
    found = _outermost(module) if isinstance(module, torch.nn.Module) else []
    if not found:
        raise TypeError(
            f"model is a {type(module).__name__}; it must be a transformers model, or a module "
            "that holds one"
        )
    return found


def turn_on(model: Any, share_prefixes: bool) -> None:
    turn_off(model)
    warner = limits.Warner()
    if (cause := limits.of_the_model(model)) is not None:
        for part in parts_of(model):
            part.register_forward_pre_hook(limits.Reminder(warner, cause))
        return

    configs = {name: getattr(model.config, name) for name in model.config.sub_configs}
    earlier = {name: x._attn_implementation for name, x in configs.items() if x is not None}
    setattr(model, _EARLIER_ATTENTION, {"": model.config._attn_implementation, **earlier})
    model.set_attn_implementation(NAME)
    for part in parts_of(model):
        batches.watch(part, part)  # `set_attn_implementation` does nothing if it was ours already
        setattr(
            part, batches.PACKER, Packer(part, screening.head_of(model), share_prefixes, warner)
        )
    if model_table.has_upstream_forward(type(model)):
        heads.take_over_the_loss(model)


def turn_off(model: Any) -> None:
    for part in parts_of(model):
        vars(part).pop(batches.PACKER, None)
        hooks = part._forward_pre_hooks
        for key in [key for key, hook in hooks.items() if isinstance(hook, limits.Reminder)]:
            del hooks[key]
    heads.release(model)
    earlier = vars(model).pop(_EARLIER_ATTENTION, None)
    if earlier is not None and model.config._attn_implementation == NAME:
        model.set_attn_implementation(earlier)


def _outermost(module: torch.nn.Module) -> list[Any]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in _outermost(child)]


def parts_of(model: Any) -> list[Any]:
    return [part for part in model.modules() if isinstance(part, PreTrainedModel)]
