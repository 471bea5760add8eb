"""Importing this makes "varattn" known to transformers."""

import functools
from typing import Any

from transformers import masking_utils, modeling_utils

from varattn.hf import batches, support
from varattn.hf.attention import attention
from varattn.hf.describe import describe_mask

_check_choice = modeling_utils.PreTrainedModel.get_correct_attn_implementation


@functools.wraps(_check_choice)
def _check_choice_and_watch(model: Any, *args: Any, **kwargs: Any) -> str:
    """transformers calls this when a model is built or switched, and has no hook for either."""
    choice = _check_choice(model, *args, **kwargs)
    if choice == support.NAME:
        support.require_attention_interface(model)
        for part in model.modules():
            if isinstance(part, modeling_utils.PreTrainedModel):
                batches.watch(part)
    return choice


modeling_utils.AttentionInterface.register(support.NAME, attention)
masking_utils.AttentionMaskInterface.register(support.NAME, describe_mask)
modeling_utils.PreTrainedModel.get_correct_attn_implementation = _check_choice_and_watch
