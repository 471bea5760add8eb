"""autopack's stage of the wrapper: decides once for each batch, and counts.

A backbone gets one packed row if it can take one. Otherwise it runs padded, and each of its layers
is packed. A head of transformers' own plans for its backbone, so that it is spared the pads too.
"""

from typing import Any

from transformers import PreTrainedModel

from varattn import tracing
from varattn.backends.boundaries import peek
from varattn.hf import AUTOPACK, check_packing, models, user_code
from varattn.hf.autopack import backbone as backbones
from varattn.hf.autopack import cache, causes, head
from varattn.hf.autopack import settings as state
from varattn.hf.autopack.decisions import Later, Packing, Padded, Readers
from varattn.hf.autopack.plan import plan
from varattn.hf.forward.batch import NO_TEXT, cache_in
from varattn.hf.forward.call import Call, Proceed, thread
from varattn.hf.forward.documents import CU
from varattn.hf.models import Head
from varattn.internals import modules_in

Decision = Packing | Padded | Later | None  # None leaves it to a call inside this one
_CONTINUES = "the call continues from a cache, or uses a kind of cache that varattn cannot fill"
# For a packed batch that was laid out as rows, in a model that `autopack` was never called on.
_FOR_DOCUMENTS = state.new(False, Head.PER_ROW.name, None)


def run(call: Call, proceed: Proceed) -> Any:
    model, trial = call.model, thread.now.trial
    settings = model.__dict__.get(AUTOPACK, _FOR_DOCUMENTS if call.unflattened else None)
    decision = _decided_outside(call)
    if isinstance(decision, Later) and _is_the_backbones(call) and models.is_stack(model):
        decision = _decide_for(decision, call)
    elif decision is None and settings is not None and (trial is None or trial.autopacks):
        decision = _decide(call, settings)
        if isinstance(decision, Later):
            output = head.run_later(call, decision, proceed)
            _count(call, settings, decision.decided or [(_slots(call), Padded(decision.cause))])
            return output
        if decision is not None:
            _count(call, settings, [(_slots(call), decision)])
        if isinstance(decision, Packing) and decision.backbone is not model:
            return head.run(call, decision, proceed)
    if isinstance(decision, Packing) and _is_the_backbones(call):
        return backbones.run(call, decision, proceed)
    call = call if decision is None else call.changed(packing=decision)
    is_a_tower = call.batch is NO_TEXT and not models.has_a_source(model)
    if isinstance(decision, Padded) or is_a_tower:  # nothing inside needs the batch's values
        return tracing.inside_the_graph(proceed, call)
    return proceed(call)


def may_pack(call: Call) -> bool:
    """Whether this outermost call may read its batch, and so must leave torch.compile's graph."""
    settings = call.model.__dict__.get(AUTOPACK)
    decodes = thread.now.generating is not None or cache_in(call.given) is not None
    return settings is not None and settings.cause is None and not decodes


def _slots(call: Call) -> int:
    shape = call.batch.tokens.shape
    return 0 if call.batch is NO_TEXT else shape[0] * shape[1]


def _is_the_backbones(call: Call) -> bool:
    return call.batch is not NO_TEXT and call.forward.plain and models.is_backbone(call.model)


def _decided_outside(call: Call) -> Decision:
    """What the calling model has decided for this one. A hook may call any other model."""
    if call.outer is None or (decision := call.outer.packing) is None:
        return None
    owner = decision.backbone if isinstance(decision, Packing) else call.outer.model
    return decision if call.model is call.outer.model or models.holds(owner, call.model) else None


def _decide(call: Call, settings: state.Settings) -> Decision:
    model = call.model
    two_parts = models.has_a_source(model) and call.forward.plain and not models.is_stack(model)
    if call.batch is NO_TEXT and not two_parts:
        return None
    if settings.cause is not None:
        return Padded(settings.cause)
    if _continues(call):
        return Padded(_CONTINUES)
    if not tracing.is_plain_python():
        return Padded(state.TRACED)
    if not (models.has_chosen_varattn(model) or state.is_by_layer(settings)):
        return Padded("its attention was changed after autopack; call autopack again")
    if not (two_parts or head.plans_ahead(call) or _is_the_backbones(call)):
        return None
    backbone = models.backbone_in(model)
    if backbone is None:
        return Padded()
    with_a_head = call if backbone is not model else call.outer
    kind = Head[settings.head] if with_a_head is None else models.head_of(with_a_head.model)
    readers = Readers(kind, [] if thread.now.trial else _sides_read(call, backbone, settings))
    if kind is Head.OVER_POSITIONS:
        return Padded(causes.OVER_POSITIONS)
    if two_parts or (backbone.config is not model.config and models.is_stack(backbone)):
        return Later(
            call, readers, "the models inside it are not in varattn's table of checked models"
        )
    return _plan(call, backbone, readers, settings.share_prefixes)


