"""The record of a running forward, which the mask function and the layers look up."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from varattn import tracing
from varattn.hf.forward.batch import NO_TEXT, Batch
from varattn.hf.masks.mask import PackedRow


class Forward(NamedTuple):
    """What is known of the code of one `forward`."""

    names: tuple[str, ...]  # of its positional parameters
    upstream: bool  # its arguments and results mean what they do in transformers' class
    plain: bool = False  # it is that class's own code


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of a model. A model's backbone is a model too, so calls nest."""

    model: Any
    forward: Forward
    given: dict[str, Any]  # its arguments, by name
    outer: "Call | None" = None
    again: Any = None  # runs the same forward on other arguments
    adapters: tuple[Any, ...] = ()  # the settings of PEFT's active ones
    batch: Batch = dataclasses.field(default_factory=lambda: NO_TEXT)  # as Dynamo needs it
    is_first: bool = False  # no call around it has seen the batch's documents
    unflattened: bool = False  # the batch came packed, and its documents are now padded rows
    continuous: bool = False  # continuous batching made the batch
    packing: Any = None  # what autopack has decided, once it has
    row: PackedRow | None = None  # what the layers run in the batch's place
    shared: dict[Any, Any] = dataclasses.field(default_factory=dict)  # see `once_a_pass`

    def changed(self, arguments: dict[str, Any] | None = None, **fields: Any) -> "Call":
        return dataclasses.replace(self, given={**self.given, **(arguments or {})}, **fields)

    def callers(self) -> list["Call"]:
        """This call, and those around it, the outermost last."""
        return [self] if self.outer is None else [self, *self.outer.callers()]

    def setting(self, name: str) -> Any:
        """An argument such as `return_dict`, which is the config's if it is None."""
        value = self.given.get(name)
        return getattr(self.model.config, name, None) if value is None else value

    @property
    def ignored_label(self) -> int:
        return self.given.get("ignore_index", -100)


Proceed = Callable[[Call], Any]  # runs the rest of a call, and gives the model's output


class Trial(NamedTuple):
    """A run on tiny made-up documents. It notes what would have raised, and goes on."""

    faults: dict[Any, str | None]  # by each model that got a packed row
    autopacks: bool = False


@dataclasses.dataclass
class _State:
    call: Call | None = None
    trial: Trial | None = None
    generating: Any = None  # the model whose `generate` is running
    rows: Any = None  # see `mixers.rows.running`
    loss_only: Any = None  # a model whose logits nobody will read


class _Thread(threading.local):
    def __init__(self) -> None:
        # An object of its own, as Dynamo (torch 2.14) loses what a graph writes to a thread-local.
        self.now = _State()


thread = _Thread()


def run_as(call: Call, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The one place that sets the running call, so that none outlives an exception or Ctrl-C."""
    now, before = thread.now, thread.now.call
    try:
        now.call = call
        return function(*args, **kwargs)
    finally:
        now.call = before


@contextlib.contextmanager
def apart(trial: Trial | None, generating: Any = None) -> Iterator[None]:
    """Inside this, a model's call is no part of any call around it."""
    before = thread.now
    try:
        thread.now = _State(None, trial, generating)
        yield
    finally:
        thread.now = before


@contextlib.contextmanager
def around(module: Any, before: Any, after: Any) -> Iterator[None]:
    """Change a module's input and output in this thread's calls, unless `before` gives None."""
    now, changed = thread.now, []

    def change_input(_: Any, args: tuple[Any, ...]) -> Any:
        if thread.now is now and args and (first := before(args[0])) is not None:
            changed.append(True)
            return first, *args[1:]

    def change_output(_: Any, args: Any, output: Any) -> Any:
        return after(output) if thread.now is now and changed and changed.pop() else None

    first = module.register_forward_pre_hook(change_input, prepend=True)
    with first, module.register_forward_hook(change_output):
        yield


def output_of(kind: Any, results: dict[str, Any]) -> Any:
    """A ModelOutput, which may hold results that are not its fields, such as router logits."""
    fields = kind.__dataclass_fields__
    output = kind(**{name: x for name, x in results.items() if name in fields})
    for name, x in results.items():
        if name not in fields:
            output[name] = x
    return output


def once_a_pass(key: Any, make: Callable[[], Any]) -> Any:
    """What the layers of a forward pass share, where no mask tensor can carry it."""
    # A recomputed layer cannot find it, and selective checkpointing, which is a dispatch mode,
    # needs that layer to run the same ops as before. Traced code can share nothing.
    shared = {} if thread.now.call is None or tracing.needs_dispatcher() else thread.now.call.shared
    if key not in shared:
        shared[key] = make()
    return shared[key]
