"""What autopack cannot pack exactly. Each function gives the cause, or None."""

import warnings
from typing import Any

import torch
import transformers
from torch import Tensor

from varattn import internals, tracing
from varattn.hf import model_table, screening, telling
from varattn.hf.documents import fits
from varattn.hf.inputs import Inputs
from varattn.hf.model_table import Head

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", *TOKEN_TYPES)
_FOR_THE_HEAD = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep")


class Warner:
    """Gives each of a model's warnings once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, cause: str) -> None:
        message = f"varattn.autopack leaves this batch padded, at the padded speed: {cause}."
        if not tracing.values_are_known():
            telling.warn_if(torch.ones((), dtype=torch.bool, device="cpu"), message)
        elif cause not in self._given:
            self._given.add(cause)
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class Reminder:
    """The hook of a model that autopack has left as it was."""

    def __init__(self, warner: Warner, cause: str) -> None:
        self._warner, self._cause = warner, cause

    def __call__(self, module: Any, args: Any) -> None:
        self._warner.warn(self._cause)


def is_backbone(part: Any) -> bool:
    """Whether it is one of transformers' models with no head."""
    return (
        part.base_model is part
        and model_table.has_upstream_forward(type(part))
        and not isinstance(part, transformers.GenerationMixin)
        and screening.head_of(part) is Head.UNKNOWN
    )


def of_the_model(model: Any) -> str | None:
    config = model.config.get_text_config()
    if screening.has_two_sides(model):
        return "it has both an encoder and a decoder"
    if not model_table.is_text(config) or not model_table.may_be_packed(config):
        return "it is not a model of text alone, or it has cross-attention"
    parts = [x for x in model.modules() if isinstance(x, transformers.PreTrainedModel)]
    if (
        doubt := model_table.doubt_about_autopack(config, any(map(is_backbone, parts)))
    ) is not None:
        return doubt
    try:
        screening.require_attention_interface(model)
    except NotImplementedError:
        return f"{type(model).__name__} has attention code of its own"
    return None


def of_the_call(backbone: Any, head: Head, inputs: Inputs, adapters: list[Any]) -> str | None:
    """For a backbone's inputs. `adapters` are PEFT's active settings."""
    (batch, width), given = inputs.tokens.shape[:2], inputs.given
    config = backbone.config.get_text_config()
    if not tracing.values_are_known() or tracing.under_torch_func() or internals.jit_is_tracing():
        return "a packed row's length depends on values, which a tracer or transform cannot read"
    if head is Head.OVER_POSITIONS:
        return "its head takes a softmax over every slot of a row, pads included"
    for settings in adapters:
        if settings.is_prompt_learning:
            return "prompt tuning adds tokens to each row"
        if cause := model_table.adapter_fault(settings) or model_table.adapter_doubt(settings):
            return cause
    if backbone.training and screening.has_neftune(backbone):
        return "NEFTune scales its noise by the row's length"
    if (getattr(config, "attention_chunk_size", None) or width) < width:
        return "its rows are longer than a chunk of its attention"
    if model_table.quirks(backbone.config).marks_a_prefix and given.get(TOKEN_TYPES[0]) is not None:
        return "token_type_ids mark a prefix that is attended both ways"
    for name, x in given.items():
        if name in BY_TOKEN and x is not None and x is not inputs.tokens:
            if not isinstance(x, Tensor) or not fits(x, batch, width):
                return f"{name} does not have just one number for each token"
        elif isinstance(x, Tensor) and name not in BY_TOKEN + _FOR_THE_HEAD:
            return f"it cannot place {name} in a packed row"
    return None
