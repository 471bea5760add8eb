"""What cannot run as one row of tokens. Each function gives the cause, or None."""

from typing import Any

from torch import Tensor

from varattn.hf import models, user_code
from varattn.hf.forward.batch import BOUNDARY_KEYWORDS
from varattn.hf.forward.call import Call
from varattn.hf.forward.documents import fits
from varattn.internals import modules_in

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", *TOKEN_TYPES)
_FOR_THE_HEAD = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep")
LEFT_OUT = (*BOUNDARY_KEYWORDS, "cache_position")  # of the packed call
OVER_POSITIONS = "its head takes a softmax over every slot of a row, pads included"
_RANDOM = ("drop", "jitter", "noise")  # in the name of a rate


def of_the_model(model: Any, backbone: Any) -> str | None:
    config = model.config.get_text_config()
    if not models.may_be_packed(config) or getattr(model.config, "is_encoder_decoder", False):
        return "it has both an encoder and a decoder, or is not a model of text"
    if backbone is None:
        return "its layers are not transformers' own code"
    if models.head_of(model) is models.Head.OVER_POSITIONS:
        return OVER_POSITIONS
    return models.mixing_layers(config) or models.doubt_about(backbone, config)


def of_the_call(call: Call, backbone: Any) -> str | None:
    (rows, width), given = call.batch.real.shape, call.given
    config = backbone.config.get_text_config()
    if fault := models.fault(config, width, call.adapters):
        return fault
    if any(x.given.get("adapter_names") is not None for x in call.callers()):
        return "adapter_names gives each row an adapter of its own"
    if call.setting("output_attentions"):
        return "output_attentions asks for weights between all the slots; leave it out"
    if (getattr(config, "attention_chunk_size", None) or width) < width:
        return "its rows are longer than a chunk of its attention"
    if backbone.config.model_type in models.MARK_A_PREFIX and given.get(TOKEN_TYPES[0]) is not None:
        return "token_type_ids mark a prefix that is attended both ways"
    for name, x in given.items():
        if name in BY_TOKEN and x is not None and x is not call.batch.tokens:
            if not isinstance(x, Tensor) or not fits(x, rows, width):
                return f"{name} does not have just one number for each token"
        elif isinstance(x, Tensor) and name not in BY_TOKEN + _FOR_THE_HEAD + LEFT_OUT:
            return f"it cannot place {name} in a packed row"
    return None


def of_the_code(model: Any, modules: list[Any]) -> str | None:
    """For the modules of `model` that would see the packed row."""
    if (hook := user_code.own_hook(modules)) is not None:
        return f"the hook {hook} would see one packed row; remove it while you do not need it"
    if layers := user_code.own_layers(modules, models.trusted_layers(model)):
        return (
            f"{layers[0]} would see one packed row; if it treats each token by itself, call "
            "varattn.check_packing(model) once"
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
