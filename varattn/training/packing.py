"""Has a trainer's models drop their pads, and says what a pass will then take."""

from typing import Any

import transformers

from varattn.hf import AUTOPACK, models
from varattn.hf.autopack import causes, head
from varattn.hf.autopack.api import autopack, models_in
from varattn.hf.forward.call import Call, Forward
from varattn.training import trainers

MAY_LEAK = (
    "under this attention, the examples of a flattened batch may see each other; call "
    "varattn.autopack(model) first"
)


def keeps_documents_apart(model: Any) -> bool:
    has_flash = "flash" in str(model.config._attn_implementation)
    is_enough = has_flash and not models.needs_rows(model.config.get_text_config())
    return is_enough or models.has_chosen_varattn(model) or AUTOPACK in vars(model)


def turn_on(trainer: Any) -> bool:
    """Call `autopack` where it is needed. Returns whether the model has so far computed pads."""
    collator, model = trainer.data_collator, trainers.model_of(trainer)
    flattens = isinstance(collator, transformers.DataCollatorWithFlattening)
    if flattens or getattr(collator, "padding_free", False):
        if not keeps_documents_apart(model):
            raise trainers.CannotBalance(MAY_LEAK)
        return False
    was_padded = AUTOPACK not in vars(model)
    for each in (trainer.model, getattr(trainer, "ref_model", None)):
        if each is not None and AUTOPACK not in vars(models_in(each)[0]):
            autopack(each)
    return was_padded


def shares_prompts(trainer: Any) -> bool:
    """Whether all of the model computes a repeated prompt once. Layers on rows do not."""
    model = trainers.model_of(trainer)
    config, backbone = model.config.get_text_config(), models.backbone_in(model)
    if models.needs_rows(config) or models.packs_by_layer_alone(model):
        return False
    if not causes.is_a_plain_lookup(backbone, model.get_input_embeddings()):
        return False
    call = Call(model, Forward((), True), {}, adapters=trainers.adapters_of(trainer))
    is_asked = getattr(vars(model).get(AUTOPACK), "share_prefixes", False)
    return is_asked and not causes.draws_at_random(call, config)


def pads_are_free(trainer: Any, name: str) -> bool:
    """Whether a padded pass builds nothing large in the padded shape, not even its logits."""
    model, fused = trainers.model_of(trainer), name != trainers.PLAIN
    return trainer.label_smoother is None and head.stays_on_one_row(model, fused)


def tokens_a_label(model: Any) -> int:
    """TRL's head holds a label's logits twice. A token holds at least its input to each layer."""
    config = model.config.get_text_config()
    return -(-2 * config.vocab_size // (config.num_hidden_layers * config.hidden_size))
