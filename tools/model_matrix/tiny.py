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

# An indexer keeps about 8 keys. It has 16 heads, so that its rectified scores seldom tie at 0.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input entity_vocab_size",
    64: """hidden_size n_embd d_model dim embed_dim emb_dim embedding_size word_embed_proj_dim
        mm_embed_dim lru_width attention_hidden_size d_embed n_embed input_embedding_size
        output_embedding_size embedding_dim true_hidden_size intra_bottleneck_size
        ple_embed_dim hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size
        ngram_vocab_size_base encoder_hash_byte_group_vocab""",
    48: """intermediate_size ffn_dim n_inner d_ff dff d_inner hidden_dim decoder_ffn_dim
        encoder_ffn_dim ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size
        shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size
        dense_intermediate_size moe_shared_expert_intermediate_size block_ff_dim dim_ff
        expert_intermediate_size mlp_dim prefix_dense_intermediate_size
        mlp_only_intermediate_size shared_experts_intermediate_size""",
    16: """head_dim d_kv kv_channels attention_head_dim d_head dim_head global_head_dim
        swa_head_dim kv_lora_rank q_lora_rank o_lora_rank qk_nope_head_dim v_head_dim
        swa_v_head_dim index_head_dim linear_key_head_dim linear_value_head_dim
        linear_head_dim mamba_d_state state_size ssm_state_size hidden_size_per_layer_input
        query_pre_attn_scalar hc_lowrank indexer_head_dim index_n_heads indexer_n_heads
        index_num_heads""",
    8: """qk_rope_head_dim rotary_dim laurel_rank mamba_chunk_size chunk_size index_topk
        indexer_budget""",
    6: """sliding_window sliding_window_size attention_window_size attention_chunk_size
        local_attention window_size""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads swa_num_attention_heads num_experts num_local_experts
        n_routed_experts moe_num_experts zero_expert_num linear_num_value_heads
        linear_num_heads index_topk_blocks""",
    2: """num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads
        num_global_key_value_heads num_experts_per_tok moe_topk moe_top_k moe_k top_k_experts
        linear_num_key_heads num_experts_per_token max_window_layers o_groups
        indexer_compress_ratio index_kpool index_block_size index_compression
        index_num_local_tokens""",
    1: """n_group num_expert_group topk_group first_k_dense_replace num_dense_layers
        index_num_sink_tokens""",
    0: "num_kv_shared_layers",
}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_SMALL |= dict.fromkeys((*_DEPTHS, "encoder_layers", "depth"), _LAYERS)

# What shrinking alone leaves inconsistent, or leaves out.
_MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_n_groups": 1}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_TWO_HYBRIDS = {"layers_block_type": ["linear_attention", "hybrid"] * 2}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32, **_TWO_HYBRIDS}
_CHANGES: dict[str, dict[str, Any]] = {
    "bamba": {**_MAMBA_2, "attn_layer_indices": [1, 3]},
    "blt": {"num_hidden_layers": _LAYERS},  # generate asks for it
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
    "zamba": _ZAMBA,
    "zamba2": {**_ZAMBA, "mamba_headdim": 16, "hybrid_layer_ids": [1, 3]},
    "zaya": {"num_experts_per_tok": 1},
}
# The same for types that are also parts of other models, wherever they are.
_INDEXED = "indexed_attention"
_SHARED_INDEX = {"indexer_types": ["full", "shared"] * 2}
_NGRAMS = {"ple_layer_ids": [1], "number_of_conv_states": 3, "eos_token_id": VOCABULARY - 1}
_PARTS: dict[str, dict[str, Any]] = {
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
        "index_topk": 4,
    },
    "dory": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
    },
    "dots3_note_text": {
        "head_dim": 24,
        "swa_head_dim": 24,
        **{f"swa_{x}": 4 for x in ("num_attention_heads", "num_key_value_heads")},
        **{f"swa_{x}": 16 for x in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim")},
        "swa_v_head_dim": 16,
    },
    "gemma4_unified_text": {"global_head_dim": 16},  # with 512, rounding exceeds the tolerance
    "hy_v4": _SHARED_INDEX,
    "kolibri1_1": {
        "layer_types": ["sliding_attention"] + [_INDEXED] * 3,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 1, 3],
        "num_attention_heads": 32,  # the indexer borrows its heads from one group of these
        "index_topk": 5,
        "index_pool_size": 12,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},  # by default it has no conv
    "minimax_m3_vl_text": {"layer_types": ["full_attention", _INDEXED] * 2, "index_n_heads": 2},
    "qwen4_exp_text": {
        **{f"indexer_{x}": _SMALL[f"indexer_{x}"] for x in ("n_heads", "head_dim", "budget")},
        "indexer_compress_ratio": 2,
        "indexer_kv_heads": 1,
        **_NGRAMS,
    },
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
    if "_vl_" in str(small.get("model_type")) and "rope_parameters" in small:
        small["rope_parameters"] = {
            **(small["rope_parameters"] or _ROPE),
            "mrope_section": [2, 3, 3],
        }
    if small.get("kv_lora_rank"):  # latent attention has a key for every head, and a short rotation
        small |= {"num_key_value_heads": 4}
        small |= {"head_dim": 8} if "head_dim" in small else {}
        small.pop("qk_head_dim", None)
    return small | copy.deepcopy(_PARTS.get(small.get("model_type", ""), {}))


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
