"""A decoder-only transformer. Its `Config` decides whether it is a GPT-2 or a Llama.

In the shapes, b is the batch size, s the sequence length and h the hidden size.

The model knows nothing about parallelism. Each layer only lists, in `parallel_plan`, the role of
its children: for example, which matrix may be split by columns. The functions in
`shardlab.parallel` read those roles and replace the children. You can skip them on a first reading.
"""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardlab.model import kernels
from shardlab.model.config import Config, RopeScaling
from shardlab.model.documents import positions_in
from shardlab.model.moe import MoE
from shardlab.model.shared import shared_input
from shardlab.model.weights import seeded

IGNORE = -100  # The target of a padding token, which the loss skips.


def make_norm(config: Config, size: int) -> nn.Module:
    norm = kernels.RMSNorm if config.norm == "rms" else nn.LayerNorm
    return norm(size, config.norm_eps)


class Embed(nn.Module):
    """The first layer: tokens (b, s) to activations (b, s, h)."""

    parallel_plan = {"": "takes positions", "tokens": "vocab", "positions": "position table"}

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocab, config.width)
        self.positions = None if config.rope_base else nn.Embedding(config.positions, config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        x = self.tokens(tokens)
        if self.positions is not None:  # GPT-2 learns a vector for each position; Llama uses RoPE
            if positions is None:
                positions = torch.arange(tokens.shape[-1], device=tokens.device)
            x = x + self.positions(positions)
        return self.dropout(x)


class Rotary(nn.Module):
    """Rotary position embedding (RoPE): rotates pair i of a head by position × inv_freq[i]."""

    parallel_plan = {"": "takes positions"}

    def __init__(self, base: float, scaling: RopeScaling | None = None) -> None:
        super().__init__()
        self.base, self.scaling = base, scaling

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        """`x` is (b, heads, s, head_dim). `positions` is (s,) or (b, s)."""
        if positions is None:
            positions = torch.arange(x.size(2), device=x.device)
        pairs, dtype = x.size(-1) // 2, torch.promote_types(x.dtype, torch.float32)
        inv_freq = 1 / self.base ** (torch.arange(pairs, device=x.device, dtype=dtype) / pairs)
        if self.scaling:  # Llama 3 lowers the low frequencies, to reach longer sequences
            factor, low, high, length = self.scaling
            smooth = ((length * inv_freq / math.tau - low) / (high - low)).clamp(0, 1)
            inv_freq = (1 - smooth) * inv_freq / factor + smooth * inv_freq
        angles = positions[..., None, None] * inv_freq  # (…, s, 1, pairs): the same for every head
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        x1, x2 = x.transpose(1, 2).chunk(2, -1)  # as (b, s, heads, pairs), which saves a copy later
        return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], -1).transpose(1, 2)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None = None) -> Tensor:
    """softmax(q kᵀ / √head_dim) v, where each token attends to itself and to earlier tokens.

    All tensors are (b, heads, s, head_dim). With grouped-query attention, `k` and `v` have fewer
    heads than `q`. If `documents` (b, s) is given, a token attends only within its own document.
    """
    if documents is None:
        return kernels.attention(q, k, v)
    same_document = documents[:, None, :, None] == documents[:, None, None, :]  # (b, 1, s, s)
    return kernels.attention(q, k, v, mask=same_document.tril_())


class Attention(nn.Module):
    """Multi-head self-attention: (b, s, h) to (b, s, h)."""

    parallel_plan = {
        "q": "heads",
        "k": "heads",
        "v": "heads",
        "q_norm": "partial",
        "k_norm": "partial",
        "core": "attention",
        "out": "row",
    }

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        q_size, kv_size = config.heads * self.head_dim, config.kv_heads * self.head_dim
        self.q = nn.Linear(config.width, q_size, config.qkv_bias)
        self.k = nn.Linear(config.width, kv_size, config.qkv_bias)
        self.v = nn.Linear(config.width, kv_size, config.qkv_bias)
        self.out = nn.Linear(q_size, config.width, config.bias)
        self.q_norm = make_norm(config, self.head_dim) if config.qk_norm else None
        self.k_norm = make_norm(config, self.head_dim) if config.qk_norm else None
        self.rotary = Rotary(config.rope_base, config.rope_scaling) if config.rope_base else None
        self.core = causal_attention  # context parallelism replaces this function

    def forward(
        self, x: Tensor, positions: Tensor | None = None, documents: Tensor | None = None
    ) -> Tensor:
        q, k, v = shared_input(x, self.q, self.k, self.v)  # self.q(x), self.k(x), self.v(x)
        q, k, v = (t.unflatten(-1, (-1, self.head_dim)) for t in (q, k, v))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))  # (b, heads, s, head_dim)
        if self.rotary is not None:
            q, k = self.rotary(q, positions), self.rotary(k, positions)
        y = self.core(q, k, v) if documents is None else self.core(q, k, v, documents)
        return self.out(y.transpose(1, 2).flatten(2))

    def extra_repr(self) -> str:
        return "" if self.core is causal_attention else f"core={self.core}"


