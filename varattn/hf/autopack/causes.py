"""What cannot be packed. Each function gives the cause, or None."""

from typing import Any

import torch
from torch import Tensor

from varattn.hf import NAME, models, user_code
from varattn.hf.activations import tensors_in
from varattn.hf.autopack import cache, inputs
from varattn.hf.forward.call import Call
from varattn.hf.forward.documents import fits
from varattn.hf.masks.plan import Planned, work_out
from varattn.internals import modules_in

BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", *inputs.TOKEN_TYPES)
_FOR_THE_HEAD = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep")
OVER_POSITIONS = "its head takes a softmax over the whole row, pads included"
_RANDOM = ("drop", "jitter", "noise")  # in the name of a rate


def of_the_model(model: Any, backbone: Any) -> str | None:
    """Why no batch of this model can be packed, in either way."""
    config = model.config.get_text_config()
    if models.head_of(model) is models.Head.OVER_POSITIONS:
        return OVER_POSITIONS
    if backbone is None:
        return "its layers are not transformers' own code"
    has_a_known_half = any(map(models.packs_by_layer, models.configs_in(model)))
    if models.has_a_source(model) and has_a_known_half and models.has_upstream_code(type(backbone)):
        return None
    if not models.packs_by_layer(config) and not models.may_be_packed(config):
        return (
            "it has inputs other than text, or a kind of cross-attention that varattn does not know"
        )
    unknown = None if models.is_known(config) else models.mixing_layers(config)
    return unknown or models.doubt_about(backbone, config)


def of_the_call(call: Call) -> str | None:
    """Why this batch cannot be packed, in either way."""
    if fault := models.fault_in(call.adapters):
        return fault
    if any(x.given.get("adapter_names") is not None for x in call.callers()):
        return "adapter_names gives each row an adapter of its own"
    if call.setting("output_attentions"):
        return "output_attentions asks for the attention weights of the pads too; leave it out"
    for name in BY_TOKEN[2:]:
        # The batch's pads are known from the first of the masks that were made ahead.
        is_ready = name == "attention_mask" and any(inputs.ready_masks(call)[:1])
        if (x := call.given.get(name)) is None or is_ready:
            continue
        x = x[0] if name == "position_ids" and getattr(x, "ndim", 0) == 3 else x
        if not isinstance(x, Tensor) or not fits(x, *call.batch.real.shape):
            return f"{name} does not have just one number for each token"
    return None


def against_one_row(call: Call, backbone: Any) -> str | None:
    """Why the backbone cannot get a packed row. Its layers may still be packed one at a time."""
    width, given, config = call.batch.real.shape[1], call.given, backbone.config.get_text_config()
    is_ours = config._attn_implementation == NAME
    if not (is_ours and models.is_checked(config) and models.may_be_packed(config)):
        return "its positions, masks or cross-attention work only on padded rows"
    if models.needs_rows(config) and cache.is_asked_for(call):
        return "its recurrent or sparse layers fill a cache row by row"
    if fault := models.fault(config, width):
        return fault
    if (getattr(config, "attention_chunk_size", None) or width) < width:
        return "its rows are longer than its attention_chunk_size"
    marks_a_prefix = backbone.config.model_type in models.MARK_A_PREFIX
    if marks_a_prefix and given.get("token_type_ids") is not None:
        return "token_type_ids mark a prefix with bidirectional attention"
    if not all(map(_runs_on_a_kernel, inputs.ready_masks(call))):
        return "its attention mask is not a 2-D mask of pads"
    return next(
        (f"varattn does not know how to pack the input {name}" for name in unplaced(call)), None
    )


def _runs_on_a_kernel(mask: Any) -> bool:
    if mask is None or mask.pattern is None or mask.pattern.groups is not None:
        return False
    return mask.pattern.images is None or isinstance(
        work_out(mask, None, False)(mask.device), Planned
    )


def unplaced(call: Call) -> list[str]:
    """The arguments that hold tensors, such as images, that we do not know how to pack."""
    known: tuple[str, ...] = (*BY_TOKEN, *_FOR_THE_HEAD, *inputs.LEFT_OUT)
    known += (*inputs.FROM_MEDIA, *inputs.BY_MARKED_SLOT) if models.is_stack(call.model) else ()
    holders = (n for n, x in call.given.items() if isinstance(x, Tensor) or any(tensors_in(x)))
    return [name for name in holders if name not in known]


def source_of(call: Call) -> Tensor | None:
    """(B, S): the slots of the encoder's output that a decoder may see."""
    states, mask = call.given.get("encoder_hidden_states"), call.given.get("encoder_attention_mask")
    if states is None:
        return None
    if isinstance(mask, Tensor) and mask.shape == states.shape[:2]:
        return mask != 0
    return states.new_ones(states.shape[:2], dtype=torch.bool)


def hook_in(modules: list[Any]) -> str | None:
    hook = user_code.own_hook(modules)
    return hook and (
        f"the hook {hook} would see one packed row in place of the padded batch; remove it while "
        "you do not need it"
    )


def of_the_code(model: Any, modules: list[Any]) -> str | None:
    """For the modules of `model` that would see the packed row."""
    if cause := hook_in(modules):
        return cause
    if layers := user_code.own_layers(modules, models.trusted_layers(model)):
        return (
            f"{layers[0]} would see one packed row in place of the padded batch; if it treats "
            "each token by itself, call varattn.check_packing(model) once"
        )
    return None


def is_a_plain_lookup(model: Any, embedding: Any) -> bool:
    """Whether equal ids get equal vectors, and no slot affects another's vector or gradient."""
    modules = modules_in(embedding)
    counts_uses = any(getattr(x, "scale_grad_by_freq", False) for x in modules)
    return not (counts_uses or models.adds_noise(model) or of_the_code(model, modules))


def draws_at_random(call: Call, config: Any) -> bool:
    """Whether dropout, or other noise, is at work in the model."""
    training = [x for x in modules_in(call.model) if x.training]
    rates = [getattr(x, "p", 0) for x in training if "Dropout" in type(x).__name__]
    others = [vars(x) for x in training if not type(x).__module__.startswith("torch.")]
    # Most layers copy their rates from the config. A few read that of attention from it each time.
    rates += [getattr(config, "attention_dropout", 0)] if others else []
    rates += [x.peft_type == "PVERA" for x in call.adapters]  # it samples
    names = {name for x in others for name, rate in x.items() if type(rate) is float and rate}
    return any(rates) or any(word in name for name in names for word in _RANDOM)
