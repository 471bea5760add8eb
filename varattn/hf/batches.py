"""Notes the batch that a model is given, as many models do not pass its boundaries to attention."""

import dataclasses
import functools
import inspect
import threading
from typing import Any

import transformers
from torch import Tensor

from varattn import tracing
from varattn.backends.boundaries import may_read
from varattn.hf import NAME, adapters, completing, continuous, model_table, screening, telling
from varattn.hf.boundaries import padded_boundaries
from varattn.hf.documents import Documents, documents_in
from varattn.hf.inputs import Inputs, cache_in, tokens_in
from varattn.hf.mask import PackedRow
from varattn.hf.mode import mode
from varattn.internals import constant_when_traced, may_be_running

PACKER = "_varattn_packer"  # the attribute that `autopack` gives each of a model's parts
SLICER = "_varattn_slicer"  # and that `context_parallel` does


@dataclasses.dataclass
class Batch:
    module: Any  # `model`, or PEFT's wrapper around it
    model: Any
    outer: "Batch | None"  # the batch of the model that called this one
    has_a_cache: bool
    inputs: Inputs | None = None  # None unless it is text
    filler: Tensor | None = None  # an all-ones attention_mask that we added
    refusal: str | None = None  # why it cannot be packed
    is_continuous: bool = False  # continuous batching made it
    shared_by_layers: dict[Any, Any] = dataclasses.field(default_factory=dict)

    # What autopack notes. Its own modules explain the types that it sets.
    row: PackedRow | None = None  # what this model, or one around it, is running instead
    has_tried: bool = False  # to pack
    unpacking: Any = None
    head: Any = None
    scored: Any = None

    # What `context_parallel` notes, besides `row`. `inputs` are then those of the whole row.
    own_arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    loss_weight: Tensor | None = None

    def callers(self) -> list["Batch"]:
        """This batch, and those of the models around it, the outermost last."""
        return [self] if self.outer is None else [self, *self.outer.callers()]

    @property
    def saw_documents(self) -> bool:
        return self.inputs is not None and self.inputs.packed is not None

    def for_attention(self) -> Documents:
        """The documents. Where `cu_seq_lens` is among the forms, the others agree with it."""
        documents = Documents() if self.inputs is None else self.inputs.documents
        if documents.cu_seq_lens is None:
            return documents
        return Documents(documents.cu_seq_lens, longest=documents.longest)


@dataclasses.dataclass
class _Innermost:
    batch: Batch | None = None


class _Running(threading.local):
    def __init__(self) -> None:
        # An object of its own, as Dynamo (torch 2.14) loses what a graph writes to a thread-local.
        self.innermost = _Innermost()


_running = _Running()


def innermost() -> Batch | None:
    return _running.innermost.batch


def current(batch: int, queries: int) -> Batch | None:
    """The innermost running model's batch, if it has this shape."""
    noted = innermost()
    return noted if _has_shape(noted, batch, queries) else None


def packed_row() -> PackedRow | None:
    """The row that autopack or `context_parallel` has made of the running batch, if any."""
    noted = innermost()
    return None if noted is None else noted.row


def has_a_cache() -> bool:
    """Whether the innermost running model was given one."""
    noted = innermost()
    return noted is not None and noted.has_a_cache


def is_continuous() -> bool:
    """Whether continuous batching made the running batch."""
    noted = innermost()
    return noted is not None and noted.is_continuous


def shared_by_layers() -> dict[Any, Any]:
    """Where this forward pass keeps the masks and plans that no mask of its own can carry."""
    noted = innermost()
    return {} if noted is None else noted.shared_by_layers


def is_watched(module: Any) -> bool:
    return _leave in module._forward_hooks.values()


def watch(module: Any, model: Any) -> None:
    """Note the batches of `module`, which is `model` or PEFT's wrapper around it.

    Pickled models hold these hooks, so `_enter` and `_leave` keep their names and arguments.
    """
    if not is_watched(module):
        enter = functools.partial(
            _enter, _argument_names(module, model), model_table.has_upstream_code(type(model))
        )
        module.register_forward_pre_hook(enter, with_kwargs=True)
        module.register_forward_hook(_leave, always_call=True)


def _argument_names(module: Any, model: Any) -> tuple[str, ...]:
    """A `forward` that takes `*args` is taken to pass them on, to its base class or its model."""
    forwards = [
        module.forward,
        *(vars(x)["forward"].__get__(model) for x in type(model).__mro__ if "forward" in vars(x)),
    ]
    signatures = [list(inspect.signature(forward).parameters.values()) for forward in forwards]
    named = (x for x in signatures if x and x[0].kind is not inspect.Parameter.VAR_POSITIONAL)
    return tuple(parameter.name for parameter in next(named, []))


