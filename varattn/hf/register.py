"""All that varattn patches in other libraries, and when.

Importing this only makes the name "varattn" known, and listens for a model that chooses it.
The rest is patched when one does, save the classes of mixers, which `mixers/calls.py` patches when
a pass first gives them rows.
"""

import functools
from types import ModuleType
from typing import Any

import transformers
from transformers import masking_utils
from transformers.modeling_utils import AttentionInterface, PreTrainedModel

import _varattn_hook
from varattn.hf import MARK, NAME, models
from varattn.hf.attention.layer import attention
from varattn.hf.masks.interface import describe_mask
from varattn.hf.patches import around_method

FORMAT = 3  # of what a pickled model holds


def choose(model: Any) -> None:
    """Wrap the forward of each transformers model in this one."""
    for part in models.parts_of(model):
        setattr(part, MARK, restore(FORMAT, type(part)))


class _Mark:
    """A pickle does not hold the wrapper, which is on the class. Loading this puts it back."""

    def __init__(self, model_class: type) -> None:
        self._model_class = model_class

    def __reduce__(self) -> Any:
        return restore, (FORMAT, self._model_class)


def restore(version: int, model_class: type) -> _Mark:
    if version > FORMAT:
        raise ValueError(
            f"this model was pickled by a later varattn, in format {version}; upgrade varattn"
        )
    patch().wrap_forward(model_class)
    return _Mark(model_class)


restore.__module__ = "varattn.migrations"  # the one name of ours in a pickle, wherever this moves


@functools.cache
def patch() -> ModuleType:
    """The patches for a process in which some model has chosen varattn. It gives `wrapper`."""
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    from varattn.hf.forward import wrapper

    def patch_peft(module: Any) -> None:
        """PEFT's wrapper sees a batch before an adapter has changed it."""
        around_method(module.PeftModel, "__call__", wrapper.call_module)
        for kind in module.PeftModel.__subclasses__():
            wrapper.wrap_forward(kind)

    def patch_trainer(module: Any) -> None:
        around_method(module.Trainer, "compute_loss", wrapper.compute_loss)

    around_method(PreTrainedModel, "__call__", wrapper.call_module)
    around_method(transformers.GenerationMixin, "generate", wrapper.generate)
    if hasattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn"):  # from transformers 5.17
        around_method(
            ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_ours_for_batching
        )
    _varattn_hook.when_loaded("peft.peft_model", "PeftModel", patch_peft)
    _varattn_hook.when_loaded("transformers.trainer", "Trainer", patch_trainer)
    return wrapper


def _check_choice(theirs: Any, model: Any, *args: Any, **kwargs: Any) -> str:
    """transformers calls this when a model is built or switched, and has no hook for either."""
    choice = theirs(model, *args, **kwargs)
    if choice == NAME:
        _refuse_own_attention(model)
        choose(model)
    return choice


def _check_switch(theirs: Any, model: Any, attn_implementation: Any, *args: Any, **how: Any) -> Any:
    """For such a model transformers would only log a line, and keep the attention that it has."""
    if attn_implementation == NAME:
        _refuse_own_attention(models.text_model_in(model))
    return theirs(model, attn_implementation, *args, **how)


def _refuse_own_attention(model: Any) -> None:
    if models.has_own_attention(model):
        raise NotImplementedError(
            f"{type(model).__name__} has attention code of its own and would never call varattn; "
            'use attn_implementation="eager" for it, and varattn.autopack to drop its pads'
        )


def _set_by_hand(config: Any, name: Any) -> None:
    """Some frameworks assign to `config._attn_implementation`, and tell no model of it."""
    _setting.fset(config, name)
    if name == NAME:
        patch()


def _keep_ours_for_batching(theirs: Any, manager: Any, model: Any, *args: Any, **how: Any) -> None:
    """Continuous batching would switch to flash-attn, or refuse a name that it does not know."""
    if model.config._attn_implementation != NAME:
        theirs(manager, model, *args, **how)


def _validate_all_but_our_name(theirs: Any, loader: Any) -> None:
    """`transformers serve` checks the name against a list of its own, before any model exists."""
    chosen = loader.attn_implementation
    loader.attn_implementation = None if chosen == NAME else chosen
    try:
        theirs(loader)
    finally:
        loader.attn_implementation = chosen


def _patch_server(module: Any) -> None:
    loader = getattr(module, "ModelLoader", module.ModelManager)  # the second in transformers 5.17
    around_method(loader, "_validate_args", _validate_all_but_our_name)


AttentionInterface.register(NAME, attention)
masking_utils.AttentionMaskInterface.register(NAME, describe_mask)
around_method(PreTrainedModel, "get_correct_attn_implementation", _check_choice)
around_method(PreTrainedModel, "set_attn_implementation", _check_switch)
_setting = transformers.PreTrainedConfig._attn_implementation
transformers.PreTrainedConfig._attn_implementation = _setting.setter(_set_by_hand)
_varattn_hook.when_loaded("transformers.cli.serving.model_manager", "ModelManager", _patch_server)
