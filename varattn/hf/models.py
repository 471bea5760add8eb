"""All that varattn knows of models: by type, by the head's base class, and by adapter.

Nothing is judged by a class's name. What this table lacks is tested, by `check_packing`.
"""

import enum
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from varattn import internals
from varattn.hf import NAME, TRUSTED, user_code
from varattn.hf.mixers import table as mixers

# The types whose packed batches match their examples run alone.
# `python -m tools.model_matrix --write-types` writes these names.
_NAMES = """
afmoe albert apertus apertus1p5_text arcee aria_text axk1 axk2 bailing_hybrid bamba beam bert
bert-generation biogpt bitnet camembert chameleon codegen cohere cohere2 cohere2_moe
cohere_compass_text cosmos3_edge_text ctrl cwm data2vec-text dbrx deepseek_v2 deepseek_v3
deepseek_v32 diffllama distilbert dots1 electra emu3_text_model ergo ernie ernie4_5 ernie4_5_moe
ernie4_5_vl_moe_text esm esmc eurobert exaone exaone4 exaone_moe falcon falcon_h1 falcon_mamba
flex_olmo flint gemma gemma2 gemma3_text gemma3n_text gemma4_text gemma4_unified_text glm glm4
glm4_moe glm4_moe_lite glm4v_moe_text glm4v_text glm5_next_text glm_moe_dsa glm_ocr_text gpt2
gpt_bigcode gpt_neox gpt_oss gptj granite granite_docling_text granite_swa granitemoe granitemoe_swa
granitemoehybrid granitemoeshared gte helium hrm_text hunyuan_v1_dense hunyuan_v1_moe
hunyuan_vl_text hy_v3 hy_v4 hyperclovax internlm3 iquestcoder jais2 jamba jetmoe jina_embeddings_v3
kimi_linear kolibri1 laguna lara_mini lfm2 lfm2_moe lfm3 llama llama4_text longcat_flash mamba
mamba2 mellum mimo_v2_flash minicpm3 minicpm5_moe minimax minimax_m2 ministral ministral3 mistral
mistral4 mixtral mllama_text_model modernbert modernbert-decoder molmo2_text molmo3_text moshi
muse_glimmer_text muse_spark_text nanochat nemotron nemotron_h neomme nomic_bert olmo olmo2 olmo3
olmo_hybrid olmoe opt paddleocr_vl_text param2moe persimmon phi phi3 phi4_multimodal phimoe qwen2
qwen2_5_omni_text qwen2_5_vl_text qwen2_moe qwen2_vl_text qwen3 qwen3_5_moe_text qwen3_5_text
qwen3_moe qwen3_next qwen3_omni_moe_text qwen3_vl_moe_text qwen3_vl_text qwen4_exp_text
qwen4_moe_text qwen4_text roberta roberta-prelayernorm roc_bert sarvam_mla sarvam_moe seed_oss
smollm3 solar_open stablelm starcoder2 step3p5 ultrabert vaultgemma whisper xlm-roberta
xlm-roberta-xl xmod youtu zamba zamba2 zaya
"""
PACKING_TYPES = frozenset(_NAMES.split())
# These count positions from after the pad's id.
_OFFSET = "camembert data2vec-text roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod"
# Other classes in their files use the attention interface, so transformers says that these do too.
_OWN_ATTENTION = (
    "git",
    "sam_vision_model",
    "deepseek_ocr2_sam_vision_model",
    "unlimited_ocr_sam_vision_model",
)
_UNSHIFTED_LABELS = ("whisper",)  # in other models that generate, a token predicts the next label
_MASK_THEIR_LOSS = ("granite_speech", "granite_speech_plus", "qwen2_audio")  # by attention_mask
_COUNT_REAL_TOKENS = ("opt",)  # for their default positions, where most count slots
_COUNT_FROM_ONE = ("paligemma",)
MARK_A_PREFIX = ("hrm_text", "paligemma")  # their token_type_ids say what is attended both ways


class Head(enum.Enum):
    PER_TOKEN = enum.auto()
    PER_ROW = enum.auto()
    OVER_POSITIONS = enum.auto()  # a softmax over the row's tokens
    UNKNOWN = enum.auto()  # or none at all


