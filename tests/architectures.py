"""Models other than GPT-2, for testing every parallelism strategy."""

import torch
import torch.nn.functional as F
from torch import nn

from shardlab.model import MoE, shared_input

LLAMA = {
    "norm": "rms",
    "rope_base": 100.0,
    "mlp": "swiglu",
    "heads": 4,
    "key_heads": 1,
    "head_size": 4,
    "qk_norm": True,
    "rope_scaling": (4.0, 0.1, 1.0, 8),
    "qkv_bias": True,
    "bias": False,
}
"""Fields of `Config`."""


class Sinusoids(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width

    def forward(self, positions):
        return (positions[..., None] / torch.arange(1, self.width + 1)).sin()


class Reader(nn.Module):
    parallel_plan = {"": "takes positions", "words": "vocab", "waves": "position table"}

    def __init__(self, config):
        super().__init__()
        self.words = nn.Embedding(config.vocab, config.width, padding_idx=config.vocab - 2)
        self.waves = Sinusoids(config.width)

    def forward(self, tokens, positions=None):
        positions = torch.arange(tokens.size(1)) if positions is None else positions
        return 2 * self.words(tokens) + self.waves(positions)


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class SideBySide(nn.Module):
    """Attention and the MLP read one input. Queries have a norm, and depend on their position."""

    parallel_plan = {
        "queries": "heads",
        "keys": "heads",
        "values": "heads",
        "query_norm": "partial",
        "attend": "attention",
        "merge": "row",
        "widen": "column",
        "narrow": "row",
    }

    def __init__(self, config):
        super().__init__()
        h, self.head_dim = config.width, config.head_dim
        self.norm, self.query_norm = nn.RMSNorm(h), nn.LayerNorm(self.head_dim)
        self.queries, self.keys, self.values, self.merge = (nn.Linear(h, h) for _ in range(4))
        self.widen, self.narrow = nn.Linear(h, 2 * h + 1), nn.Linear(2 * h + 1, h, bias=False)
        self.attend = attend
        self.mixture = MoE(config) if config.experts else None

    def forward(self, x, positions=None):
        *qkv, wide = shared_input(self.norm(x), self.queries, self.keys, self.values, self.widen)
        q, k, v = (t.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for t in qkv)
        positions = torch.arange(q.size(2)) if positions is None else positions
        attended = self.attend(self.query_norm(q) * positions.cos()[..., None, :, None], k, v)
        x = x + self.merge(attended.transpose(1, 2).flatten(2)) + self.narrow(wide.relu().square())
        return x if self.mixture is None else x + self.mixture(x)


class Writer(nn.Module):
    parallel_plan = {"scores": "vocab"}

    def __init__(self, config):
        super().__init__()
        self.scores = nn.Linear(config.width, config.vocab)

    def forward(self, x):
        return self.scores(x.tanh())


class Stranger(nn.Module):
    """A model that shares only the MoE layer and three attribute names with `GPT`."""

    def __init__(self, config):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.embed = Reader(config)
            self.blocks = nn.ModuleList(SideBySide(config) for _ in range(config.layers))
            self.head = Writer(config)
        if config.tied:
            self.head.scores.weight = self.embed.words.weight

    def forward(self, tokens, positions=None):
        x = self.embed(tokens, positions)
        for block in self.blocks:
            x = block(x, positions)
        return self.head(x)
