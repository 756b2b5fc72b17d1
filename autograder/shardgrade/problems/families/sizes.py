"""Random models and GPUs of realistic sizes."""

import random
from typing import NamedTuple

from shardlab.hardware import GPU, GPUS

GB, MB, BILLION = 1e9, 1e6, 1e9


class DrawnModel(NamedTuple):
    layers: int
    width: int
    heads: int  # each of size 128
    vocab: int
    seq: int


def draw_model(rng: random.Random) -> DrawnModel:
    heads = rng.randrange(16, 129, 8)
    vocab = rng.choice([32_000, 50_304, 100_352, 128_256, 151_936])
    seq = rng.choice([1024, 2048, 4096, 8192])
    return DrawnModel(rng.randrange(16, 97, 8), 128 * heads, heads, vocab, seq)


def draw_billions(rng: random.Random, low: int, high: int) -> float:
    """Draw a model's number of parameters, in billions."""
    return rng.randint(10 * low, 10 * high) / 10


def draw_gpu(rng: random.Random) -> tuple[str, GPU]:
    name = rng.choice(["a100", "h100", "h200", "b200"])
    return name.upper(), GPUS[name]
