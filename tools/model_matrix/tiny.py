"""A tiny model of any type, made by shrinking the numbers in its default config."""

import copy
from typing import Any

import torch
import transformers

CAUSAL, MASKED, IMAGE_TEXT = "Causal language models", "Masked language models", "Image-text models"
FAMILIES = {
    CAUSAL: transformers.AutoModelForCausalLM,
    MASKED: transformers.AutoModelForMaskedLM,
    IMAGE_TEXT: transformers.AutoModelForImageTextToText,
}
VOCABULARY = 160
_MOST_PARAMETERS = 30_000_000
_LAYERS = 4

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input entity_vocab_size",
    64: """hidden_size n_embd d_model dim embed_dim emb_dim embedding_size word_embed_proj_dim
        mm_embed_dim lru_width attention_hidden_size d_embed n_embed input_embedding_size
        output_embedding_size embedding_dim true_hidden_size intra_bottleneck_size""",
    48: """intermediate_size ffn_dim n_inner d_ff dff d_inner hidden_dim decoder_ffn_dim
        encoder_ffn_dim ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size
        shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size
        dense_intermediate_size moe_shared_expert_intermediate_size block_ff_dim dim_ff
        expert_intermediate_size mlp_dim prefix_dense_intermediate_size""",
    16: """head_dim d_kv kv_channels attention_head_dim d_head dim_head global_head_dim
        swa_head_dim kv_lora_rank q_lora_rank o_lora_rank qk_nope_head_dim v_head_dim
        swa_v_head_dim index_head_dim linear_key_head_dim linear_value_head_dim
        linear_head_dim mamba_d_state state_size ssm_state_size hidden_size_per_layer_input
        query_pre_attn_scalar""",
    8: "qk_rope_head_dim rotary_dim laurel_rank mamba_chunk_size chunk_size",
    6: """sliding_window sliding_window_size attention_window_size attention_chunk_size
        local_attention window_size""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads swa_num_attention_heads num_experts num_local_experts
        n_routed_experts moe_num_experts zero_expert_num linear_num_value_heads
        linear_num_heads index_n_heads""",
    2: """num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads
        num_global_key_value_heads num_experts_per_tok moe_topk moe_top_k moe_k top_k_experts
        linear_num_key_heads num_experts_per_token max_window_layers o_groups""",
    1: "n_group num_expert_group topk_group first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers",
}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_SMALL |= dict.fromkeys((*_DEPTHS, "encoder_layers", "depth"), _LAYERS)

# What shrinking alone leaves inconsistent, or leaves out.
_MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_n_groups": 1}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_TWO_HYBRIDS = {"layers_block_type": ["linear_attention", "hybrid"] * 2}
_CHANGES: dict[str, dict[str, Any]] = {
    "bamba": {**_MAMBA_2, "attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 0, "position_embedding_type": "rotary"},
    "esmc": {"num_key_value_heads": 4},
    "falcon": {"new_decoder_architecture": True},
    "falcon_h1": {**_MAMBA_2, "mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {**_MAMBA_2, "layer_types": ["mamba", "attention"] * 2},
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 1},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "layer_types": None},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": 6, "layer_types": None},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32, **_TWO_HYBRIDS},
    "zaya": {"num_experts_per_tok": 1},
}


def types_of(family: str) -> list[str]:
    return sorted(FAMILIES[family]._model_mapping._model_mapping)


def tiny_config(kind: str, family: str = CAUSAL, **changes: Any) -> Any:
    default = transformers.AutoConfig.for_model(kind)
    fields = _shrunk(default.to_dict())
    if "is_decoder" in fields:
        fields["is_decoder"] = family != MASKED
    return type(default).from_dict(fields | _CHANGES.get(kind, {}) | changes)


def tiny_model(config: Any, attention: str, family: str = CAUSAL) -> Any:
    """The same weights for every attention. They are large, so that it is far from uniform."""
    maker = FAMILIES[family]
    with torch.device("meta"):
        outline = maker.from_config(copy.deepcopy(config), attn_implementation=attention)
    if outline.num_parameters() > _MOST_PARAMETERS:
        raise ValueError(f"it still has {outline.num_parameters():,} parameters")
    torch.manual_seed(0)
    model = maker.from_config(copy.deepcopy(config), attn_implementation=attention).float()
    for weight in model.parameters():
        if weight.is_floating_point():  # a gate that starts at 0 would hide what is behind it
            weight.data = torch.randn_like(weight) * 0.12 + (weight.data if weight.ndim < 2 else 0)
    return model.eval()


def _shrunk(fields: dict[str, Any]) -> dict[str, Any]:
    depth = next((fields[name] for name in _DEPTHS if isinstance(fields.get(name), int)), None)
    small = {name: _shrunk_value(name, value, depth) for name, value in fields.items()}
    if small.get("model_type") == "":  # DBRX's parts refuse these in older transformers
        small = {k: v for k, v in small.items() if k not in ("_name_or_path", "output_attentions")}
    small.pop("per_layer_config", None)  # it numbers the layers, and is worked out again
    if small.get("model_type") == "lfm2":  # inside another model too; by default it has no conv
        small["layer_types"] = ["conv", "full_attention"] * 2
    if small.get("model_type") == "gemma4_unified_text":
        # Its scores are unscaled. With heads of 512, float32's rounding exceeds the tolerance.
        small["global_head_dim"] = _SMALL["global_head_dim"]
    if "_vl_" in str(small.get("model_type")) and "rope_parameters" in small:
        small["rope_parameters"] = {
            **(small["rope_parameters"] or _ROPE),
            "mrope_section": [2, 3, 3],
        }
    if small.get("kv_lora_rank"):  # latent attention has a key for every head, and a short rotation
        small |= {"num_key_value_heads": 4}
        small |= {"head_dim": 8} if "head_dim" in small else {}
        small.pop("qk_head_dim", None)
    return small


def _shrunk_value(name: str, value: Any, depth: int | None) -> Any:
    if isinstance(value, dict):
        return _shrunk(value)
    if isinstance(value, list) and len(value) == depth and "layer" in name + "layer" * (depth > 4):
        # One entry a layer. Keep every kind, and end as it ended.
        kinds = list({repr(x): x for x in reversed(value)}.values())
        return [_shrunk_value(name, x, None) for x in reversed((kinds * _LAYERS)[:_LAYERS])]
    if str(name).endswith(("token_id", "token_index")):
        return 0 if name == "pad_token_id" else value and VOCABULARY - 1 - len(name) % 20
    if type(value) is int and value > 0 and name in _SMALL:
        return _SMALL[name]
    if value is None and name in ("num_key_value_heads", "head_dim", "num_experts_per_tok"):
        return _SMALL[name]
    return value
