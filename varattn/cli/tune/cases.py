"""What to tune: kinds of layer, each on short and on long sequences."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from varattn.cli import workloads
from varattn.cli.console import UsageError

PACK_TOKENS = 16_384  # enough to fill a large card


class Layer(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    window: int | None = None  # the keys that a query sees
    softcap: float = 0.0
    sinks: bool = False
    forest: bool = False  # shared prefixes, as autopack makes

    @property
    def is_plain(self) -> bool:
        return self == Layer(self.heads, self.kv_heads, self.head_size, self.head_size)


class Case(NamedTuple):
    """One class of calls, and the pack on which its candidates are timed."""

    layer: Layer
    dtype: str
    lengths: tuple[int, ...]


_D128, _D64 = Layer(32, 8, 128, 128), Layer(32, 8, 64, 64)
_D256, _D96 = Layer(16, 8, 256, 256), Layer(32, 32, 96, 96)
# The commonest come first, as a slow machine does not get to all.
COMMON = (
    _D128,
    _D64,
    _D128._replace(forest=True),
    _D64._replace(forest=True),
    _D128._replace(window=1024),
    _D256,
    _D256._replace(window=1024),
    _D96,
    Layer(8, 2, 512, 512),
    Layer(16, 1, 576, 512),
)


def cases_of(layers: Iterable[Layer], dtype: str, own_lengths: list[int]) -> list[Case]:
    """Of cases in one class the first is tuned, so the user's lengths come before ours."""
    short = workloads.draw_lengths("p3", 32) + workloads.draw_lengths("gsm8k", 32)
    packs = filter(None, (own_lengths, short, workloads.lengths_of("4k", on_gpu=True)))
    return [Case(layer, dtype, tuple(pack)) for layer, pack in itertools.product(layers, packs)]


def pack_of(lengths: Iterable[int]) -> list[int]:
    """The first examples, until they fill a pack. A few are repeated."""
    pack, room = [], PACK_TOKENS
    for length in itertools.cycle(filter(None, lengths)):
        pack.append(min(length, room))
        if not (room := room - pack[-1]):
            break
    return pack


def layers_of(config: Any) -> list[Layer]:
    """The kinds of attention in a transformers model."""
    if not getattr(config, "is_heterogeneous", False):
        layers = _of_one_config(config)
    else:  # as in Gemma 4, whose layers with no window have larger heads
        kinds = getattr(config, "layer_types", None) or itertools.repeat("")
        each = zip(map(_of_one_config, config.per_layer_config), kinds, strict=False)
        layers = list(dict.fromkeys(x[0 if kind == "full_attention" else -1] for x, kind in each))
    return layers + [layer._replace(forest=True) for layer in layers]


def _of_one_config(config: Any) -> list[Layer]:
    """With no window, and then with one if the config has it."""

    def field(name: str) -> Any:
        return getattr(config, name, None)

    heads, width = field("num_attention_heads"), field("hidden_size")
    if not (isinstance(heads, int) and isinstance(width, int)):
        raise UsageError(
            f"the model's config, of type {config.model_type!r}, gives no attention heads; leave "
            "out --model to tune common shapes"
        )
    size = field("head_dim") or width // heads
    full = Layer(heads, field("num_key_value_heads") or heads, size, size)
    if field("qk_nope_head_dim"):  # multi-head latent attention
        size = config.qk_nope_head_dim + config.qk_rope_head_dim
        full = Layer(heads, heads, size, config.v_head_dim)
    softcap = float(field("attn_logit_softcapping") or 0)
    layers = [full._replace(softcap=softcap, sinks=config.model_type == "gpt_oss")]
    if field("sliding_window") and field("use_sliding_window") is not False:
        layers.append(layers[0]._replace(window=config.sliding_window))
    return layers
