"""The wrapper of a model's forward, and its stages in their order."""

import functools
import inspect
import itertools
from typing import Any

import torch
from transformers import PreTrainedModel

from varattn import tracing
from varattn.hf import AUTOPACK, RANKS, models, user_code
from varattn.hf.attention import continuous
from varattn.hf.autopack import cache
from varattn.hf.autopack import stage as autopack
from varattn.hf.autopack.settings import is_by_layer
from varattn.hf.forward import arguments, in_rows, pooling, refusals
from varattn.hf.forward.batch import NO_TEXT, Batch, cache_in, read_batch, tokens_in
from varattn.hf.forward.call import Call, Forward, Proceed, apart, run_as, thread
from varattn.hf.parallel import stage as parallel
from varattn.internals import constant_when_traced, only_inlined


@constant_when_traced  # so Dynamo runs it for real
def wrap_forward(kind: Any) -> None:
    """Wrap the forward of a class and of its bases. The calls of other models pass through.

    On the class, it serves a model's copies and DataParallel's replicas too, and holds none alive.
    """
    for base in () if _is_ours(kind.forward) else kind.__mro__:
        function = vars(base).get("forward")
        if inspect.isfunction(function) and not _is_ours(function) and base is not torch.nn.Module:
            base.forward = _wrapped(base, function)


def _is_ours(function: Any) -> bool:
    return getattr(function, "__globals__", None) is globals()


def _wrapped(kind: type, function: Any) -> Any:
    inherited = (getattr(x, "forward", function) for x in kind.__mro__)
    forward = _described(function, kind.__module__.startswith("transformers."), *inherited)

    @functools.wraps(function)
    def wrapped_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (model := _model_on_varattn(module)) is None:
            return function(module, *args, **kwargs)
        return _run(module, model, forward, functools.partial(function, module), args, kwargs)

    return wrapped_forward


def _described(function: Any, upstream: bool, *others: Any) -> Forward:
    """A forward that takes only `*args` is taken to pass them on to the next of `others`."""
    for x in (function, *others):
        parameters = list(inspect.signature(x).parameters.values())[inspect.isfunction(x) :]
        named = itertools.takewhile(lambda y: y.kind is y.POSITIONAL_OR_KEYWORD, parameters)
        if names := tuple(y.name for y in named):
            break
    plain = upstream and user_code.passes_on(function)
    return Forward(names or ("input_ids",), upstream, plain)


