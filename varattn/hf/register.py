"""Importing this makes "varattn" known to transformers."""

import functools
from typing import Any

import torch
from transformers import masking_utils, modeling_utils
from transformers.generation.continuous_batching import ContinuousBatchingManager

from varattn.hf import NAME, adapters, batches, screening
from varattn.hf.attention import attention
from varattn.hf.describe import describe_mask

_check_choice = modeling_utils.PreTrainedModel.get_correct_attn_implementation
# Older versions lack it, and their continuous batching refuses our name.
_switch_for_batching: Any = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)


@functools.wraps(_check_choice)
def _check_choice_and_watch(model: Any, *args: Any, **kwargs: Any) -> str:
    """transformers calls this when a model is built or switched, and has no hook for either."""
    choice = _check_choice(model, *args, **kwargs)
    if choice == NAME:
        screening.require_attention_interface(model)
        switched = any(True for _ in model.children()) and not batches.is_watched(model)
        for part in model.modules():
            if isinstance(part, modeling_utils.PreTrainedModel):
                batches.watch(part, part)
        for wrapper in adapters.wrappers_around(model) if switched else ():
            _watch_wrapper(wrapper, "base_model", wrapper.base_model)
    return choice


@functools.wraps(_switch_for_batching)
def _keep_ours_for_batching(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """Continuous batching would switch to flash-attn, or refuse a name that it does not know."""
    if model.config._attn_implementation != NAME:
        _switch_for_batching(manager, model, *args, **kwargs)


def _watch_wrapper(parent: Any, name: str, child: Any) -> None:
    """torch calls this whenever a module is given a child, as a new PEFT wrapper is."""
    if (
        name == "base_model"
        and child is not None
        and isinstance(parent, adapters.wrapper_classes())
    ):
        model = adapters.model_in(child)
        if model is not None and batches.is_watched(model):
            batches.watch(parent, model)


modeling_utils.AttentionInterface.register(NAME, attention)
masking_utils.AttentionMaskInterface.register(NAME, describe_mask)
modeling_utils.PreTrainedModel.get_correct_attn_implementation = _check_choice_and_watch
ContinuousBatchingManager.switch_to_cb_friendly_attn = _keep_ours_for_batching
torch.nn.modules.module.register_module_module_registration_hook(_watch_wrapper)
