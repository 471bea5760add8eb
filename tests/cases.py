"""The one table of cases that every backend must pass."""

import dataclasses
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


def forest_with_every_feature(dtype, size=32):
    return Case(
        [70, 9, 0, 40, 33, 5, 20], None, (6, 2), size, dtype=dtype, unused=(3, 5), alibi="sequence",
        sinks=True, loss="both", used_q=[70, 9, 0, 31, 33, 0, 20], used_k=[66, 0, 0, 40, 20, 5, 20],
        parents=[-1, 0, 1, 2, 0, -1, 5], bidirectional=[1, 0, 1, 1, 0, 0, 0],
        options={**EVERYTHING, **CAUSAL},
    )  # fmt: skip


def chain(count):
    return list(range(-1, count - 1))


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
    # Forests
    "a prompt and its completions": Case([150, 20, 70, 1], parents=[-1, 0, 0, 0], options=CAUSAL),
    "two trees, not causal": Case([30, 9, 70, 5, 8], parents=[-1, 0, -1, 2, 3]),
    "a forest of roots": Case([9, 70], used_k=[4, 70], parents=[-1, -1], options=CAUSAL),
    "a forest of no sequences": Case([], unused=(2, 3), parents=[], bidirectional=[]),
    "empty ancestors": Case([0, 0, 9, 0, 7, 4], parents=[-1, 0, 1, 2, 3, 0], options=CAUSAL),
    "bidirectional with no parents": Case([70, 9], bidirectional=[1, 0], options=CAUSAL),
    "an image between texts": Case(
        [20, 140, 9], parents=chain(3), bidirectional=[0, 1, 0], options=CAUSAL
    ),
    "masked runs in a chain": Case(
        [9, 20, 70, 5, 8], used_k=[0, 20, 0, 5, 0], parents=chain(5), loss="both", options=CAUSAL
    ),
    "a window that ends among the ancestors": Case(
        [100, 30, 60, 50], parents=[-1, 0, 1, 0], alibi="head", options={"window_size": (45, 3)}
    ),
    "a window that hidden keys leave empty": Case(
        [150, 40, 9],
        used_k=[20, 3, 0],
        parents=chain(3),
        sinks=True,
        options={"window_size": (9, 0)},
    ),
    "more descendants than a search takes at once": Case(
        [3] + [1, 0, 2] * 12, heads=(1, 1), parents=[-1] + [0] * 35 + [-1], options=CAUSAL
    ),
    "a parent whose rows are split": Case(
        [40, 300, 280], heads=(4, 1), parents=[-1, 0, 0], index_dtype=torch.int64, options=CAUSAL
    ),
    **{
        f"a forest with every feature in {dtype}": forest_with_every_feature(dtype)
        for dtype in (float16, bfloat16)
    },
    # Few queries against many keys
    "decoding": Case([1, 1, 0, 1, 1], [700, 256, 9, 0, 257], (8, 2), 64, dtype=bfloat16),
    "decoding beside a prefill": Case([1, 40, 8, 9, 3], [300, 90, 260, 30, 2], options=CAUSAL),
    "decoding with every feature": Case(
        [3, 1, 5],
        [700, 30, 400],
        (6, 2),
        24,
        40,
        float16,
        (3, 5),
        [2, 1, 5],
        [690, 3, 400],
        "sequence",
        sinks=True,
        loss="both",
        options={"window_size": (300, 1), "softcap": 4.0},
    ),
    "decoding for a group of two tiles": Case([1, 2], [300, 20], (20, 1), index_dtype=torch.int64),
    "decoding sharp scores": Case([2], [520], (2, 2), 128, spread=6, dtype=float16, options=CAUSAL),
    "decoding latent attention": Case([1, 2], [300, 20], (8, 1), 576, 512, bfloat16),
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
    "head sizes 576 and 512": Case([40, 9], None, (4, 1), 576, 512, bfloat16, options=CAUSAL),
    "head sizes 300 and 7": Case([40, 9], size=300, value_size=7, options=CAUSAL),
    "head size 136": Case([70, 9], size=136, dtype=float16, options=CAUSAL),
    "every feature at head size 512": every_feature(float16, 512),
    "a forest at head size 320": forest_with_every_feature(bfloat16, 320),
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


def random_parents(rng, count):
    parents, path = [], []
    for b in range(count):
        del path[rng.choice([len(path), rng.randint(0, len(path))]) :]
        parents.append(path[-1] if path else -1)
        path.append(b)
    return parents


def random_forest(seed, own_key_lengths=False):
    """With `own_key_lengths`, it is one that only varattn itself may ask for."""
    rng, case = random.Random(-seed), random_case(seed)
    count = rng.randint(2, 7)

    def lengths():
        return [rng.choice([0, 1, rng.randint(2, 20), rng.randint(20, 100)]) for _ in range(count)]

    def used(slots):
        return [rng.choice([0, n, n, rng.randint(0, n)]) for n in slots] if seed % 2 else None

    queries, keys = lengths(), lengths() if own_key_lengths else None
    both_ways = case.options.get("causal") and rng.random() < 0.6
    return dataclasses.replace(
        case,
        lengths=queries,
        key_lengths=keys,
        used_q=used(queries) if rng.random() < 0.5 else None,
        used_k=used(keys or queries),
        parents=random_parents(rng, count),
        bidirectional=[rng.random() < 0.4 for _ in queries] if both_ways else None,
    )
