"""A tiny model of any type, made by shrinking the numbers in its default config."""

import copy
import re
from typing import Any

import torch
import transformers

CAUSAL, MASKED, IMAGE_TEXT = "Causal language models", "Masked language models", "Image-text models"
SEQ2SEQ, AUDIO_TEXT = "Encoders with decoders", "Audio-text models"
_TEXT_OR_SPEECH = (transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForSpeechSeq2Seq)
FAMILIES: dict[str, tuple[Any, ...]] = {
    CAUSAL: (transformers.AutoModelForCausalLM,),
    MASKED: (transformers.AutoModelForMaskedLM,),
    IMAGE_TEXT: (transformers.AutoModelForImageTextToText,),
    SEQ2SEQ: _TEXT_OR_SPEECH,
    AUDIO_TEXT: _TEXT_OR_SPEECH,
}
VOCABULARY = 160
_MOST_PARAMETERS = 30_000_000
_LAYERS = 4

# An indexer keeps about 8 keys. It has 16 heads, so that its rectified scores seldom tie at 0.
_SIZES = {
    VOCABULARY: """vocab_size vocab_size_per_layer_input entity_vocab_size decoder_vocab_size
        src_vocab_size tgt_vocab_size unpadded_vocab_size""",
    64: """hidden_size n_embd d_model dim embed_dim emb_dim embedding_size word_embed_proj_dim
        mm_embed_dim lru_width attention_hidden_size d_embed n_embed input_embedding_size
        output_embedding_size embedding_dim true_hidden_size intra_bottleneck_size ple_embed_dim
        hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size ngram_vocab_size_base
        encoder_hash_byte_group_vocab out_hidden_size text_hidden_size encoder_hidden_size
        projection_dim projector_hidden_size projection_hidden_size vision_hidden_size
        output_proj_dims output_dim vision_output_dim projector_input_dim projector_output_dim
        image_token_embed_dim decoder_hidden_size moe_hidden_size audio_hidden_size""",
    48: """intermediate_size ffn_dim n_inner d_ff dff d_inner hidden_dim decoder_ffn_dim
        encoder_ffn_dim ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size
        shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size
        dense_intermediate_size moe_shared_expert_intermediate_size block_ff_dim dim_ff
        expert_intermediate_size mlp_dim prefix_dense_intermediate_size mlp_only_intermediate_size
        shared_experts_intermediate_size share_expert_dim alignment_intermediate_size
        projection_intermediate_size projection_hidden_dim speech_encoder_intermediate_size
        patch_embed_hidden_size""",
    16: """head_dim d_kv kv_channels attention_head_dim d_head dim_head global_head_dim
        swa_head_dim kv_lora_rank q_lora_rank o_lora_rank qk_nope_head_dim v_head_dim
        swa_v_head_dim index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim
        mamba_d_state state_size ssm_state_size hidden_size_per_layer_input query_pre_attn_scalar
        hc_lowrank indexer_head_dim index_n_heads indexer_n_heads index_num_heads image_size
        resampler_head_dim downsample_hidden_size conv_channels subsampling_conv_channels""",
    8: """qk_rope_head_dim rotary_dim laurel_rank mamba_chunk_size chunk_size index_topk
        indexer_budget""",
    6: """sliding_window sliding_window_size attention_window_size attention_chunk_size
        local_attention window_size""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads swa_num_attention_heads num_experts num_local_experts
        n_routed_experts moe_num_experts zero_expert_num linear_num_value_heads linear_num_heads
        index_topk_blocks patch_size num_query_tokens latent_query_num mm_tokens_per_image
        resampler_n_latents resampler_n_heads num_image_tokens encoder_num_attention_heads
        decoder_num_attention_heads speech_encoder_attention_heads num_sliding_attention_heads
        num_encoder_attention_heads num_decoder_attention_heads""",
    2: """num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads
        num_global_key_value_heads num_experts_per_tok moe_topk moe_top_k moe_k top_k_experts
        linear_num_key_heads num_experts_per_token max_window_layers o_groups
        indexer_compress_ratio index_kpool index_block_size index_compression
        index_num_local_tokens resampler_depth num_global_layers pooling_kernel_size""",
    1: """n_group num_expert_group topk_group first_k_dense_replace num_dense_layers
        index_num_sink_tokens insert_layer_id""",
    0: "num_kv_shared_layers",
}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_OTHER_DEPTHS = """encoder_layers depth layers num_encoder_layers num_decoder_layers
    encoder_num_hidden_layers decoder_num_hidden_layers speech_encoder_layers"""
