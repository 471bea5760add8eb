"""Seeded sequence lengths, like those of real instruction data."""

import numpy as np

# Log-normal (mu, sigma), fitted to the SmolLM2 token counts of 1,000 examples from each data set.
FITS = {"p3": (4.91, 1.02), "gsm8k": (5.16, 0.35)}
_LONGEST = 4096


def draw_lengths(name: str, count: int, seed: int = 0) -> list[int]:
    draws = np.random.RandomState(seed).lognormal(*FITS[name], count)  # a frozen stream
    return [int(length) for length in draws.round().clip(2, _LONGEST)]