# The heads of transformers' auto models, as in AutoModelForMaskedLM.
_HEADS = {
    Head.PER_ROW: "SEQUENCE_CLASSIFICATION MULTIPLE_CHOICE NEXT_SENTENCE_PREDICTION",
    Head.OVER_POSITIONS: "QUESTION_ANSWERING",
    Head.PER_TOKEN: "TOKEN_CLASSIFICATION CAUSAL_LM IMAGE_TEXT_TO_TEXT MASKED_LM "
    "SEQ_TO_SEQ_CAUSAL_LM SPEECH_SEQ_2_SEQ",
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


def parts_of(module: Any) -> Iterator[Any]:
    """The transformers models in a module, the outermost first."""
    return (x for x in module.modules() if isinstance(x, transformers.PreTrainedModel))


def configs_in(model: Any) -> list[Any]:
    return [part.config for part in parts_of(model)]


def text_model_in(model: Any) -> Any:
    config = model.config.get_text_config()
    return next((part for part in parts_of(model) if part.config is config), model)


def holds(model: Any, part: Any) -> bool:
    return model is part or any(x is part for x in parts_of(model))


def has_chosen_varattn(model: Any) -> bool:
    """For all of it, or for its text alone."""
    config = model.config
    text = getattr(config, "text_config", None) if config._attn_implementation != NAME else config
    return getattr(text, "_attn_implementation", None) == NAME


def has_own_attention(model: Any) -> bool:
    """Only of transformers' own classes: its test reads the source, which others may not have."""
    is_listed = model.config.model_type in _OWN_ATTENTION
    return _is_upstream(type(model)) and (is_listed or not model._can_set_attn_implementation())


def is_backbone(part: Any) -> bool:
    """Whether it is one of transformers' models with no head."""
    headless = head_of(part) is Head.UNKNOWN and not isinstance(part, transformers.GenerationMixin)
    return headless and has_upstream_forward(type(part)) and part.base_model is part


def is_stack(part: Any) -> bool:
    """Whether it is a backbone of a known type that runs text through layers of its own."""
    return is_known(part.config) and is_backbone(part) and bool(mixers.layers_of(part))


def backbone_in(model: Any) -> Any:
    """The outermost that takes text. Some heads hold a tower for images beside it."""
    backbones, text = filter(is_backbone, parts_of(model)), model.config.get_text_config()
    first = next(backbones, None)
    if first is None or text is model.config or any(x is text for x in configs_in(first)):
        return first
    return next((x for x in backbones if x.config is text), first)


def trusted_layers(model: Any) -> frozenset[str]:
    """Those that passed `check_packing`, those inside mixers, and Phi-4's for sound and images."""
    kind = model.config.get_text_config().model_type
    own = {"Conv1d"} if kind in mixers.CAUSAL else set()
    own |= {"MultiheadAttention"} if kind == "phi4_multimodal" else set()
    return vars(model).get(TRUSTED, frozenset()) | own


def pad_id(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "pad_token_id", None)


def is_causal(modules: Iterable[Any], config: Any = None) -> bool:
    """Whether all of these modules' attention is causal. If none says, the type decides."""
    flags = [x.__dict__["is_causal"] for x in modules if "is_causal" in x.__dict__]
    return all(flags) if flags else getattr(config, "model_type", None) in mixers.CAUSAL


def embedding_of(model: Any) -> Any:
    try:
        return model.get_input_embeddings()
    except NotImplementedError:  # a model need not say where its embeddings are
        return None


def adds_noise(model: Any) -> bool:
    """Whether NEFTune is at work."""
    return model.training and bool(getattr(embedding_of(model), "neftune_noise_alpha", None))


def places_images(model: Any, given: dict[str, Any]) -> bool:
    """Whether this batch has images, whose positions on three axes the model can work out."""
    has_grid = any(given.get(name) is not None for name in ("image_grid_thw", "video_grid_thw"))
    return has_grid and hasattr(model.base_model, "get_rope_index")


def head_of(model: Any) -> Head:
    return _head_of_class(type(model), type(model.config))


def pools(model: Any) -> bool:
    return head_of(model) in (Head.PER_ROW, Head.OVER_POSITIONS)


def has_a_token_head(model: Any) -> bool:
    """Whether it has one of transformers' heads that treat each token by itself, and no other."""
    return head_of(model) is Head.PER_TOKEN


def shifts_labels(model: Any) -> bool:
    """Whether each token predicts the next slot's label."""
    generates = isinstance(model, transformers.GenerationMixin) and not has_a_source(model)
    return generates and model.config.get_text_config().model_type not in _UNSHIFTED_LABELS


def has_a_source(model: Any) -> bool:
    return bool(getattr(model.config, "is_encoder_decoder", False))


def has_the_usual_loss(model: Any) -> bool:
    """Whether its loss is transformers' cross-entropy of each token, and nothing else's."""
    usual = has_upstream_forward(type(model)) and has_a_token_head(model)
    usual = usual and model.config.model_type not in _MASK_THEIR_LOSS
    return usual and user_code.passes_on(model.loss_function)


def is_text(config: Any) -> bool:
    return hasattr(config, "vocab_size")


def is_checked(config: Any) -> bool:
    """Whether its backbone can take a packed row."""
    if (
        config is None
        or config.model_type not in PACKING_TYPES
        or config.model_type in mixers.TOO_OLD
    ):
        return config is None
    return config.model_type in mixers.AROUND_MIXERS or not mixing_layers(config)


def packs_by_layer(config: Any) -> bool:
    # Doge's experts take a token's routing from other slots.
    has_doges_experts = config.model_type == "doge" and config.is_moe
    return config.model_type in mixers.BY_LAYER and not has_doges_experts


def packs_by_layer_alone(model: Any) -> bool:
    """Whether autopack never gives its backbone a packed row, and so leaves its attention alone."""
    config = model.config.get_text_config()
    return has_a_source(model) or (packs_by_layer(config) and not is_checked(config))


def needs_rows(config: Any) -> bool:
    """Whether some module must get a packed batch's documents as rows."""
    return config.model_type in mixers.AROUND_MIXERS or (
        packs_by_layer(config) and not is_checked(config)
    )


def is_known(config: Any) -> bool:
    return is_checked(config) or packs_by_layer(config)


def may_be_packed(config: Any) -> bool:
    """Whether a two-way mask over as many keys as queries is over the batch's own tokens.

    The batch's keywords also reach vision towers and cross-attention, where they mean nothing.
    """
    if config is None:
        return True
    signs = _CROSS_ATTENTION if is_checked(config) else _CROSS_ATTENTION + _OTHER_MEDIA
    return is_text(config) and not any(getattr(config, x, False) for x in signs)


def mixing_layers(config: Any) -> str | None:
    kinds = [x for x in getattr(config, "layer_types", None) or () if x not in _SAFE_LAYERS]
    return f"its {kinds[0]} layers mix tokens outside attention" if kinds else None


def doubt_about(model: Any, config: Any) -> str | None:
    """Why the table cannot say that this model keeps documents apart outside attention."""
    if not has_upstream_code(type(model)):
        return f"{type(model).__name__} is not transformers' own code"
    return (
        None
        if is_known(config)
        else f"{config.model_type} is not in varattn's table of checked models"
    )


def fault_in(adapters: Iterable[Any]) -> str | None:
    """What in PEFT's adapters acts on a whole row."""
    for settings in adapters:
        method = getattr(settings.peft_type, "value", settings.peft_type)
        if settings.is_prompt_learning:
            return "prompt tuning adds tokens to each row"
        if getattr(settings, "alora_invocation_tokens", None):
            return "activated LoRA acts only after a row's last invocation"
        if method not in PACKING_ADAPTERS:
            return f"PEFT's {method} may mix a row's tokens"
    return None


def fault(config: Any, tokens: int) -> str | None:
    """What in this model acts on a whole row of this many tokens."""
    kind = config.model_type
    if kind == "esm" and (config.token_dropout or config.position_embedding_type != "rotary"):
        return "esm's token dropout and absolute positions count over the whole row"
    if kind == "llama4_text" and config.attn_temperature_tuning and tokens >= config.floor_scale:
        return f"llama4 scales queries by their place in a row of {config.floor_scale} or more"
    return None


def counts_after_the_pad(config: Any) -> bool:
    return config.model_type in _OFFSET.split()


def default_positions(model: Any, tokens: Tensor, real: Tensor) -> Tensor:
    """The position ids that a model makes when it is given none, for these ids or embeddings."""
    config = model.config.get_text_config()
    if counts_after_the_pad(config):
        counted = tokens != config.pad_token_id if tokens.ndim == 2 else torch.ones_like(real)
        return counted.cumsum(1) * counted + config.pad_token_id
    if config.model_type in _COUNT_REAL_TOKENS:
        return real.cumsum(1) * real - 1
    return torch.ones_like(real[:1]).cumsum(1) - int(model.config.model_type not in _COUNT_FROM_ONE)


def has_pooler(model: Any) -> bool:
    has_one = getattr(model, "pooler", None) is not None
    return has_one and is_checked(model.config) and is_backbone(model)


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


def active_adapters(wrapper: Any, given: dict[str, Any]) -> tuple[Any, ...]:
    """The settings of each adapter that a call of PEFT's wrapper with these arguments uses."""
    if getattr(wrapper, "_adapters_disabled", False):
        return ()
    names = given.get("adapter_names") or wrapper.active_adapters
    return tuple(settings for name, settings in wrapper.peft_config.items() if name in names)


@internals.constant_when_traced
def _head_of_class(model_class: type, config_class: type) -> Head:
    return _look_up_head(model_class, config_class)


@functools.lru_cache(256)
def _look_up_head(model_class: type, config_class: type) -> Head:
    from transformers import modeling_layers

    for head, names in _HEADS.items():
        tables = [getattr(transformers, f"MODEL_FOR_{x}_MAPPING") for x in names.split()]
        listed = (x[kind] for x in tables for kind in config_class.__mro__ if kind in x)
        # Such as GenericForSequenceClassification, which a user may build on too.
        generic = f"GenericFor{names.split()[0].title().replace('_', '')}"
        if issubclass(model_class, (getattr(modeling_layers, generic), *listed)):
            return head
    return Head.UNKNOWN


@internals.constant_when_traced
def has_upstream_code(kind: type) -> bool:
    """Whether it builds on one of transformers' models. Remote code may only borrow a type."""
    return any(map(_is_upstream, kind.__mro__))


@internals.constant_when_traced
def has_upstream_forward(kind: type) -> bool:
    """Whether it computes just what transformers' class does."""
    owner = next(base for base in kind.__mro__ if "forward" in vars(base))
    return owner.__module__.startswith("transformers.")


def _is_upstream(kind: type) -> bool:
    return kind.__module__.startswith("transformers.models.")
