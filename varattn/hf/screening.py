"""Refuses, or warns of, a packed batch that would go wrong outside attention."""

from typing import Any

import torch
import transformers
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from varattn import tracing
from varattn.backends.boundaries import check_without_waiting
from varattn.hf import model_table, telling
from varattn.hf.documents import Documents
from varattn.hf.inputs import Inputs
from varattn.hf.model_table import Head

_PAD = "Pad instead of packing: one example a row, with an attention_mask."
_CHECK = f"varattn.check_packing(model) shows whether its documents stay apart. If not: {_PAD}"
_ONE_PROMPT = "Generate from one prompt a row."
_WAS_PACKED = "_varattn_was_packed"  # an attribute that we give a cache
_AXES = (
    "this model places images on three axes, so it needs position_ids of shape (4, batch, tokens): "
    "each example's text positions and then its three axes"
)


def require_attention_interface(model: Any) -> None:
    """Only of transformers' own classes: its test reads the source, which others may not have."""
    if model_table.is_upstream(type(model)) and (
        model_table.quirks(model.config).own_attention or not model._can_set_attn_implementation()
    ):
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


def refusal(model: Any, adapters: list[Any]) -> str | None:
    """Why this model can take no packed batch at all. `adapters` are PEFT's active settings."""
    if has_two_sides(model):
        return "it cannot pair an encoder's documents with a decoder's"
    if any(settings.is_prompt_learning for settings in adapters):
        return "prompt tuning, or a cached prefix, comes once a row and not before each document"
    # A subclass with a forward of its own may pool each document. Its outputs will show.
    pools = head_of(model) is Head.PER_ROW and model_table.has_upstream_forward(type(model))
    return "this head gives one result a row" if pools else None


def refuse_if_packed(model: Any, inputs: Inputs, cause: str) -> None:
    message = f"varattn cannot take a packed batch here: {cause}; pad instead"
    packed, (cu, ids, _, _) = inputs.packed, inputs.documents.forms
    if packed is None:
        return
    if cu is not None and has_two_sides(model):  # they would be taken for the decoder's too
        raise NotImplementedError(message)
    # A plain error is worth a wait where the batch has one anyway, or is all but sure to be packed.
    may_wait = ids is not None if cu is None else len(cu) > len(inputs.tokens) + 1
    if may_wait and tracing.values_are_known(packed) and packed:
        raise NotImplementedError(message)
    telling.raise_if(packed, NotImplementedError, message)


def vouches_for(model: Any, upstream: bool, inputs: Inputs) -> bool:
    """Whether its layers are known to keep documents apart. If not, a packed batch warns."""
    given, config = inputs.given, model.config.get_text_config()
    if (doubt := model_table.doubt_about(config, upstream)) is not None:
        _warn(inputs.packed, doubt, _CHECK)
        return False
    if (fault := model_table.quirks(config).fault(config, inputs.tokens.shape[1])) is not None:
        _warn(inputs.packed, fault)
        return False
    ids = given.get("position_ids")
    if not isinstance(ids, Tensor) or not _needs_axes(model, given, ids, inputs.documents):
        return True
    # On three axes, an example starts where the position is 0 on all of them.
    _warn(inputs.packed if ids.ndim == 2 else _restarts_on_all_axes(inputs, ids), _AXES)
    return False


def warn_of_what_acts_by_row(model: Any, adapters: list[Any], inputs: Inputs) -> None:
    """Of all that comes before or after the layers, and treats a row as one example."""
    packed = inputs.packed
    if packed is None:
        return
    if head_of(model) is Head.OVER_POSITIONS:
        _warn_of_spans(packed)
    kept = inputs.given.get("logits_to_keep")
    if isinstance(kept, int) and kept == 1:  # as `generate` asks
        _warn(packed, "it gives only each row's last logits, as for generating", _ONE_PROMPT)
        _warn(
            inputs.had_a_numbered_mask(),
            "its position_ids jump, as when `generate` turns a numbered attention_mask into one of "
            "0 and 1, under which the documents see each other",
            _ONE_PROMPT,
        )
    for settings in adapters:
        if (fault := model_table.adapter_fault(settings)) is not None:
            _warn(packed, fault)
        elif (doubt := model_table.adapter_doubt(settings)) is not None:
            _warn(packed, doubt, _CHECK)
    if model.training and has_neftune(model):
        _warn(
            packed,
            "NEFTune divides its noise by the root of the row's length, so each document gets less "
            "than it would padded",
            f"Multiply neftune_noise_alpha by the root of the documents in a row, or: {_PAD}",
        )
    threshold = model_table.rope_threshold(model.config.get_text_config())
    if threshold is not None:
        ids = inputs.given.get("position_ids")
        highest = (ids if isinstance(ids, Tensor) else inputs.positions()).max()
        _warn(
            packed & (highest.to(packed.device) >= threshold),
            f"one document passes {threshold} positions, so dynamic or long RoPE changes the "
            "rotation of every other document too",
            f"Keep examples of over {threshold} tokens in batches of their own.",
        )


