"""The one table of cases that every backend must pass."""

import random

import torch
from torch import bfloat16, float16, float32

from tests.problem import Case

CAUSAL = {"causal": True}
EVERYTHING = {"window_size": (70, 9), "softcap": 4.0, "dropout_p": 0.2, "softmax_scale": 0.2}


def every_feature(dtype, size=32, **changes):
    fields = {"used_q": [60, 0, 90], "used_k": [100, 3, 40], "options": EVERYTHING, **changes}
    return Case(
        [75, 4, 90], [100, 9, 50], (6, 2), size, dtype=dtype, unused=(3, 5), alibi="sequence",
        sinks=True, loss="both", **fields,
    )  # fmt: skip


CASES = {
    # Rows and sequences with nothing in them
    "NaN past the last boundary": Case([3, 3], unused=(0, 2), options=CAUSAL),
    "NaN before the first boundary": Case([3, 3], unused=(140, 0), sinks=True, loss="both"),
    "queries without keys, keys without queries": Case([0, 3, 2], [4, 0, 2], loss="both"),
    "a sink and no keys": Case([0, 3, 2], [4, 0, 2], sinks=True, loss="both"),
    "no tokens": Case([0, 0], sinks=True),
    "no sequences": Case([], alibi="sequence"),
    "no sequences in 5 rows": Case([], unused=(2, 3)),
    "no queries": Case([0], [5]),
    "no keys": Case([5], [0]),
    "empty sequences between single queries": Case([0, 1, 0, 1], [0, 3, 0, 5], (9, 3)),
    "boundaries padded by repetition": Case([20, 7, 33] + [0] * 12, options=CAUSAL),
    "more sequences than a search takes at once": Case(
        [3, 0, 1] * 12, heads=(1, 1), dtype=float16, options=CAUSAL
    ),
    "seqused": Case([150, 9, 70], used_q=[20, 0, 70], used_k=[20, 0, 70], options=CAUSAL),
    "seqused on the keys alone": Case([4, 6], [200, 64], used_k=[97, 2], options=CAUSAL),
    # Masks
    "one key each": Case([76, 34, 146], [1, 1, 1], dtype=float16, spread=3, options=CAUSAL),
    "one key each, not causal": Case([76, 34], [1, 1], dtype=float16, spread=3),
    "5 queries on 2 keys": Case([5], [2], options=CAUSAL),
    "many more queries than keys": Case([400], [30], (2, 1), options=CAUSAL),
    "keys that no window reaches": Case([20], [400], options={"window_size": (30, 0)}),
    "around a tile's size": Case([127, 128, 129], heads=(2, 2), dtype=bfloat16),
    "causal overrides the right side": Case([40], options={**CAUSAL, "window_size": (7, 9)}),
    **{
        f"window {window}": Case([150, 31], heads=(2, 1), options={"window_size": window})
        for window in [(-1, -1), (149, 0), (0, 0), (0, 5), (-1, 5), (100, -1), (2**31 + 5, 2**33)]
    },
    "a narrow window on a long sequence": Case(
        [700], heads=(3, 1), dtype=float16, options={"window_size": (40, 0)}
    ),
    # Hints
    **{
        f"max_seqlen {hint}": Case(
            [300, 5], heads=(1, 1), dtype=float16, max_seqlen=hint, options=CAUSAL
        )
        for hint in [128, 100_000, None, torch.tensor(300)]
    },
    "int64 boundaries": Case([9, 70], [30, 70], used_q=[9, 1], index_dtype=torch.int64),
    # Scores
    "softcap": Case([90, 20], spread=2, options={**CAUSAL, "softcap": 3.0}),
    "a softcap far above the scores": Case([90], options={"softcap": 5000.0}),
    "ALiBi": Case([90, 20], [100, 5], alibi="head"),
    "causal ALiBi by sequence": Case([90, 20], alibi="sequence", loss="both", options=CAUSAL),
    "sinks of 0 and 5": Case([4], heads=(2, 1), sinks=[0.0, 5.0], options=CAUSAL),
    "sinks of -inf and 200": Case([9, 2], [9, 0], (2, 2), sinks=[-torch.inf, 200.0], loss="both"),
    "the sum of the LSE": Case([50, 17], loss="lse", options=CAUSAL),
    "dropout": Case([130, 20], heads=(6, 2), options={**CAUSAL, "dropout_p": 0.3}),
    "a negative scale": Case([40], sinks=True, options={**CAUSAL, "softmax_scale": -0.3}),
    "a scale of 0": Case([40], alibi="head", options={**CAUSAL, "softmax_scale": 0.0}),
    "sharp scores": Case([200], spread=6, dtype=bfloat16, options=CAUSAL),
    **{f"every feature in {dtype}": every_feature(dtype) for dtype in (float16, bfloat16, float32)},
    # Heads
    "14 heads on 2": Case([50, 21], heads=(14, 2), size=64, dtype=bfloat16, options=CAUSAL),
    "a group larger than a tile": Case([3, 2], heads=(200, 1), size=16, options=CAUSAL),
    "one key head on a long sequence": Case([300], heads=(4, 1), dtype=float16, options=CAUSAL),
    "head sizes 192 and 128": Case([70, 9], size=192, value_size=128, dtype=bfloat16),
    "head sizes 33 and 5": Case([5, 1], [72, 1], (8, 2), 33, 5, float16),
    "head sizes 16 and 256": Case([70, 9], size=16, value_size=256, options=CAUSAL),
    **{
        f"head size {size}": Case([70, 9], size=size, dtype=float16, options=CAUSAL)
        for size in (1, 7, 40, 64, 72, 80, 96, 128, 256)
    },
    # Strides
    "fused at head size 256": Case([40, 9], size=256, dtype=bfloat16, layout="fused"),
    **{
        layout: Case([20, 9, 7], dtype=float16, layout=layout, options=CAUSAL)
        for layout in [
            *("heads first", "spaced elements", "odd strides"),
            *("misaligned", "far apart", "broadcast gradient"),
        ]
    },
    "odd strides that a copy would not help": Case([20, 9], size=13, layout="odd strides"),
}