class MLP(nn.Module):
    """The feed-forward layer, with GELU or SwiGLU: (b, s, h) to (b, s, h)."""

    parallel_plan = {"gate": "column", "up": "column", "down": "row"}

    def __init__(self, config: Config) -> None:
        super().__init__()
        h, ffn_size, bias = config.width, config.mlp_width, config.has_mlp_bias
        self.gate = nn.Linear(h, ffn_size, bias) if config.mlp == "swiglu" else None
        self.up = nn.Linear(h, ffn_size, bias)
        self.down = nn.Linear(ffn_size, h, bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(F.gelu(self.up(x), approximate="tanh"))
        gate, up = shared_input(x, self.gate, self.up)
        return self.down(F.silu(gate) * up)


class Block(nn.Module):
    """One transformer block: attention and then an MLP, each after a norm and with a residual."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        config.require_buildable()
        self.norm1 = make_norm(config, config.width)
        self.attention = Attention(config)
        self.norm2 = make_norm(config, config.width)
        self.mlp = MoE(config) if config.experts else MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, positions: Tensor | None = None, documents: Tensor | None = None
    ) -> Tensor:
        x = x + self.dropout(self.attention(self.norm1(x), positions, documents))
        return x + self.dropout(self.mlp(self.norm2(x)))


class Head(nn.Module):
    """The last layer: activations (b, s, h) to logits (b, s, vocab)."""

    parallel_plan = {"out": "vocab"}

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.norm = make_norm(config, config.width)
        self.out = nn.Linear(config.width, config.vocab, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.norm(x))


class GPT(nn.Module):
    """The model: tokens (b, s) to logits (b, s, vocab). Its weights depend only on `seed`."""

    def __init__(self, config: Config, seed: int = 0) -> None:
        super().__init__()
        config.require_buildable()
        self.config = config
        self.embed = Embed(config)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.head = Head(config)
        self.tie()
        if not self.embed.tokens.weight.is_meta:
            weights = seeded(config, seed, {n: p.shape for n, p in self.named_parameters()})
            for name, param in self.named_parameters():
                param.detach().copy_(weights(name))

    def forward(
        self, tokens: Tensor, positions: Tensor | None = None, documents: Tensor | None = None
    ) -> Tensor:
        """`positions` defaults to 0, 1, 2…. `documents` (b, s) has each token's document ID."""
        self.config.require_no_window(tokens.size(-1))
        if positions is None and documents is not None:
            positions = positions_in(documents)
        x = self.embed(tokens, positions)
        for block in self.blocks:
            x = block(x) if positions is None else block(x, positions, documents)
        return self.head(x)

    def tie(self) -> None:
        """Let the head use the embedding matrix, if the config says so."""
        if self.config.tied:
            self.head.out.weight = self.embed.tokens.weight

    def to_empty(self, **options: Any) -> Self:
        """Like `nn.Module.to_empty`, but a tied head stays tied to the embedding."""
        super().to_empty(**options).tie()
        return self


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of `logits` (b, s, vocab), summed over the targets that are not `IGNORE`.

    It is a sum and not a mean, because the sums of ranks and microbatches can simply be added.
    """
    log_probs = kernels.log_softmax(logits.flatten(0, -2))
    return F.nll_loss(log_probs, targets.flatten(), ignore_index=IGNORE, reduction="sum")
