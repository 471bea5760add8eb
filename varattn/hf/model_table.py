"""All that varattn knows of models: by type, by the head's base class, and by adapter.

Nothing is judged by a class's name. What this table lacks is judged by what the model does, in
`screening`.
"""

import enum
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from varattn import internals

# The types whose packed batches match their examples run alone.
# `python -m tools.model_matrix --write-types` writes these names.
_NAMES = """
afmoe albert apertus apertus1p5_text arcee aria_text axk1 beam bert bert-generation biogpt bitnet
codegen cohere cohere2 cohere2_moe cohere_compass_text ctrl cwm dbrx deepseek_v2 deepseek_v3
diffllama distilbert dots1 electra emu3_text_model ergo ernie ernie4_5 ernie4_5_moe esm esmc
eurobert exaone exaone4 exaone_moe falcon flex_olmo flint gemma gemma2 gemma3_text gemma3n_text
gemma4_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_oss
gptj granite granite_swa granitemoe granitemoe_swa granitemoeshared gte helium hrm_text
hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text hy_v3 hyperclovax internlm3 iquestcoder jais2 jetmoe
jina_embeddings_v3 kolibri1 laguna llama llama4_text longcat_flash mellum mimo_v2_flash minicpm3
minicpm5_moe minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral mllama_text_model
modernbert modernbert-decoder moshi nanochat nemotron neomme nomic_bert olmo olmo2 olmo3 olmoe opt
paddleocr_vl_text param2moe persimmon phi phi3 phi4_multimodal phimoe qwen2 qwen2_5_vl_text
qwen2_moe qwen2_vl_text qwen3 qwen3_moe qwen3_omni_moe_text qwen3_vl_moe_text qwen3_vl_text roc_bert
sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2 ultrabert vaultgemma whisper
youtu
"""
PACKING_TYPES = frozenset(_NAMES.split())
# These differ only in positions that do not start at 0, which autopack keeps.
_OFFSET_NAMES = (
    "camembert data2vec-text roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod"
)
_OFFSET_TYPES = frozenset(_OFFSET_NAMES.split())


class Quirks(NamedTuple):
    """How a type differs from most."""

    # Other classes in its file use the attention interface, so transformers says that it does too.
    own_attention: bool = False
    shifts_labels: bool = True  # if it generates, each token predicts the next slot's label
    marks_a_prefix: bool = False  # its token_type_ids say which tokens are attended both ways
    counts_real_tokens: bool = False  # for its default positions, where most count slots
    # Why a packed row of this many tokens differs from its documents alone, given the config.
    fault: Callable[[Any, int], str | None] = lambda config, tokens: None


def _esm(config: Any, tokens: int) -> str | None:
    by_row = config.token_dropout or config.position_embedding_type != "rotary"
    return "esm's token dropout and absolute positions count over the whole row" if by_row else None


def _llama4(config: Any, tokens: int) -> str | None:
    if config.attn_temperature_tuning and tokens >= config.floor_scale:
        return f"llama4 scales queries by their place in a row of {config.floor_scale} or more"
    return None


_USUAL = Quirks()
_QUIRKS = {
    "esm": Quirks(fault=_esm),
    "git": Quirks(own_attention=True),
    "hrm_text": Quirks(marks_a_prefix=True),
    "llama4_text": Quirks(fault=_llama4),
    "opt": Quirks(counts_real_tokens=True),
    "paligemma": Quirks(marks_a_prefix=True),
    "sam_vision_model": Quirks(own_attention=True),
    "whisper": Quirks(shifts_labels=False),
}


class Head(enum.Enum):
    PER_TOKEN = enum.auto()
    PER_ROW = enum.auto()
    OVER_POSITIONS = enum.auto()  # a softmax over the row's tokens
    UNKNOWN = enum.auto()  # or none at all


def _heads() -> dict[Head, tuple[Any, ...]]:
    """Each head's generic base classes, and the auto models' tables of the classes that have it."""
    from transformers import modeling_layers

    return {
        Head.PER_ROW: (
            modeling_layers.GenericForSequenceClassification,
            transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
            transformers.MODEL_FOR_MULTIPLE_CHOICE_MAPPING,
            transformers.MODEL_FOR_NEXT_SENTENCE_PREDICTION_MAPPING,
        ),
        Head.OVER_POSITIONS: (
            modeling_layers.GenericForQuestionAnswering,
            transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING,
        ),
        Head.PER_TOKEN: (
            (modeling_layers.GenericForTokenClassification, transformers.GenerationMixin),
            transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
            transformers.MODEL_FOR_MASKED_LM_MAPPING,
        ),
    }


# PEFT's methods that treat each token by itself. A test runs each on a packed batch.
_ADAPTER_NAMES = """
ADALORA ADAPTION_PROMPT BEFT BOFT C3A DEFT DELORA FOURIERFT FROD GLORA GRALORA HIRA HRA IA3
LN_TUNING LOHA LOKR LORA MISS OFT OSF PACA PEANUT PSOFT PVERA RANDLORA ROAD SHIRA SUPERTUNING
TINYLORA TRAINABLE_TOKENS UNILORA VBLORA VERA WAVEFT
"""
PACKING_ADAPTERS = frozenset(_ADAPTER_NAMES.split())

_SAFE_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "mlp")
_WINDOWS = ("sliding_window", "local_attention")
_CROSS_ATTENTION = ("is_encoder_decoder", "add_cross_attention")
# Some configs for images and sound have a stray vocab_size.
_OTHER_MEDIA = ("image_size", "patch_size", "num_channels", "num_mel_bins", "conv_dim")


def quirks(config: Any) -> Quirks:
    return _QUIRKS.get(config.model_type, _USUAL)


