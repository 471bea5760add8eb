"""Finds PEFT's wrapper around a model, which sees a batch before an adapter has changed it."""

import gc
import sys
from typing import Any

import transformers


def wrapper_classes() -> tuple[type, ...]:
    """None, unless PEFT is loaded."""
    found = getattr(sys.modules.get("peft.peft_model"), "PeftModel", None)
    return () if found is None else (found,)


def model_in(module: Any) -> Any:
    """The transformers model that a module is, or the outermost that it holds; or None."""
    for part in module.modules():
        if isinstance(part, transformers.PreTrainedModel):
            return part
    return None


def wrappers_around(model: Any) -> list[Any]:
    """A module does not know what holds it, so this looks through all objects, in about 0.1 s."""
    kinds = wrapper_classes()
    wrappers = [x for x in gc.get_objects() if issubclass(type(x), kinds)] if kinds else []
    return [
        x for x in wrappers if "_modules" in vars(x) and any(part is model for part in x.modules())
    ]


def active_settings(wrapper: Any, given: dict[str, Any]) -> list[Any]:
    """The config of each adapter that a call with these arguments uses."""
    if getattr(wrapper, "_adapters_disabled", False):
        return []
    names = given.get("adapter_names") or wrapper.active_adapters
    return [settings for name, settings in wrapper.peft_config.items() if name in names]