_SMALL |= dict.fromkeys((*_DEPTHS, *_OTHER_DEPTHS.split()), _LAYERS)
# These lists are the same in every model that has them.
_FIXED: dict[str, Any] = {
    "conv_dim": [16] * 7,
    "fullatt_block_indexes": [1, 3],
    "global_attn_indexes": [1, 3],
    "image_grid_pinpoints": [[8, 8]],
}
# Special tokens are numbered down from the last id. Some are needed although they default to None.
_SPECIAL = re.compile(r"(.*)_token_(?:id|index)|(.*(?:start|end|newline|patch|res|loc|mask))_id")
_NEEDED = re.compile("image|video|audio|decoder_start|.*(_start|_end|newline)")

# What shrinking alone leaves inconsistent, or leaves out. It holds for parts of models too.
_MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_n_groups": 1}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_TWO_HYBRIDS = {"layers_block_type": ["linear_attention", "hybrid"] * 2}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32, **_TWO_HYBRIDS}
_INDEXED = "indexed_attention"
_SHARED_INDEX = {"indexer_types": ["full", "shared"] * 2}
_NGRAMS = {"ple_layer_ids": [1], "number_of_conv_states": 3, "eos_token_id": 130}
_CHANGES: dict[str, dict[str, Any]] = {
    "bamba": {**_MAMBA_2, "attn_layer_indices": [1, 3]},
    "blt": {"num_hidden_layers": _LAYERS},  # generate asks for it
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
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
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "dots3_note_text": {
        "head_dim": 24,
        "swa_head_dim": 24,
        **{f"swa_{x}": 4 for x in ("num_attention_heads", "num_key_value_heads")},
        **{f"swa_{x}": 16 for x in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim")},
        "swa_v_head_dim": 16,
    },
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 0, "position_embedding_type": "rotary"},
    "esmc": {"num_key_value_heads": 4},
    "falcon": {"new_decoder_architecture": True},
    "falcon_h1": {**_MAMBA_2, "mamba_d_ssm": 128},
    # Its scores are unscaled. With heads of 512, float32's rounding exceeds the tolerance.
    "gemma4_unified_text": {"global_head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {**_MAMBA_2, "layer_types": ["mamba", "attention"] * 2},
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "hy_v4": _SHARED_INDEX,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "layer_types": ["sliding_attention"] + [_INDEXED] * 3,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 1, 3],
        "num_attention_heads": 32,  # the indexer borrows its heads from one group of these
        "index_topk": 5,
        "index_pool_size": 12,
    },
    "led": {"attention_window": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},  # by default it has no conv
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", _INDEXED] * 2, "index_n_heads": 2},
    "mistral4": {"head_dim": 16},  # half of it is rotated
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 1},
    "pegasus_x": {"block_size": 8, "num_global_tokens": 2},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "layer_types": None},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": 6, "layer_types": None},
    "qwen4_exp_text": {
        **{f"indexer_{x}": _SMALL[f"indexer_{x}"] for x in ("n_heads", "head_dim", "budget")},
        "indexer_compress_ratio": 2,
        "indexer_kv_heads": 1,
        **_NGRAMS,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": {**_ZAMBA, "mamba_headdim": 16, "hybrid_layer_ids": [1, 3]},
    "zaya": {"num_experts_per_tok": 1},
}