def shifts_labels(model: Any) -> bool:
    """Whether each token predicts the next slot's label."""
    generates = isinstance(model, transformers.GenerationMixin)
    return generates and quirks(model.config.get_text_config()).shifts_labels


def has_the_usual_loss(model: Any) -> bool:
    """Whether its loss is transformers' cross-entropy of each token, and nothing else's."""
    kind, config = type(model), type(model.config)
    if not has_upstream_forward(kind) or head_of(kind, config) is not Head.PER_TOKEN:
        return False
    mappings = (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    )
    is_listed = any(config in x and isinstance(model, x[config]) for x in mappings)
    own_function = model.loss_function.__module__.partition(".")[0] not in (
        "transformers",
        "varattn",
    )
    return (is_listed or not isinstance(model, transformers.GenerationMixin)) and not own_function


def is_text(config: Any) -> bool:
    return hasattr(config, "vocab_size")


def is_checked(config: Any) -> bool:
    return config is None or config.model_type in PACKING_TYPES


def may_be_packed(config: Any) -> bool:
    """Whether a two-way mask over as many keys as queries is over the batch's own tokens.

    The batch's keywords also reach vision towers and cross-attention, where they mean nothing.
    """
    if config is None:
        return True
    signs = _CROSS_ATTENTION if is_checked(config) else _CROSS_ATTENTION + _OTHER_MEDIA
    return is_text(config) and not any(getattr(config, x, False) for x in signs)


def doubt_about(config: Any, upstream: bool) -> str | None:
    """Why a packed row may not give what its examples give alone."""
    kind = config.model_type
    mixers = [x for x in getattr(config, "layer_types", None) or () if x not in _SAFE_LAYERS]
    if mixers:
        return f"the {mixers[0]} layers of {kind} can carry tokens from one document to the next"
    if not upstream or not is_checked(config):
        return (
            f"{kind or 'this model'} is not known to keep documents apart outside attention; it "
            "may mix tokens, or count positions from the start of the row"
        )
    return None


def doubt_about_autopack(config: Any, upstream: bool) -> str | None:
    return (
        None if upstream and config.model_type in _OFFSET_TYPES else doubt_about(config, upstream)
    )


def default_positions(backbone: Any, tokens: Tensor, real: Tensor) -> Tensor:
    """The position ids that it makes when it is given none, for these ids or embeddings."""
    config = backbone.config.get_text_config()
    if config.model_type in _OFFSET_TYPES:
        maker = backbone.embeddings
        if tokens.ndim == 2:
            return maker.create_position_ids_from_input_ids(tokens, maker.padding_idx)
        return maker.create_position_ids_from_inputs_embeds(tokens, maker.padding_idx)
    if quirks(config).counts_real_tokens:
        return real.cumsum(1) * real - 1
    return torch.arange(tokens.shape[1], device=tokens.device)[None]


def pooled(backbone: Any, hidden_states: Tensor) -> Tensor:
    """Its `pooler_output`."""
    if hasattr(backbone, "pooler_activation"):  # ALBERT's pooler is only the linear layer
        return backbone.pooler_activation(backbone.pooler(hidden_states[:, 0]))
    return backbone.pooler(hidden_states)


def least_reach(fields: dict[str, Any]) -> float:
    """From a config's fields: slots that every layer's window is sure to span, to each side."""
    reaches = [least_reach(x) for x in fields.values() if isinstance(x, dict)]  # as for each layer
    sizes = [fields[name] for name in _WINDOWS if isinstance(fields.get(name), int)]
    return min(reaches + [size // 2 for size in sizes if size > 0], default=math.inf)


def rope_threshold(config: Any) -> int | None:
    """The length past which dynamic or long RoPE changes every token's rotation."""
    given = getattr(config, "rope_parameters", None) or {}
    for rope in (given, *given.values()):  # some models have one for each kind of layer
        kind = (rope.get("rope_type") or "") if isinstance(rope, dict) else ""
        if "dynamic" in kind:
            return config.max_position_embeddings
        if kind == "longrope":
            return rope.get("original_max_position_embeddings")
    return None


def counts_positions_from_zero(model: Any) -> bool:
    """Whether giving it the position ids 0, 1, 2... is the same as giving it none."""
    rotary = getattr(model.config, "rope_parameters", None) is not None
    return rotary and is_checked(model.config) and has_upstream_forward(type(model))


def adapter_fault(settings: Any) -> str | None:
    """What a PEFT adapter with these settings is known to do to a whole row, if anything."""
    if getattr(settings, "alora_invocation_tokens", None):
        return "activated LoRA acts only after a row's last invocation"
    return None


def adapter_doubt(settings: Any) -> str | None:
    method = getattr(settings.peft_type, "value", settings.peft_type)
    return None if method in PACKING_ADAPTERS else f"PEFT's {method} may mix a row's tokens"


@internals.constant_when_traced
def head_of(model_class: type, config_class: type) -> Head:
    return _head_of(model_class, config_class)


@functools.lru_cache(256)
def _head_of(model_class: type, config_class: type) -> Head:
    for head, (generic, *mappings) in _heads().items():
        loaded = (x[kind] for x in mappings for kind in config_class.__mro__ if kind in x)
        if issubclass(model_class, (generic, *loaded)):
            return head
    return Head.UNKNOWN


@internals.constant_when_traced
def has_upstream_code(kind: type) -> bool:
    """Whether it builds on one of transformers' models. Remote code may only borrow a type."""
    return any(map(is_upstream, kind.__mro__))


@internals.constant_when_traced
def has_upstream_forward(kind: type) -> bool:
    """Whether it computes just what transformers' class does."""
    owner = next(base for base in kind.__mro__ if "forward" in vars(base))
    return owner.__module__.startswith("transformers.")


def is_upstream(kind: type) -> bool:
    return kind.__module__.startswith("transformers.models.")
