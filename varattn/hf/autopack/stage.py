"""autopack's stage of the wrapper: packs a backbone's inputs, and gives its outputs back padded.

A head of transformers' own plans for its backbone, so that `head` can spare it the pads too.
"""

import contextlib
from typing import Any

from torch import Tensor

from varattn import tracing
from varattn.hf import AUTOPACK, check_packing, models, user_code
from varattn.hf.autopack import causes, head
from varattn.hf.autopack import settings as state
from varattn.hf.autopack.cache import ARGUMENT, Recorder
from varattn.hf.autopack.plan import Packing, by_slot, plan
from varattn.hf.forward.batch import NO_TEXT, cache_in
from varattn.hf.forward.call import Call, Proceed, around, thread
from varattn.hf.forward.documents import CU
from varattn.hf.models import Head
from varattn.hf.rows import spread, take
from varattn.internals import modules_in

_PADDED = "padded"  # a call's `packing`, once it is decided that there is none
_CONTINUES = "generate, or a call that is given a cache, keeps its rows"
# For a packed batch that a head needs as rows, in a model that `autopack` was never called on.
_FOR_POOLING = state.new(False, Head.PER_ROW.name, None)


def run(call: Call, proceed: Proceed) -> Any:
    model, trial = call.model, thread.now.trial
    settings = model.__dict__.get(AUTOPACK, _FOR_POOLING if call.unflattened else None)
    packing = _decided_outside(call)
    if packing is None and settings is not None and (trial is None or trial.autopacks):
        packing = None if call.batch is NO_TEXT else _decide(call, settings)
        if isinstance(packing, Packing) and packing.backbone is not model:
            return head.run(call, packing, proceed)
    if isinstance(packing, Packing) and _is_the_backbones(call):
        return _run_packed(call, packing, proceed)
    return proceed(call if packing is None else call.changed(packing=packing))


def _is_the_backbones(call: Call) -> bool:
    return call.forward.plain and models.is_backbone(call.model)


def _decided_outside(call: Call) -> Packing | str | None:
    """What the calling model has decided for this one. A hook may call any other model."""
    if call.outer is None or (packing := call.outer.packing) is None:
        return None
    owner = packing.backbone if isinstance(packing, Packing) else call.outer.model
    return packing if call.model is call.outer.model or models.holds(owner, call.model) else None


def _decide(call: Call, settings: state.Settings) -> Packing | str | None:
    """None leaves it to a call inside this one."""
    model, (rows, width) = call.model, call.batch.tokens.shape[:2]
    cause = settings.cause
    if thread.now.generating or cache_in(call.given) is not None:
        cause = cause or _CONTINUES
    elif cause is None and not models.has_chosen_varattn(model):
        cause = "its attention was changed after autopack; call autopack again"
    elif not tracing.is_plain_python():
        cause = cause or state.TRACED
    elif cause is None and not (head.plans_ahead(call) or _is_the_backbones(call)):
        return None
    found = cause or _plan(call, settings)
    cause = found if isinstance(found, str) else None
    if thread.now.trial is None:
        tokens = found.row.tokens if isinstance(found, Packing) else rows * width
        state.count(settings, rows * width, tokens, cause)
        # Question answering needs its pads, so on a packed batch they cost nothing needless.
        expected = call.unflattened and cause == causes.OVER_POSITIONS
        if cause not in (None, _CONTINUES, settings.cause) and not expected:
            state.warn(settings, type(call.callers()[-1].model).__name__, str(cause))
    return found if isinstance(found, Packing) else _PADDED


def _plan(call: Call, settings: state.Settings) -> Packing | str | None:
    backbone = models.backbone_in(call.model)
    read = [] if thread.now.trial else _sides_read(call, backbone, settings)
    if backbone is None or CU in call.batch.forms or call.batch.tokens.shape[1] == 1:
        return None
    with_a_head = call if backbone is not call.model else call.outer
    kind = Head[settings.head] if with_a_head is None else models.head_of(with_a_head.model)
    if kind is Head.OVER_POSITIONS:
        return causes.OVER_POSITIONS
    if not user_code.passes_on(backbone.forward):
        return "its backbone's forward has been replaced"
    cause = causes.of_the_model(backbone, backbone)
    return cause or plan(call, backbone, kind, settings.share_prefixes, read)