def _decide_for(later: Later, call: Call) -> Decision:
    """For a text model inside."""
    shares = vars(call.model).get(AUTOPACK, _FOR_DOCUMENTS).share_prefixes
    if not cache.can_be_filled(call):
        decision: Any = Padded(_CONTINUES)
    else:
        decision = _plan(call, call.model, later.readers, shares, later)
    later.decided.append((_slots(call), decision))
    decodes = not models.has_a_source(later.call.model) or causes.source_of(call) is not None
    later.for_the_head = decision if decodes and isinstance(decision, Packing) else None
    return decision


def _continues(call: Call) -> bool:
    given, generating = cache_in(call.given), thread.now.generating is not None
    if given is None and not generating:
        return False
    is_a_step = call.batch is NO_TEXT or call.batch.tokens.shape[1] == 1
    return is_a_step or not tracing.is_plain_python() or not cache.can_be_filled(call)


def _plan(call: Call, backbone: Any, readers: Readers, shares: bool, later: Any = None) -> Decision:
    batch = call.batch
    if CU in batch.forms or batch.tokens.shape[1] == 1:
        return Padded()
    if not user_code.passes_on(backbone.forward):
        return Padded("the forward of its base model has been replaced")
    if cause := causes.of_the_call(call) or causes.of_the_model(backbone, backbone):
        return Padded(cause)
    if (obstacle := causes.against_one_row(call, backbone)) is None:
        return plan(call, backbone, readers, shares, later, by_layer=False)
    if batch.packed is not None and peek(batch.packed, wait=True):
        return Padded()  # it has few pads to drop, and gets its rows as any packed batch does
    if not models.is_stack(backbone):
        return Later(call, readers, obstacle)
    if not models.packs_by_layer(backbone.config):
        return Padded(obstacle)
    return plan(call, backbone, readers, shares, later, by_layer=True)


def _count(call: Call, settings: state.Settings, decided: list[tuple[int, Any]]) -> None:
    """`decided` has the slots and the decision of each text model that the pass ran."""
    if thread.now.trial is not None:
        return
    slots, tokens, cause = 0, 0, None
    for size, decision in decided:
        slots += size
        tokens += size if isinstance(decision, Padded) else len(decision.layout.slots)
        cause = decision.cause if cause is None and isinstance(decision, Padded) else cause
    state.count(settings, slots, tokens, cause)
    # Question answering needs its pads, so on a packed batch they cost nothing needless.
    expected = call.unflattened and cause == causes.OVER_POSITIONS
    if cause not in (None, _CONTINUES, settings.cause) and not expected:
        state.warn(settings, type(call.callers()[-1].model).__name__, str(cause))


def _sides_read(call: Call, backbone: Any, settings: state.Settings) -> list[str]:
    """Code around the backbone that we do not know is tested once, for whether it reads pads."""
    callers = (x for x in call.callers()[::-1] if x.again)
    top = next(x for x in callers if x.unflattened or AUTOPACK in vars(x.model))
    # A call that laid out the rows is of transformers' own forward, whatever the model's class.
    outside = modules_in(top.model, but=backbone)[top.unflattened :]
    towers = (x for x in outside[1:] if isinstance(x, PreTrainedModel) and models.is_backbone(x))
    code = user_code.own_layers(set(outside).difference(*map(modules_in, towers)))
    code.sort()
    if not code and (top.model is backbone or models.head_of(top.model) is not Head.UNKNOWN):
        return []
    if top.unflattened:  # other ranks may have no packed batch, and would not test with this one
        return ["left", "right"]
    if (key := (type(top.model).__name__, *code)) not in settings.reads_pads:
        settings.reads_pads[key] = check_packing.sides_read_by(top)
    return settings.reads_pads[key]
