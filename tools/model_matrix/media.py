"""Batches with pictures or sounds for tiny.py's models, as their processors would make them."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_OPENING = [7, 11]  # the tokens that every row begins with
_PATCH = 4  # the side of a patch
_PIXELS = 3 * _PATCH**2  # the numbers in a patch
_UNNAMED = 120  # the placeholder of a model whose config names none
_STARTS = "vision_start_token_id image_start_token_id image_start_id im_start_id boi_token_id"
_ENDS = "vision_end_token_id image_end_token_id image_end_id im_end_id eoi_token_id"
_SOUNDS = ("input_features", "input_values")


def _by_type(groups: dict[Any, str]) -> dict[str, Any]:
    return {kind: value for value, kinds in groups.items() for kind in kinds.split()}


# How many placeholders a picture or sound takes, where that is not four. They are listed rather
# than measured, so that making a batch does not run the model under test.
_COUNTS: dict[str, int] = _by_type(
    {
        0: "blip git udop",
        1: "idefics mllama",
        3: "granite_speech granite_speech_plus",
        5: "florence2",
        6: "emu3 hy_v4_vl",
        7: "unlimited_ocr",
        8: "hunyuan_vl audioflamingo3 musicflamingo qwen2_audio",
        13: "qwen3_asr",
        145: "deepseek_ocr2",
        10: "llava_next llava_next_video llava_onevision granite4_vision",
    }
)
# The shape of one picture or sound, where the rules in _picture and _sound do not give it.
_SHAPES: dict[str, tuple[int, ...]] = _by_type(
    {
        (1, 1, 3, 16, 16): "idefics idefics2 idefics3 smolvlm granite_docling instructblipvideo",
        (1, 2, 3, 8, 8): "llava_next llava_next_video llava_onevision",
        (1, 2, 3, 16, 16): "granite4_vision",
        (1, 1, 4, 3, 16, 16): "mllama",
        (1, 3, 8, 8): "chameleon emu3 apertus1p5",
        (1, 3, 32, 32): "deepseek_ocr2 unlimited_ocr",
        (16, 3, 4, 4): "kimi_k25 paddleocr_vl",
        (1, 16, 48): "gemma4 lfm2_vl molmo2 molmo3",
        (16, 48): "nemotron_h_omni",
        (1, 4, 48): "fuyu",
        (1, 4, 192): "gemma4_unified",
        (4, 2, 4, 4, 3): "inkling_mm_model",
        (1, 3, 4, 64): "minicpm_ocr",
        (1, 3, 4, 256): "minicpmv4_6 minicpmv4_7",
        (1, 32, 128): "canary cohere_asr cohere_asr_v2 nemo_speechlm",
        (1, 32, 80): "speech_to_text",
        (4, 8, 8, 3): "inkling2 inkling2_loop",
        (1, 128, 100): "qwen3_asr",
        (1, 4, 560): "fun_asr_nano",
        (1, 16, 64): "pop2piano",
        (1, 1, 1600): "omniasr vibevoice vibevoice_asr",
        (1, 15, 160): "granite_speech granite_speech_plus",
    }
)
# These take image_sizes for the sake of other towers, and their processors do not give it.
_UNSIZED = ("llava", "aya_vision", "cohere2_vision", "internvl", "qianfan_ocr")
# These take input_ids, but their encoders are not given any text.
_READ_NO_TEXT = ("pop2piano", "pp_formulanet")


def batch_of(
    model: Any, texts: list[list[int]], pictures: list[int], side: str = "right"
) -> dict[str, Any]:
    """The arguments of one padded pass, whose row n has picture or sound number `pictures[n]`."""
    config = model.config
    takes = set(inspect.signature(type(model).forward).parameters)
    if takes & {"pixel_values", "flattened_patches"}:
        media = [_picture(config, takes, _seeded(n)) for n in pictures]
    elif takes & set(_SOUNDS):
        media = [_sound(config, takes, _seeded(n)) for n in pictures]
    else:
        media = [{} for _ in pictures]
    batch = {name: torch.cat([x[name] for x in media]) for name in media[0]}
    if "target_sizes" in batch:  # MiniCPM puts all the patches in one strip
        batch["pixel_values"] = torch.cat([x["pixel_values"] for x in media], -1)
    marks = _placeholders(config, takes) if batch else []
    if not config.is_encoder_decoder:
        rows = [_OPENING + marks + text for text in texts]
    else:
        batch |= _padded(texts, side, "decoder_")
        if "input_ids" not in takes or config.model_type in _READ_NO_TEXT:
            return batch
        rows = [_OPENING + marks + _source(n) for n in pictures]
    batch |= _padded(rows, side)
    return batch | _for_each_token(config, takes, batch["input_ids"])


def _seeded(number: int) -> torch.Generator:
    return torch.Generator().manual_seed(number)


def _source(number: int) -> list[int]:
    """With the opening, it has from 5 to 25 tokens."""
    return torch.randint(5, 120, (3 + number * 8 % 21,), generator=_seeded(number)).tolist()


def _padded(rows: list[list[int]], side: str, prefix: str = "") -> dict[str, Tensor]:
    ids = pad_sequence([torch.tensor(x) for x in rows], batch_first=True, padding_side=side)
    return {f"{prefix}input_ids": ids, f"{prefix}attention_mask": (ids > 0).long()}


def _field(config: Any, names: str, default: Any = None) -> Any:
    """The first of these fields that the config has, or else that one of its parts has."""
    found = [getattr(config, name, None) for name in names.split()]
    parts = [getattr(config, name, None) for name in config.sub_configs]
    found += [_field(part, names) for part in parts if part is not None]
    return next((x for x in found if x is not None), default)


def _placeholder(config: Any, takes: set[str]) -> int:
    roles = "image_token_id image_patch_id video_token_id"
    is_heard = "pixel_values" not in takes and takes & set(_SOUNDS)
    return _field(config, "audio_token_id" if is_heard else roles, _UNNAMED)


def _placeholders(config: Any, takes: set[str]) -> list[int]:
    marks = [_placeholder(config, takes)] * _COUNTS.get(config.model_type, 4)
    start, end = _field(config, _STARTS), _field(config, _ENDS)
    return [x for x in (start, *marks, end) if x is not None]


def _picture(config: Any, takes: set[str], rng: torch.Generator) -> dict[str, Tensor]:
    """Its pixels, and those descriptions of them that the model takes."""
    kind = config.model_type
    tower = getattr(config, "vision_config", None) or config
    size = int(torch.tensor(_field(tower, "image_size", 16)).max())
    shape: tuple[int, ...] = (1, 3, size, size)
    if "image_grid_thw" in takes:
        shape = (16, _PIXELS * _field(tower, "temporal_patch_size patch_temporal", 1))
    shape = _SHAPES.get(kind, shape)
    if "flattened_patches" in takes:  # each patch begins with its row and column, from 1
        patches = torch.cat([_places(4) + 1, torch.randn(16, _PIXELS, generator=rng)], 1)
        return {"flattened_patches": patches[None]}
    across = round((shape[-1] / _PATCH) ** 0.5)  # of the patches in MiniCPM's strip
    told = {
        "image_grid_thw": [[1, 2, 2] if kind.startswith("inkling2") else [1, 4, 4]],
        "image_grid_hw": [[4, 4]],
        "spatial_shapes": [[4, 4]],
        "target_sizes": [[across, across]],
        "image_sizes": [shape[-2:]],
        "image_merge_sizes": [2],
        "image_grids": [[0, 0, 2, 2]],
        "image_num_crops": [1],
        "image_token_pooling": [[n, n + 1, n + 4, n + 5] for n in (0, 2, 8, 10)],
        "aspect_ratio_ids": [[1]],
        "aspect_ratio_mask": [[[1, 0, 0, 0]]],
        "qformer_input_ids": [_OPENING],
        "qformer_attention_mask": [[1, 1]],
    }
    found = {name: torch.tensor(value) for name, value in told.items() if name in takes}
    if kind in _UNSIZED:
        del found["image_sizes"]
    if kind == "granite_docling":
        found["pixel_attention_mask"] = torch.tensor([[True]])
    if kind == "molmo3":  # time, row and column
        found["image_position_ids"] = torch.nn.functional.pad(_places(4), (1, 0))[None]
    elif "image_position_ids" in takes:  # column and row
        found["image_position_ids"] = _places(round(shape[1] ** 0.5)).flip(1)[None]
    if "spatial_shapes" in takes:
        found["pixel_attention_mask"] = torch.ones(shape[:2], dtype=torch.long)
    if "high_res_pixel_values" in takes:
        found["high_res_pixel_values"] = torch.randn(1, 3, 32, 32, generator=rng)
    return found | {"pixel_values": torch.randn(shape, generator=rng)}


def _places(across: int) -> Tensor:
    return torch.cartesian_prod(torch.arange(across), torch.arange(across))


def _sound(config: Any, takes: set[str], rng: torch.Generator) -> dict[str, Tensor]:
    name = "input_values" if "input_values" in takes else "input_features"
    bins = _field(config, "num_mel_bins", 80)
    shape = _SHAPES.get(config.model_type, (1, 1600) if name == "input_values" else (1, bins, 32))
    length = shape[-1] if shape[1] in (1, bins) else shape[1]  # time comes before or after the bins
    masks = takes & {"input_features_mask", "feature_attention_mask", "padding_mask"}
    masks |= {"attention_mask"} if config.is_encoder_decoder else set()
    found = {mask: torch.ones(1, length, dtype=torch.long) for mask in masks}
    if config.model_type.startswith("granite_speech"):  # its mask picks out tokens, not frames
        found["input_features_mask"] = torch.ones(1, _COUNTS[config.model_type], dtype=torch.bool)
    return found | {name: torch.randn(shape, generator=rng)}


def _for_each_token(config: Any, takes: set[str], ids: Tensor) -> dict[str, Tensor]:
    """What the model wants to be told about each token."""
    marked = (ids == _placeholder(config, takes)).long()
    after = (marked.cumsum(1) > 0).long()
    suffix = (after - marked) * (ids > 0)  # what PaliGemma attends to causally
    told = {
        "mm_token_type_ids": marked,
        "moe_mm_token_type_ids": (ids >= _UNNAMED).long(),  # with the start and the end
        "token_type_ids": suffix if config.model_type == "paligemma" else marked,
        "image_embeds_position_mask": marked,
        "image_attention_mask": after[..., None],
        "cross_attention_mask": after[..., None, None] * torch.tensor([1, 0, 0, 0]),
        "bbox": (ids[..., None] + torch.tensor([0, 0, 20, 10])) / 200 * (ids > 0)[..., None],
    }
    return {name: value for name, value in told.items() if name in takes}