def _sides_read(call: Call, backbone: Any, settings: state.Settings) -> list[str]:
    """Code around the backbone that we do not know is tested once, for whether it reads pads."""
    callers = (x for x in call.callers()[::-1] if x.again)
    top = next(x for x in callers if x.unflattened or AUTOPACK in vars(x.model))
    # A call that laid out the rows is of transformers' own forward, whatever the model's class.
    code = user_code.own_layers(modules_in(top.model, but=backbone)[top.unflattened :])
    if not code and (top.model is backbone or models.head_of(top.model) is not Head.UNKNOWN):
        return []
    if top.unflattened:  # other ranks may have no packed batch, and would not test with this one
        return ["left", "right"]
    if (key := (type(top.model).__name__, *code)) not in settings.reads_pads:
        settings.reads_pads[key] = check_packing.sides_read_by(top)
    return settings.reads_pads[key]


def _run_packed(call: Call, packing: Packing, proceed: Proceed) -> Any:
    model, tokens, real, mask = call.model, call.batch.tokens, call.batch.real, call.batch.mask
    padded = by_slot(call, model) | {"inputs_embeds" if tokens.ndim == 3 else "input_ids": tokens}
    padded["attention_mask"] = real if mask is None else mask.expand_as(real)
    row = {name: take(x.flatten(0, 1), packing.slots)[None] for name, x in padded.items()}
    changes: dict[str, Any] = row | {"use_cache": False, "return_dict": True}
    changes |= {name: None for name in causes.LEFT_OUT if name in call.given}
    asked, config = call.given.get("use_cache"), model.config.get_text_config()
    if packing.may_cache and (getattr(config, "use_cache", False) if asked is None else asked):
        changes |= {ARGUMENT: Recorder(model.config), "use_cache": True}

    with _embedding_on_padded_ids(packing, tokens):
        output = proceed(call.changed(changes, row=packing.row, packing=packing))
    kind, results, packed = type(output), dict(output), output.last_hidden_state
    del output  # so that each packed result is freed once it is padded
    for name in results:
        results[name] = _padded(results, name, packing)
    if "pooler_output" in results:
        results["pooler_output"] = models.pooled(model, results["last_hidden_state"])
    if packing.head_slots is not None:
        results["last_hidden_state"] = take(packed, packing.tokens.flatten()[packing.head_slots], 1)
    return kind(**results) if call.setting("return_dict") else kind(**results).to_tuple()


def _padded(results: dict[str, Any], name: str, packing: Packing) -> Any:
    x, length = results[name], packing.row.tokens
    if isinstance(x, Recorder):
        return x.padded(packing.tokens)
    if isinstance(x, (tuple, list)):
        kind, items = type(x), {str(n): item for n, item in enumerate(x)}
        x = results[name] = None
        for n in items:
            items[n] = _padded(items, n, packing)
        return kind(items.values())
    if not isinstance(x, Tensor) or name == "pooler_output":
        return x
    for dim in (0, 1):  # a few models stack several streams of hidden states
        if x.shape[dim : dim + 2] == (1, length):
            padded = spread(x.squeeze(dim), packing.tokens, dim)
            return padded if name == "last_hidden_state" else head.unwatched(x, padded)
    # A router's logits have one axis for all the slots.
    return spread(x, packing.tokens.flatten()) if x.shape[:1] == (length,) else x


def _embedding_on_padded_ids(packing: Packing, ids: Tensor) -> Any:
    """An embedding that is no plain lookup gets the padded ids, and its hooks see them too."""
    if packing.plain_embedding:
        return contextlib.nullcontext()
    return around(
        models.embedding_of(packing.backbone),
        (1, packing.row.tokens),
        lambda packed_ids: ids.to(packed_ids.device),
        lambda vectors: take(vectors.flatten(0, 1), packing.slots)[None],
    )
