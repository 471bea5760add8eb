"""Importing this lets `transformers serve` take our name, which its own list lacks."""

import functools
from typing import Any

from transformers.cli.serving import model_manager

from varattn.hf import NAME

# In transformers 5.17 the manager checks the arguments itself.
_Loader = getattr(model_manager, "ModelLoader", model_manager.ModelManager)
_validate = _Loader._validate_args


@functools.wraps(_validate)
def _validate_all_but_our_name(loader: Any) -> None:
    chosen = loader.attn_implementation
    loader.attn_implementation = None if chosen == NAME else chosen
    try:
        _validate(loader)
    finally:
        loader.attn_implementation = chosen


_Loader._validate_args = _validate_all_but_our_name