# Towers for pictures and sounds. Most are cut to give four tokens, as media.py expects.
_FOUR_PATCHES = {"vision_config": {"image_size": 8}}
_VQ = {"base_channels": 32, "channel_multiplier": [1, 1, 1], "num_res_blocks": 1, "embed_dim": 8}
_VQ |= {"latent_channels": 8, "attn_resolutions": []}
_CODES = range(8)  # of a quantised picture, which take the ids from 120
_SAM = {"image_size": 32, "output_channels": 16, "window_size": 3, "downsample_channels": [32, 64]}
_MOLMO: dict[str, Any] = {"adapter_config": {"vision_feature_layer": [3, 1]}}
_MOLMO |= {"vision_config": {"num_position_embeddings": 16}}
_FOUR_FRAMES = {"intermediate_size": 256}  # the projector reads this as four frames side by side
_CONFORMER = {"hidden_dim": 64, "context_size": 8, "max_pos_emb": 16}
_WAVES = {"num_filters": 4, "downsampling_ratios": [20, 20], "depths": [1, 1, 1], "vae_std": 0.0}
_CHANGES |= {
    "apertus1p5": {
        "image_token_offset": 120,
        "audio_token_offset": 128,
        "vision_config": {**_VQ, "codebook_size": 8, "resolution": 8, "spatial_scale_factor": 4},
    },
    "aria": {
        "projector_patch_to_query_dict": {16: 4},
        "max_value_projector_patch_to_query_dict": 4,
    },
    "chameleon": {
        "image_token_id": 128,
        "vocabulary_map": {"<image>": 128} | {f"IMGIMG{'ABCDEFGH'[n]}Z": 120 + n for n in _CODES},
        "vq_config": {**_VQ, "num_embeddings": len(_CODES), "resolution": 8},
    },
    "clip_vision_model": {"image_size": 8},
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 1, "word_boundary_layer": 3},
    "deepseek_ocr2_sam_vision_model": _SAM,
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] + ["sparse"] * 3},
    "deepseek_vl": _FOUR_PATCHES,
    "deepseek_vl_hybrid": {**_FOUR_PATCHES, "high_res_vision_config": _SAM},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48},
    "emu3": {
        "image_token_id": 128,
        "vocabulary_map": {"<image>": 128, "<|extra_200|>": 129}
        | {f"<|visual token {n:06}|>": 120 + n for n in _CODES},
        "vq_config": {
            **_VQ,
            "codebook_size": len(_CODES),
            "hidden_size": 32,
            "embed_dim": 32,
            "latent_channels": 32,
        },
    },
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [48, 32]},
    "florence_vision": {
        "depths": [1] * 4,
        "embed_dim": [16, 16, 32, 64],
        "num_heads": [2] * 4,
        "num_groups": [2] * 4,
        "image_size": 64,
    },
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 16}},
    "fuyu": {"image_size": 8},
    "git": _FOUR_PATCHES,
    "glmasr_encoder": _FOUR_FRAMES,
    "got_ocr2_vision": _SAM,
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0], [-2, 1]],
        "spatial_target_layers": [0, 1, 2, 3],
        "downsample_rate": "1/2",
        "image_grid_pinpoints": [[16, 16]],
        "vision_config": {"image_size": 16},
    },
    "granite_docling_vision": {"scale_factor": 2},
    "granite_speech_encoder": _CONFORMER,
    "granite_speech_plus_encoder": _CONFORMER,
    "hy_v4_vl_text": _SHARED_INDEX,
    "janus": {**_FOUR_PATCHES, "vq_config": {**_VQ, "num_embeddings": len(_CODES)}},
    "llama4_vision_model": {"intermediate_size": 256},
    "llava_onevision": _FOUR_PATCHES,
    "minimax_m3_vl": {"merged_hidden_size": 256},
    "mistral_large4_text": {"kv_source_layers": [0, 1, 0, 3], "no_rope_layers": [1, 0, 1, 0]},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"intermediate_layers_indices": [1], "vision_output_dim": 128},
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "moonshine": {"encoder_num_key_value_heads": 4, "decoder_num_key_value_heads": 4},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "moonshine_streaming_encoder": {"num_key_value_heads": 4},
    "muse_glimmer": {"out_hidden_size": 256},
    "muse_spark": {"out_hidden_size": 256, "audio_config": {"hidden_sizes": [16] * 4}},
    "nemotron3_5_transcribe_asr_audio": {"num_key_value_heads": 4},
    "nemotron3_diarization_audio": {"num_key_value_heads": 4},
    "ovis2": _FOUR_PATCHES,
    "paligemma": _FOUR_PATCHES,
    "pp_chart2table_vision": _SAM,
    "qwen2_5_omni_thinker": {"vision_start_token_id": 128},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 128},
    "step3p5": {"sliding_window": 6},
    "step3p5_vision": {"image_size": 32},
    "unlimited_ocr_sam_vision_model": _SAM,
    "unlimited_ocr_text": {"num_key_value_heads": 4},
    "unlimited_ocr_vision_encoder": {"image_size": 8},
    "vibevoice_acoustic_tokenizer": _WAVES,
    "vibevoice_acoustic_tokenizer_encoder": _WAVES,
    "vipllava": {"vision_feature_layer": [-2, 1]},
    "voxtral_encoder": _FOUR_FRAMES,
    "wavtokenizer_encoder": {"codebook_dim": 64, "num_filters": 4, "codebook_size": 8},
}
# Multimodal rotation shares a head's frequencies among time, height and width.
_SECTIONS = {
    "ernie4_5_vl_moe_text": [3, 3, 2],
    "glm4v_moe_text": [2, 1, 1],
    "hy_v4_vl_text": [2, 1, 1],
    **{f"{x}_text": [2, 3, 3] for x in ("cosmos3_edge", "glm4v", "glm_ocr", "qwen2_5_omni")},
}


