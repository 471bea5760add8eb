"""Seeded lengths and texts, like those of real instruction data.

`p3` and `gsm8k` are log-normal fits to the SmolLM2 token counts of 1,000 examples from BigScience's
P3 and OpenAI's GSM8K.
"""

import random

import numpy as np

# Log-normal (mu, sigma), fitted to the SmolLM2 token counts of 1,000 examples from each data set.
FITS = {"p3": (4.91, 1.02), "gsm8k": (5.16, 0.35)}
_LONGEST = 4096


def draw_lengths(name: str, count: int, seed: int = 0) -> list[int]:
    draws = np.random.RandomState(seed).lognormal(*FITS[name], count)  # a frozen stream
    return [int(length) for length in draws.round().clip(2, _LONGEST)]


_EQUAL = {"512": 512, "1k": 1024, "2k": 2048, "4k": 4096, "8k": 8192, "16k": 16384}
NAMES = (*FITS, "tiny", "one-long", *_EQUAL)
DECODING = ("decode-many", "decode-one")


def lengths_of(name: str, on_gpu: bool) -> list[int]:
    """A built-in pack: about 16,000 tokens for a GPU, and 4,000 for a CPU."""
    size = 4 if on_gpu else 1
    if name in FITS:
        return draw_lengths(name, 16 * size)
    if name == "tiny":
        return [24] * 128 * size
    if name == "one-long":
        short = draw_lengths("gsm8k", 12 * size)
        return [*short[: 6 * size], 2048 * size, *short[6 * size :]]
    return [_EQUAL[name]] * max(1, 4096 * size // _EQUAL[name])


def cached_lengths_of(name: str, on_gpu: bool) -> list[int]:
    """The keys of each sequence in a step of decoding."""
    if name == "decode-one":
        return [32768 if on_gpu else 8192]
    if on_gpu:
        return np.random.RandomState(0).randint(3584, 4608, 64).tolist()
    return [8 * length for length in draw_lengths("p3", 16)]


def built_in_texts(count: int) -> list[str]:
    """Counting exercises whose lengths in bytes are as uneven as P3's are in tokens."""
    rng = random.Random(0)
    texts = []
    for length in draw_lengths("p3", count):
        number, step = rng.randrange(100), rng.choice((1, 2, 5, 10))
        text = f"Count by {step} from {number}:"
        while len(text) < length:
            text += f" {number},"
            number += step
        texts.append(text[:-1] + ".")
    return texts