def call_module(theirs: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`module(...)`. Libraries replace a forward at any time, so this looks at what it now is."""
    if (model := _model_on_varattn(module)) is not None:
        wrap_forward(type(module))
    if model is None or "forward" not in module.__dict__:
        return theirs(module, *args, **kwargs)
    forward = Forward(("input_ids",), models.has_upstream_forward(type(model)))
    if tracing.values_are_known():
        reaches_ours = any(x.startswith(__name__) for x in user_code.origins(module.forward))
        if reaches_ours and user_code.passes_on(module.forward):  # as accelerate's autocast does
            return theirs(module, *args, **kwargs)
        forward = _described(module.forward, forward.upstream, type(model).forward)
    return _run(module, model, forward, functools.partial(theirs, module), args, kwargs)


def generate(theirs: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It changes the mask and the positions before any forward, so they are read here."""
    if _model_on_varattn(model) is None:
        return theirs(model, *args, **kwargs)
    if models.has_chosen_varattn(model):
        given = {"input_ids": args[0] if args else kwargs.get("inputs"), **kwargs}
        refusals.refuse_to_generate(read_batch(given).packed)
    with apart(None, generating=model):
        return theirs(model, *args, **kwargs)


def compute_loss(theirs: Any, trainer: Any, model: Any, inputs: Any, *args: Any, **how: Any) -> Any:
    """For label smoothing or `compute_loss_func`, Trainer keeps the labels from the model."""
    own_loss = trainer.label_smoother is not None or trainer.compute_loss_func is not None
    found = _model_on_varattn(trainer.model) if own_loss and "labels" in inputs else None
    if found is None:
        return theirs(trainer, model, inputs, *args, **how)
    call = Call(found, Forward((), models.has_upstream_forward(type(found))), {**inputs, **how})
    labels = arguments.labels(call.changed(batch=read_batch(call.given)))
    return run_as(call.changed(labels), theirs, (trainer, model, {**inputs, **labels}, *args), how)


def _model_on_varattn(module: Any) -> Any:
    """The transformers model that a module is, or that PEFT's wrapper holds, if it is ours."""
    model = module if isinstance(module, PreTrainedModel) else next(models.parts_of(module), None)
    if model is None or AUTOPACK in model.__dict__ or hasattr(model, RANKS):
        return model
    return model if models.has_chosen_varattn(model) else None


def _run(module: Any, model: Any, forward: Forward, function: Any, args: Any, kwargs: Any) -> Any:
    names, outer = forward.names[: len(args)], thread.now.call
    given = {**dict(zip(names, args, strict=False)), **kwargs}

    def proceed(call: Call) -> Any:
        keywords = {name: x for name, x in call.given.items() if name not in names}
        return run_as(call, function, (*map(call.given.get, names), *args[len(names) :]), keywords)

    def again(**others: Any) -> Any:
        return _run(module, model, forward, function, (), others)

    generating = thread.now.generating
    if outer is None and generating and not models.holds(generating, model):
        with apart(None):  # such as a reward model that a logits processor calls
            return _run(module, model, forward, function, args, kwargs)
    if outer is not None and (outer.row is not None or outer.continuous):
        if _is_part_of(outer, model, given):  # whose batch has been dealt with
            return proceed(Call(model, forward, given, row=outer.row, continuous=outer.continuous))
        outer = None
    if continuous.KEYWORD in given:
        return proceed(Call(model, forward, given, continuous=True))
    if module is not model:  # PEFT's wrapper
        forward = Forward(forward.names, models.has_upstream_forward(type(model)))
        adapters = models.active_adapters(module, given)
    else:
        loaded = model.__dict__.get("peft_config", {}).values()
        adapters = tuple(loaded) if outer is None or outer.again is None else outer.adapters
    call = Call(model, forward, given, outer, again, adapters)
    # Arguments with no names are left to the forward that this one passes them to.
    if len(args) > len(names):
        return proceed(call)
    if outer is None and autopack.may_pack(call) and tracing.can_leave_the_graph():
        return tracing.outside_the_graph(_stages, call, proceed)
    return _stages(call, proceed)


def _stages(call: Call, proceed: Proceed) -> Any:
    cache.make_if_deferred(cache_in(call.given))
    if hasattr(call.model, RANKS) and thread.now.trial is None:
        return parallel.run(call, _prepared, proceed)
    settings = call.model.__dict__.get(AUTOPACK)
    if not (is_by_layer(settings) or models.has_chosen_varattn(call.model)):
        return _only_counted(call, settings, proceed)
    call = _prepared(call)
    with arguments.padded_noise(call):
        output = in_rows.run(call, proceed)
    return pooling.with_pooler_by_document(call, output)


def _only_counted(call: Call, settings: Any, proceed: Proceed) -> Any:
    """`autopack` cannot pack this model, or its attention was changed afterwards."""
    if settings is not None and settings.cause and not (call.outer or thread.now.generating):
        refusals.refuse_if(read_batch(call.given).packed, settings.cause)
    tokens = {name: call.given.get(name) for name in ("input_ids", "inputs_embeds")}
    return autopack.run(call.changed(batch=read_batch(tokens)), proceed)


def _prepared(call: Call) -> Call:
    """The call with its batch read, checked, and given what its documents need."""
    outer, tokens = call if call.outer is None else call.outer, tokens_in(call.given)
    refusals.refuse_a_packed_cache(cache_in(call.given))
    if tokens is None or tokens.shape[1] == 1:  # a step of decoding is short, and has no documents
        return call if tokens is None else call.changed(batch=Batch(tokens, NO_TEXT.real, None, {}))
    is_text = models.is_text(call.model.config.get_text_config())
    # `generate` has read its prompts. The ids that it makes restart after right pads.
    given = {**call.given, "position_ids": None} if thread.now.generating else call.given
    batch = arguments.settled(call, read_batch(given, outer.batch)) if is_text else NO_TEXT
    if batch is NO_TEXT:
        return call
    is_first = batch.packed is not None and outer.batch.packed is None
    call = call.changed(batch=batch, is_first=is_first, unflattened=outer.unflattened)
    refusals.refuse_what_cannot_be_packed(call)
    call = pooling.unflattened(call)
    refusals.refuse_leaks(call)
    return arguments.completed(call)


def _is_part_of(outer: Call, model: Any, given: dict[str, Any]) -> bool:
    """A hook or an embedding may call another model, on tokens of its own."""
    tokens = tokens_in(given)
    length = None if outer.row is None else outer.row.tokens
    same = length is None or tokens is None or tokens.shape[:2] == (1, length)
    return same and models.holds(outer.model, model)


only_inlined(
    call_module, _run, _stages, _only_counted, run_as, autopack.run, in_rows.run, parallel.run
)
