"""The tiles for each card. A tuning record comes before them.

sm_90's rows for heads of 64 and 128 were timed on an H100. The others were chosen on the evidence
of the compiled code (`python -m tools.compiled`). Short sequences get tiles that waste little on
the diagonal and leave room for a second block on a multiprocessor, which hides each block's start
and end. Long ones get the fewest instructions per matrix instruction that do not spill.
"""

# (card, precision, head size, length): the tiles of the forward, dQ and dK/dV kernels.
# A tile is (rows, keys, warps, stages), and then what else of `Tile` it needs.
# fmt: off
TABLE: dict[tuple[str, str, int, str], tuple[tuple[int, ...], ...]] = {
    ("sm_80", "half", 64, "short"): ((128, 32, 4, 3), (128, 32, 4, 3), (32, 64, 4, 3)),
    ("sm_80", "half", 64, "long"): ((128, 64, 4, 3), (128, 32, 4, 3), (32, 128, 4, 3)),
    ("sm_80", "half", 128, "short"): ((128, 32, 4, 3), (64, 32, 4, 3, 64), (32, 64, 4, 3, 32)),
    ("sm_80", "half", 128, "long"): ((128, 64, 8, 3), (128, 64, 8, 3), (32, 128, 8, 3)),
    ("sm_80", "half", 256, "any"): ((128, 32, 8, 3, 128), (64, 16, 4, 3, 64), (32, 32, 4, 2)),

    ("sm_86", "half", 64, "short"): ((128, 32, 4, 3), (128, 32, 4, 3), (32, 64, 4, 3)),
    ("sm_86", "half", 64, "long"): ((128, 64, 4, 3), (128, 32, 4, 3), (32, 128, 4, 3)),
    ("sm_86", "half", 128, "short"): ((64, 32, 4, 3, 64), (64, 16, 4, 3, 64), (16, 64, 4, 3, 64)),
    ("sm_86", "half", 128, "long"): ((128, 64, 8, 3), (128, 32, 8, 3), (16, 128, 8, 3)),
    ("sm_86", "half", 256, "any"): ((64, 16, 4, 3, 64), (64, 16, 4, 3, 64), (32, 32, 4, 2)),

    ("sm_90", "half", 64, "short"): ((64, 32, 4, 3, 256, 1, 96), (64, 32, 4, 3), (64, 64, 4, 3)),
    ("sm_90", "half", 64, "long"): ((64, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3)),
    ("sm_90", "half", 128, "short"): ((64, 32, 4, 3), (64, 32, 4, 2, 256, 1, 168), (32, 64, 4, 3)),
    ("sm_90", "half", 128, "long"): ((64, 64, 4, 3), (128, 64, 8, 3), (64, 128, 8, 3)),
    ("sm_90", "half", 256, "any"): ((128, 32, 8, 3), (128, 32, 8, 2), (32, 64, 4, 2, 256, 2)),

    ("sm_100", "half", 64, "short"): ((128, 32, 8, 3), (128, 32, 8, 3), (32, 64, 4, 3)),
    ("sm_100", "half", 64, "long"): ((128, 64, 8, 3), (128, 64, 8, 3), (64, 128, 8, 3)),
    ("sm_100", "half", 128, "short"): ((128, 32, 4, 3), (128, 32, 4, 2), (32, 64, 4, 3)),
    ("sm_100", "half", 128, "long"): ((128, 64, 8, 3), (128, 64, 8, 3), (64, 128, 8, 3)),
    ("sm_100", "half", 256, "any"): ((128, 32, 8, 2), (64, 32, 8, 2), (32, 64, 8, 2)),

    ("sm_120", "half", 64, "short"): ((128, 32, 4, 3), (128, 32, 4, 3), (32, 64, 4, 3)),
    ("sm_120", "half", 64, "long"): ((128, 64, 8, 3), (128, 32, 4, 3), (32, 128, 8, 3)),
    ("sm_120", "half", 128, "short"): ((64, 32, 4, 3, 64), (64, 16, 4, 3, 64), (16, 64, 4, 3, 64)),
    ("sm_120", "half", 128, "long"): ((128, 64, 8, 3), (128, 32, 8, 3), (16, 128, 8, 3)),
    ("sm_120", "half", 256, "any"): ((64, 16, 4, 3, 64), (64, 16, 4, 3, 64), (32, 32, 4, 2)),

    ("gfx942", "half", 64, "short"): ((128, 32, 4, 2), (128, 32, 4, 2), (32, 64, 4, 1)),
    ("gfx942", "half", 64, "long"): ((128, 64, 4, 2), (128, 32, 4, 2), (32, 128, 4, 1)),
    ("gfx942", "half", 128, "short"): ((64, 32, 4, 2), (64, 32, 4, 1), (16, 64, 4, 1)),
    ("gfx942", "half", 128, "long"): ((128, 64, 4, 1), (128, 32, 4, 1), (32, 128, 4, 1)),
    ("gfx942", "half", 256, "any"): ((64, 32, 4, 1), (64, 16, 4, 1), (16, 64, 4, 1)),
    # With two stages and dropout, Triton 3.8 fails to compile this dQ.
    ("gfx942", "float32", 256, "any"): ((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),

    ("gfx1100", "half", 64, "any"): ((128, 32, 8, 1), (64, 16, 4, 1), (16, 32, 4, 1)),
    ("gfx1100", "half", 128, "any"): ((128, 16, 8, 1), (32, 16, 8, 1), (16, 32, 8, 1, 256, 2)),
    ("gfx1100", "half", 256, "any"): ((32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1, 256, 2)),

    ("gfx1201", "half", 64, "any"): ((128, 32, 8, 1), (128, 32, 8, 1), (16, 64, 4, 1)),
    ("gfx1201", "half", 128, "any"): ((64, 32, 4, 1), (128, 16, 8, 1), (16, 32, 8, 1)),
    ("gfx1201", "half", 256, "any"): ((32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1, 256, 2)),

    # Safe tiles: for an unknown card, and for float32 on every card.
    ("any", "half", 64, "any"): ((64, 32, 4, 2), (64, 32, 4, 2), (32, 64, 4, 2)),
    ("any", "half", 128, "any"): ((64, 32, 4, 2, 64), (64, 16, 4, 2, 64), (16, 64, 4, 2, 64)),
    ("any", "half", 256, "any"): ((32, 16, 4, 2), (32, 16, 4, 1), (16, 32, 4, 1)),
    ("any", "tf32", 64, "any"): ((64, 32, 4, 2), (64, 16, 4, 2), (16, 64, 4, 2)),
    ("any", "tf32", 128, "any"): ((64, 16, 4, 2, 64), (32, 16, 4, 2), (16, 32, 4, 2)),
    ("any", "tf32", 256, "any"): ((16, 16, 4, 2), (16, 16, 4, 1), (16, 16, 4, 1)),
    ("any", "float32", 64, "any"): ((64, 32, 8, 2), (64, 32, 8, 2), (32, 32, 4, 2)),
    ("any", "float32", 128, "any"): ((32, 32, 8, 2), (32, 16, 4, 2), (16, 32, 8, 2)),
    ("any", "float32", 256, "any"): ((16, 16, 4, 2), (16, 16, 8, 2), (16, 16, 8, 2)),
}

# Heads past 256 are streamed, and have one tile: (rows, keys, warps, stages, chunk, part). dK and
# dV take it transposed, in a launch each.
_LARGE = {
    ("sm_80", "half"): (64, 32, 8, 3, 128, 512),
    ("sm_86", "half"): (64, 32, 8, 3, 128, 512),
    ("gfx942", "half"): (32, 32, 4, 1, 128, 512),
    ("gfx942", "float32"): (32, 32, 4, 1, 64, 256),
    ("gfx1100", "float32"): (16, 16, 8, 1, 32, 256),
    ("gfx1201", "float32"): (16, 16, 8, 1, 32, 256),
    ("gfx1100", "half"): (32, 32, 8, 1, 64, 256),
    ("gfx1201", "half"): (32, 32, 8, 1, 64, 256),
    ("any", "half"): (32, 32, 4, 3, 64, 256),
    ("any", "tf32"): (32, 32, 4, 2, 64, 256),
    ("any", "float32"): (32, 32, 8, 2, 64, 256),
}
# fmt: on
for (_card, _precision), (_rows, _keys, *_rest, _part) in _LARGE.items():
    _tile, _transposed = (_rows, _keys, *_rest, 1, 0, _part), (_keys, _rows, *_rest, 2, 0, _part)
    TABLE[_card, _precision, 512, "any"] = _tile, _tile, _transposed

# A card with no row of its own takes the row of one with the same limits and instructions.
SAME_AS = {"sm_89": "sm_86", "gfx90a": "gfx942"}