def types_of(family: str) -> list[str]:
    kinds = sorted({kind for maker in FAMILIES[family] for kind in _types_made_by(maker)})
    if family in (SEQ2SEQ, AUDIO_TEXT):
        return [kind for kind in kinds if _has_two_stacks(kind) == (family == SEQ2SEQ)]
    return kinds


def tiny_config(kind: str, family: str = CAUSAL, **changes: Any) -> Any:
    default = transformers.AutoConfig.for_model(kind)
    fields = default.to_dict()
    if family == IMAGE_TEXT and fields.get("vision_config", {}) is None:  # Gemma 4 has no default
        fields["vision_config"] = transformers.AutoConfig.for_model(f"{kind}_vision").to_dict()
    if default.is_encoder_decoder and family not in (CAUSAL, MASKED):
        fields.setdefault("decoder_start_token_id", None)  # generate needs one
    if "is_decoder" in fields and family in (CAUSAL, MASKED):
        fields["is_decoder"] = family == CAUSAL
    return type(default).from_dict(_shrunk(fields, {}) | changes)


def tiny_model(config: Any, attention: str, family: str = CAUSAL) -> Any:
    """The same weights for every attention. They are large, so that it is far from uniform."""
    makers = FAMILIES[family]
    maker = next((x for x in makers if config.model_type in _types_made_by(x)), makers[0])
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


def _types_made_by(maker: Any) -> list[str]:
    return list(maker._model_mapping._model_mapping)


def _has_two_stacks(kind: str) -> bool:
    return kind.endswith("encoder-decoder") or (
        transformers.AutoConfig.for_model(kind).is_encoder_decoder
    )


def _shrunk(fields: dict[str, Any], tokens: dict[str, int]) -> dict[str, Any]:
    """`tokens` collects the special tokens' ids, which all the parts of a model share."""
    kind = fields.get("model_type", "")
    depth = next((fields[name] for name in _DEPTHS if isinstance(fields.get(name), int)), None)
    small = {name: _shrunk_value(name, value, depth, tokens) for name, value in fields.items()}
    if small.get("model_type") == "":  # DBRX's parts refuse these in older transformers
        small = {k: v for k, v in small.items() if k not in ("_name_or_path", "output_attentions")}
    small.pop("per_layer_config", None)  # it numbers the layers, and is worked out again
    if kind in _SECTIONS or ("_vl_" in kind and "rope_parameters" in small):
        sections = {"mrope_section": _SECTIONS.get(kind, [2, 3, 3])}
        small["rope_parameters"] = (small["rope_parameters"] or _ROPE) | sections
    if small.get("kv_lora_rank"):  # latent attention has a key for every head, and a short rotation
        small |= {"num_key_value_heads": 4}
        small |= {"head_dim": 8} if "head_dim" in small else {}
        small.pop("qk_head_dim", None)
    if "spatial_merge_size" in small and "window_size" in small:  # in pixels, for 2 by 2 patches
        small["window_size"] = 8
    if "num_mel_bins" in small and "max_source_positions" in small:  # a sound's fixed length
        small["max_source_positions"] = 16
    for name, value in copy.deepcopy(_CHANGES.get(kind, {})).items():
        is_part = name.endswith("_config") and small.get(name)
        small[name] = small[name] | value if is_part else value
    return small


def _shrunk_value(name: str, value: Any, depth: int | None, tokens: dict[str, int]) -> Any:
    if isinstance(value, dict):
        return _shrunk(value, tokens)
    if name in _FIXED:
        return copy.deepcopy(_FIXED[name])
    if isinstance(value, list) and len(value) == depth and "layer" in name + "layer" * (depth > 4):
        # One entry a layer. Keep every kind, and end as it ended.
        kinds = list({repr(x): x for x in reversed(value)}.values())
        return [_shrunk_value(name, x, None, tokens) for x in reversed((kinds * _LAYERS)[:_LAYERS])]
    if isinstance(value, list | tuple) and name in ("image_size", "patch_size") and len(value) == 2:
        return [_SMALL[name]] * 2
    if name == "pad_token_id":
        return 0
    if special := _SPECIAL.fullmatch(str(name)):
        role = special[1] or special[2]
        wanted = value or (value is None and _NEEDED.fullmatch(role))
        return tokens.setdefault(role, VOCABULARY - 1 - len(tokens)) if wanted else value
    if type(value) is int and value > 0 and name in _SMALL:
        return _SMALL[name]
    if value is None and name in ("num_key_value_heads", "head_dim", "num_experts_per_tok"):
        return _SMALL[name]
    return value