def random_case(seed):
    rng = random.Random(seed)

    def maybe(value, chance=0.3):
        return value if rng.random() < chance else None

    def lengths():
        return [rng.choice([0, 1, rng.randint(2, 20), rng.randint(20, 140)]) for _ in range(count)]

    count, kv_heads = rng.randint(1, 4), rng.randint(1, 2)
    queries, keys = lengths(), maybe(lengths(), 0.4)
    options = {
        "causal": maybe(True, 0.5),
        "window_size": maybe((rng.randint(-1, 80), rng.randint(-1, 80)), 0.4),
        "softmax_scale": maybe(rng.uniform(0.02, 0.4)),
        "softcap": maybe(rng.uniform(1, 30)),
        "dropout_p": maybe(rng.uniform(0.05, 0.6)),
    }
    return Case(
        queries,
        keys,
        (kv_heads * rng.choice([1, 2, 3, 4, 7]), kv_heads),
        rng.choice([8, 24, 32, 33, 64, 128]),
        maybe(rng.choice([5, 16, 48])),
        rng.choice([float16, bfloat16, float32]),
        maybe((rng.randint(0, 9), rng.randint(0, 9))) or (0, 0),
        maybe([rng.randint(0, n) for n in queries]),
        maybe([rng.randint(0, n) for n in keys or queries]),
        maybe(rng.choice(["head", "sequence"])),
        bool(maybe(True)),
        loss=rng.choice(["out", "both"]),
        layout=rng.choice(["dense", "dense", "heads first", "odd strides"]),
        max_seqlen=maybe(rng.randint(1, 5000)),
        options={name: value for name, value in options.items() if value is not None},
    )
