"""Which types have mixers, and where the mixers and the layers are in a model."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import masking_utils


def _types(names: str) -> frozenset[str]:
    return frozenset(names.split())


# How the names of transformers' recurrent and convolutional classes end.
_RECURRENT = (
    *("Mixer", "MambaLayer", "GatedDeltaNet", "DeltaAttention", "LightningAttention"),
    "TextLinearAttention",
    *("ShortConv", "ShortConvolution", "CCAProjection", "RecurrentBlock", "PLELayer"),
)
_HYBRID = _types("""
bailing_hybrid bamba falcon_h1 falcon_mamba granitemoehybrid jamba kimi_linear lara_mini lfm2
lfm2_moe lfm3 mamba mamba2 minimax nemotron_h olmo_hybrid qwen3_5_moe_text qwen3_5_text qwen3_next
zamba zamba2 zaya
""")
# An indexer chooses their keys, so their attention is a mixer too.
_SPARSE = _types("""
axk2 deepseek_v32 glm5_next_text glm_moe_dsa hy_v4 qwen4_exp_text qwen4_moe_text qwen4_text
""")
_SPARSE_BY_LAYER = _types("""
deepseek_v4 dots3_note_text hy_v4_vl_text minimax_m3_vl_text mistral_large4_text
""")
# Before transformers had this function, an indexer counted the slots of pads too.
TOO_OLD = (
    frozenset() if hasattr(masking_utils, "create_compression_mask") else _SPARSE | _SPARSE_BY_LAYER
)
# Their backbones take a packed row, and only the mixers get rows.
AROUND_MIXERS = (_HYBRID | _SPARSE) - TOO_OLD

_OTHER_DECODERS = _types("""
bloom chameleon doge dory gpt_neo gpt_neox_japanese inkling2_loop_text inkling2_text inkling_text
llama4_text mpt openai-gpt phi4_multimodal recurrent_gemma xglm
""")
_ENCODERS_OR_BOTH = _types("""
bart bert blenderbot blenderbot-small canary_decoder cohere_asr deberta deberta-v2 gpt2 layoutlm
m2m_100 marian mbart megatron-bert moonshine moonshine_streaming mpnet mt5 mvp pegasus plbart
pop2piano pp_formulanet_text rembert roberta roformer speech_to_text t5 t5_gemma_module tapas trocr
umt5 whisper
""")
CAUSAL = (AROUND_MIXERS | _SPARSE_BY_LAYER | _OTHER_DECODERS) - TOO_OLD
# Where a backbone cannot take a packed row, as its positions, masks or bias suit only padded rows,
# it runs padded. Each layer of these types is then packed by itself, and its attention is a mixer.
# Add a type only after reading it: a tiny model hides attention that changes with a row's length.
BY_LAYER = CAUSAL | _ENCODERS_OR_BOTH

COMPUTE_ON_MASKS = _types("deepseek_v4 doge") - TOO_OLD
# Their left pads reach real tokens, or their attention counts positions from a row's first slot.
_KEEP_LEFT_PADS = _types(
    "inkling_text llama4_text minimax_m3_vl_text qwen4_exp_text recurrent_gemma"
)
# Their recurrence reads the pads, and keeps its state in the layers and not in a cache.
MASK_NO_PADS = KEEP_STATE_IN_LAYERS = _types("recurrent_gemma")


def mixers_in(model: Any, attention_too: bool = False) -> list[Any]:
    attention_too = attention_too or model.config.model_type in _SPARSE
    ends = (*_RECURRENT, "Attention") if attention_too else _RECURRENT
    return _outermost(layers_of(model), lambda x: _is_upstream(x) and _name(x).endswith(ends))


def layers_of(model: Any) -> list[Any]:
    """Those in its own lists, and not in those of a model that it holds."""
    kinds = (torch.nn.ModuleList, transformers.PreTrainedModel)
    found = _outermost(list(model.children()), lambda x: isinstance(x, kinds))
    items = [x for part in found if isinstance(part, torch.nn.ModuleList) for x in part]
    return _outermost(items, _is_upstream)  # a library may have wrapped each


def is_recurrent(mixer: Any) -> bool:
    return _name(mixer).endswith(_RECURRENT)


def left_pads_matter(config: Any, mixers: list[Any]) -> bool:
    """A recurrence zeroes its pads, which then leave no trace, unless a projection adds a bias."""
    parts = (pair for x in filter(is_recurrent, mixers) for pair in x.named_modules())
    return (bool(mixers) and config.model_type in _KEEP_LEFT_PADS) or any(
        isinstance(x, torch.nn.Linear) and x.bias is not None and "dt_proj" not in name
        for name, x in parts
    )


def _outermost(modules: list[Any], is_wanted: Callable[[Any], bool]) -> list[Any]:
    found, waiting = [], list(modules)
    for module in waiting:
        if module is not None and is_wanted(module):
            found.append(module)
        elif module is not None:
            waiting += module.children()
    return found


def upstream_class(module: Any) -> Any:
    """transformers' class, of which FSDP2 or a user may have made a subclass."""
    bases = (x for x in type(module).__mro__ if x.__module__.startswith("transformers.models."))
    return next(bases, None)


def _is_upstream(module: Any) -> bool:
    return upstream_class(module) is not None


def _name(module: Any) -> str:
    return upstream_class(module).__name__