def look_at_outputs(model: Any, inputs: Inputs, output: Any) -> None:
    """Warn of a result that is one for each row, whatever class made it."""
    if inputs.packed is None or output is None:
        return
    head, results = head_of(model), _named_results(output)
    for _, x in results:
        if isinstance(x, transformers.Cache) and tracing.values_are_known():
            setattr(x, _WAS_PACKED, inputs.packed)
    if head is Head.PER_TOKEN and model_table.has_upstream_forward(type(model)):
        return
    tensors = [(name, x) for name, x in results if isinstance(x, Tensor) and x.is_floating_point()]
    only_a_loss = head is Head.PER_ROW and all(x.ndim == 0 for _, x in tensors)
    for name, x in tensors:
        if name == "start_logits":
            _warn_of_spans(inputs.packed)
        elif only_a_loss or _is_one_a_row(name, x, inputs.tokens):
            _warn(
                inputs.packed,
                f"its {name} has one result for each row, not for each document",
                f"Pool each document's hidden states yourself, or: {_PAD}",
            )


def warn_of_a_packed_cache(cache: Any) -> None:
    if tracing.values_are_known() and hasattr(cache, _WAS_PACKED):
        packed = vars(cache).pop(_WAS_PACKED)
        _warn(
            packed & (cache.get_seq_length() > 0),
            "its cache holds several documents in a row, and new tokens see them all",
            _ONE_PROMPT,
        )


def _named_results(output: Any) -> list[tuple[str, Any]]:
    if isinstance(output, dict):
        return [(str(name), x) for name, x in output.items()]
    if isinstance(output, (tuple, list)):
        return [(f"output {number}", x) for number, x in enumerate(output)]
    return [("output", output)]


def head_of(model: Any) -> Head:
    return model_table.head_of(type(model), type(model.config))


def require_boundaries_over_the_slots(inputs: Inputs) -> None:
    given, tokens, cu = inputs.given, inputs.tokens, inputs.documents.cu_seq_lens
    mask = given.get("attention_mask")
    mask = mask if isinstance(mask, Tensor) and mask.shape == tokens.shape[:2] else None
    if cu is None or cu.ndim != 1 or not len(cu) or not tracing.values_are_known(cu, mask):
        return  # `with_row_starts` reports a bad shape
    slots = tokens.shape[0] * tokens.shape[1]
    lost_ids = tokens.ndim == 3 and "position_ids" in given and given["position_ids"] is None
    if lost_ids and int(cu[-1]) < slots:
        raise NotImplementedError(
            f"varattn got cu_seq_lens_q for {int(cu[-1])} tokens but embeddings for {slots}, as in "
            "prompt tuning, where each example needs the prompt before it; pad instead"
        )
    if mask is not None:
        check_without_waiting(_require_pads_counted, cu, mask)


def _require_pads_counted(cu: Tensor, mask: Tensor) -> None:
    end, real = int(cu[-1]), mask.flatten().bool()
    if end == real.sum() and real[end:].any():
        raise ValueError(
            f"cu_seq_lens_q ends at {end}, so it counts only the real tokens; it must index "
            f"all {len(real)} slots of the flattened batch, pads included"
        )


def _warn(packed: Tensor | None, doubt: str, cure: str = _PAD) -> None:
    if packed is not None:
        telling.warn_if(packed, f"varattn cannot vouch for this packed batch: {doubt}. {cure}")


def _warn_of_spans(packed: Tensor) -> None:
    _warn(packed, "its head picks one span for each row, by a softmax over all the documents")


def _is_one_a_row(name: str, x: Tensor, tokens: Tensor) -> bool:
    """(rows), (rows, n) or (rows, 1, n), where n does not count tokens or next-token labels."""
    # `statically_known_true` keeps torch.export from tying a length to the size of a model.
    rows, width = tokens.shape[:2]
    if x.ndim == 0 or "loss" in name or not statically_known_true(x.shape[0] == rows):
        return False
    if x.ndim == 2 and "pool" not in name:
        return not any(statically_known_true(x.shape[1] == n) for n in (width, width - 1))
    return all(statically_known_true(size == 1) for size in x.shape[1:-1])


def has_two_sides(model: Any) -> bool:
    return getattr(model.config, "is_encoder_decoder", False)


def has_neftune(model: Any) -> bool:
    try:
        return bool(getattr(model.get_input_embeddings(), "neftune_noise_alpha", None))
    except NotImplementedError:  # a model need not say where its embeddings are
        return False


def _needs_axes(model: Any, given: dict[str, Any], ids: Tensor, documents: Documents) -> bool:
    if ids.ndim == 3:
        return len(ids) == 3 and not documents.has_a_form
    has_grid = any(given.get(name) is not None for name in ("image_grid_thw", "video_grid_thw"))
    return has_grid and hasattr(model.base_model, "get_rope_index")


def _restarts_on_all_axes(inputs: Inputs, ids: Tensor) -> Tensor | None:
    slots = torch.arange(1, ids.shape[2] + 1, device=ids.device)
    on_axes = Inputs(inputs.given, inputs.tokens, Documents(position_ids=slots * ids.any(0)))
    on_axes.read()
    return on_axes.packed