def _enter(
    names: tuple[str, ...],
    upstream: bool,
    module: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    model = (
        module if isinstance(module, transformers.PreTrainedModel) else adapters.model_in(module)
    )
    slicer = getattr(model, SLICER, None)
    if slicer is not None and not tracing.values_are_known():
        return slicer.untraced(_enter, names, upstream, module, args, kwargs)
    if model.config._attn_implementation != NAME:
        if slicer is not None:
            raise RuntimeError(
                "this model's attention was changed after varattn.context_parallel, and would stay "
                'within each rank\'s slice; set it back to "varattn", or pass enabled=False there'
            )
        return args, kwargs
    _forget_ended_calls()
    outer = innermost()
    while outer is not None and _holds(outer, module):  # of an ended call of this same module
        outer = outer.outer
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    noted = _running.innermost.batch = Batch(module, model, outer, cache_in(given) is not None)
    if outer is not None and outer.row is not None:  # the padded batch has been screened
        noted.row = outer.row
        return args, kwargs
    if slicer is not None:
        given = slicer.whole_row(noted, given)
    if continuous.KEYWORD in given or (outer is not None and outer.is_continuous):
        noted.is_continuous = True
        return args, kwargs
    if outer is not None:
        noted.refusal = None if outer.saw_documents else outer.refusal  # as in multiple choice
    screening.refuse_attention_weights(model.config, given.get("output_attentions"))
    screening.warn_of_a_packed_cache(cache_in(given))
    tokens = tokens_in(given)
    if tokens is None or not model_table.is_text(model.config.get_text_config()):
        return args, kwargs
    if tokens.shape[1] == 1:
        noted.inputs = Inputs(given, tokens, Documents())
        return args, kwargs

    noted.inputs = inputs = _read(noted, given, tokens)
    changes = _screen_and_complete(model, upstream, noted, inputs, names)
    if "attention_mask" in kwargs and "attention_mask" not in changes:
        changes["attention_mask"] = mode().adopt(kwargs["attention_mask"], noted.for_attention())
    if slicer is not None:
        changes = slicer.enter(noted, inputs)
    elif (packer := getattr(model, PACKER, None)) is not None:
        changes |= packer.enter(noted, inputs)
    args = tuple(changes.pop(names[i], x) if i < len(names) else x for i, x in enumerate(args))
    return args, {**kwargs, **changes}


@constant_when_traced  # so Dynamo runs it for real, as a stale batch makes it trace anew
def _forget_ended_calls() -> None:
    """torch skips `_leave` after Ctrl-C or a failed export, which leaves a batch noted."""
    noted = innermost()
    while noted is not None and not may_be_running(noted.module):
        noted = _running.innermost.batch = noted.outer


def _read(noted: Batch, given: dict[str, Any], tokens: Tensor) -> Inputs:
    """The inputs, with what the calling model knew of the same slots."""
    inputs, outer = Inputs(given, tokens, documents_in(given)), noted.outer
    if outer is not None and outer.inputs is not None and _has_shape(outer, *tokens.shape[:2]):
        known, mask = outer.inputs, given.get("attention_mask")
        passed_on = mask is known.given.get("attention_mask")
        if known.tokens is tokens or (passed_on and mask is not None):
            if passed_on:  # it may have lost its numbers on the way
                inputs.documents = inputs.documents.changed(mask_numbers=None)
            inputs.documents = inputs.documents.completed_by(known.documents)
            noted.filler = outer.filler if passed_on else None
            pairs = zip(inputs.documents.forms, known.documents.forms, strict=True)
            if passed_on and all(ours is theirs for ours, theirs in pairs):
                inputs.starts, inputs.packed = known.starts, known.packed
                return inputs
    screening.require_boundaries_over_the_slots(inputs)
    inputs.read()
    return inputs


def _screen_and_complete(
    model: Any, upstream: bool, noted: Batch, inputs: Inputs, names: tuple[str, ...]
) -> dict[str, Any]:
    """Raise or warn where packing would go wrong, and give the arguments that are to change."""
    active = [] if noted.module is model else adapters.active_settings(noted.module, inputs.given)
    noted.refusal = noted.refusal or screening.refusal(model, active)
    if noted.refusal is not None:
        screening.refuse_if_packed(model, inputs, noted.refusal)
        return {}
    vouched = screening.vouches_for(model, upstream, inputs)
    screening.warn_of_what_acts_by_row(model, active, inputs)
    cu, ids, seq_idx, _ = inputs.documents.forms
    alone = cu is None and ids is None and inputs.given.get("attention_mask") is None
    if alone and seq_idx is not None and inputs.starts is not None and _would_wait(inputs.starts):
        # `seq_idx` by itself is no reason to wait for the device.
        inputs.documents = inputs.documents.changed(cu_seq_lens=padded_boundaries(inputs.starts))
    changes = completing.labels(model, inputs, vouched)
    if vouched:
        changes |= completing.attention_mask(model, inputs, names)
        changes |= completing.position_ids(model, inputs, names)
    if inputs.given.get("attention_mask") is None:
        noted.filler = changes.get("attention_mask")
    inputs.given = {**inputs.given, **changes}
    if "position_ids" in changes:
        inputs.documents = inputs.documents.changed(position_ids=changes["position_ids"])
    return changes


def _would_wait(x: Tensor) -> bool:
    return not (may_read(x) if tracing.values_are_known() else x.is_cpu)


def _leave(module: Any, args: Any, output: Any) -> Any:
    noted = innermost()
    while noted is not None and noted.module is not module:
        noted = noted.outer
    if noted is None:
        return None
    slicer = getattr(noted.model, SLICER, None)
    if slicer is not None and not tracing.values_are_known():
        return slicer.untraced(_leave, module, args, output)
    _running.innermost.batch = outer = noted.outer
    changed = None
    helper = slicer or getattr(noted.model, PACKER, None)
    if output is not None and helper is not None:
        output = changed = helper.leave(noted, output)
    # What an inner model returns may never be used, as a pooler's output often is not.
    if noted.inputs is not None and (outer is None or not outer.saw_documents):
        screening.look_at_outputs(noted.model, noted.inputs, output)
        telling.catch_up()
    return changed


def _has_shape(noted: Batch | None, batch: int, width: int) -> bool:
    if noted is None or noted.inputs is None:
        return False
    return noted.inputs.tokens.shape[0] == batch and noted.inputs.tokens.shape[1] == width


def _holds(noted: Batch | None, module: Any) -> bool:
    return noted is not None and (noted.module is module or _holds(noted.outer, module))
