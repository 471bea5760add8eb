"""What varattn can vouch for in a model, and what it says otherwise."""

import warnings
from typing import Any

import torch

from varattn.hf.model_types import PACKING_TYPES

NAME = "varattn"
_SAFE_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "mlp")
# Other classes in these models' files use the attention interface, so transformers says that they
# do too. They do not.
_HALF_CONVERTED = ("git", "sam_vision_model")
_CROSS_ATTENTION = ("is_encoder_decoder", "add_cross_attention")
# Some configs for images and sound have a stray vocab_size.
_OTHER_MEDIA = ("image_size", "patch_size", "num_channels", "num_mel_bins", "conv_dim")

warned: set[str] = set()


def require_attention_interface(model: Any) -> None:
    """Only of transformers' own classes: its test reads the source, which others may not have."""
    half_converted = model.config.model_type in _HALF_CONVERTED
    if _is_upstream(type(model)) and (half_converted or not model._can_set_attn_implementation()):
        raise NotImplementedError(
            f"{type(model).__name__} has attention code of its own and would never call varattn; "
            'use attn_implementation="eager" for it'
        )


def refuse_attention_weights(config: Any, asked: bool | None) -> None:
    if getattr(config, "output_attentions", False) if asked is None else asked:
        raise NotImplementedError(
            "output_attentions is True, but varattn never forms the attention weights; "
            'use attn_implementation="eager"'
        )


def may_be_packed(config: Any) -> bool:
    """Whether a two-way mask over as many keys as queries is over the batch's own tokens.

    The batch's keywords also reach vision towers and cross-attention, where they mean nothing.
    """
    if config is None:
        return True
    signs = _CROSS_ATTENTION if is_checked(config) else _CROSS_ATTENTION + _OTHER_MEDIA
    return is_text(config) and not any(getattr(config, x, False) for x in signs)


def pools_rows(model: Any) -> bool:
    return type(model).__name__.endswith(("ForSequenceClassification", "ForMultipleChoice"))


def needs_outputs_at_pads(config: Any) -> bool:
    """Diffusion models read every slot of CLIP's text."""
    return config is not None and config.model_type == "clip_text_model"


def is_text(config: Any) -> bool:
    return hasattr(config, "vocab_size")


def is_checked(config: Any) -> bool:
    return config is None or config.model_type in PACKING_TYPES


def doubt_about(config: Any, tokens: int, upstream: bool = True) -> str | None:
    """Why a packed row of this many tokens may not give what its examples give alone."""
    kind = config.model_type
    mixers = [x for x in getattr(config, "layer_types", None) or () if x not in _SAFE_LAYERS]
    if mixers:
        return f"the {mixers[0]} layers of {kind} can carry tokens from one document to the next"
    if not upstream or not is_checked(config):
        return (
            f"{kind} is not known to keep documents apart outside attention; it may mix tokens, or "
            "count positions from the start of the row"
        )
    if kind == "esm" and (config.token_dropout or config.position_embedding_type != "rotary"):
        return "esm's token dropout and absolute positions count over the whole row"
    if getattr(config, "attn_temperature_tuning", False) and tokens >= config.floor_scale:
        return f"{kind} scales queries by their place in a row of {config.floor_scale} or more"
    return None


@torch.compiler.assume_constant_result  # so that under torch.compile it runs while tracing
def warn_of_packing(doubt: str) -> None:
    if doubt not in warned:
        warned.add(doubt)
        warnings.warn(
            f"varattn cannot vouch for this packed batch: {doubt}. Pad instead of "
            "packing: one example a row, with an attention_mask.",
            RuntimeWarning,
            stacklevel=2,
        )


def has_upstream_code(model: Any) -> bool:
    """A model type's name says nothing of remote code that borrows it."""
    return any(map(_is_upstream, type(model).__mro__))


def _is_upstream(cls: type) -> bool:
    return cls.__module__.startswith("transformers.models.")
