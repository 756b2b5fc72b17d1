"""`Config`: the sizes and the architecture of a model. The defaults are those of GPT-2."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from shardlab.errors import InputError

Shapes = dict[str, tuple[int, ...]]  # the shape of each parameter, by name


class RopeScaling(NamedTuple):
    """Llama 3's RoPE scaling for long sequences: low frequencies are divided by `factor`."""

    factor: float
    low: float  # frequencies with fewer periods than this in `length` positions are fully scaled
    high: float  # frequencies with more periods than this are not scaled
    length: int


class LatentAttention(NamedTuple):
    """DeepSeek's multi-head latent attention (MLA), which has low-rank Q, K and V projections."""

    query_rank: int | None  # None if the query projection has full rank
    key_value_rank: int
    rotary_size: int  # the part of a key's `head_size` that RoPE rotates, shared by all heads
    value_size: int  # the size of one head's value


@dataclass(frozen=True)
class Config:
    """A decoder-only transformer, for `GPT` to build or for the planner to predict."""

    vocab: int
    positions: int  # the maximum sequence length
    layers: int
    width: int  # the hidden size
    heads: int
    dropout: float = 0.0
    tied: bool = True  # the head shares its matrix with the token embedding
    experts: int = 0  # 0 for a dense MLP
    top_k: int = 2  # experts per token
    inner: int | None = None  # the FFN size of the MLP or of one expert; by default 4 × width
    norm_eps: float = 1e-5
    norm: Literal["layer", "rms"] = "layer"
    rope_base: float | None = None  # if set, RoPE replaces the learned position embedding
    mlp: Literal["gelu", "swiglu"] = "gelu"
    key_heads: int | None = None  # KV heads, for grouped-query attention; by default `heads`
    head_size: int | None = None  # by default width / heads
    qkv_bias: bool = True
    bias: bool = True  # for attention's output projection, and for a dense MLP
    mlp_bias: bool | None = None  # overrides `bias` for a dense MLP
    qk_norm: bool = False  # a norm on each head's queries and keys
    rope_scaling: RopeScaling | None = None
    window: int | None = None  # the sliding attention window; longer sequences are refused

    # Only the planner supports the remaining fields. `GPT` refuses a model that sets them.
    latent: LatentAttention | None = None
    shared_experts: int = 0  # experts that process every token, in addition to the routed ones
    dense_blocks: int = 0  # blocks of an MoE model that have a dense MLP instead of experts
    dense_inner: int = 0  # the FFN size of those dense MLPs

    def __post_init__(self) -> None:
        if self.rope_scaling is not None:  # JSON gives a list
            object.__setattr__(self, "rope_scaling", RopeScaling(*self.rope_scaling))
        if self.heads < 1 or (self.head_size is None and self.width % self.heads):
            raise InputError(f"{self.heads} heads do not divide a width of {self.width}")
        if self.kv_heads < 1 or self.heads % self.kv_heads:
            raise InputError(f"{self.kv_heads} KV heads do not divide {self.heads} heads")
        if self.experts and not 1 <= self.top_k <= self.experts:
            raise InputError(f"top_k is {self.top_k}; choose from 1 to {self.experts} experts")
        if self.norm not in ("layer", "rms"):
            raise InputError(f'the norm is "layer" or "rms", not {self.norm!r}')
        if self.mlp not in ("gelu", "swiglu"):
            raise InputError(f'the MLP is "gelu" or "swiglu", not {self.mlp!r}')
        if self.rope_base and self.head_dim % 2:
            raise InputError(f"rotary positions need an even head size, not {self.head_dim}")
        if (self.shared_experts or self.dense_blocks) and not self.experts:
            raise InputError("shared_experts and dense_blocks need routed experts: set experts")
        if self.dense_blocks and not (0 < self.dense_blocks < self.layers and self.dense_inner > 0):
            raise InputError(f"dense_blocks must be 0 to {self.layers - 1}, and needs dense_inner")

    @property
    def mlp_width(self) -> int:
        return self.inner or 4 * self.width

    @property
    def has_mlp_bias(self) -> bool:
        return self.bias if self.mlp_bias is None else self.mlp_bias

    @property
    def head_dim(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def value_dim(self) -> int:
        return self.latent.value_size if self.latent else self.head_dim

    @property
    def kv_heads(self) -> int:
        return self.heads if self.key_heads is None else self.key_heads

    @property
    def moe_blocks(self) -> int:
        return self.layers - self.dense_blocks if self.experts else 0

    @property
    def unbuilt(self) -> list[str]:
        """The features of this model that `GPT` does not implement."""
        features = {
            "latent attention": self.latent,
            "shared experts": self.shared_experts,
            "dense blocks in an MoE model": self.dense_blocks,
        }
        return [name for name, is_used in features.items() if is_used]

    def require_buildable(self) -> None:
        """Raise `InputError` if only the planner supports this model."""
        if features := " or ".join(self.unbuilt):
            raise InputError(f"GPT is not built with {features}: this model can only be planned")

    def require_no_window(self, length: int) -> None:
        """Raise `InputError` if the sliding window would affect a sequence of this length."""
        if self.window is not None and length > self.window:
            raise InputError(
                f"the model has a sliding_window of {self.window}, which is not implemented: use "
                f"sequences of {self.window} tokens or fewer, on which it has no effect"
            )

    def canonical(self, name: str) -> str:
        """Return the name that a parameter is stored under. A tied head uses the embedding's."""
        return "embed.tokens.weight" if self.tied and name == "head.out.weight" else name

    def shapes(self) -> Shapes:
        """Return the shape of every parameter, in the order of `GPT.named_parameters()`."""
        self.require_buildable()
        shapes, block = _embedding_shapes(self), block_shapes(self, moe=self.experts > 0)
        for index in range(self.layers):
            shapes |= {f"blocks.{index}.{name}": shape for name, shape in block.items()}
        return shapes | _head_shapes(self)

    @property
    def parameters(self) -> int:
        """The number of parameters. A tied matrix counts once."""
        outside_blocks = _embedding_shapes(self) | _head_shapes(self)
        in_blocks = sum(count * math.prod(shape) for _, shape, count in block_parameters(self))
        return in_blocks + sum(map(math.prod, outside_blocks.values()))

    def flops_per_token(self, seq: int, *, count_masked: bool = False) -> int:
        """Return the forward and backward FLOPs per token, in sequences of `seq` tokens.

        By default, the attention scores that the causal mask hides are not counted. Every MFU in
        this package uses that *causal count*. `count_masked` gives PaLM's count, which includes
        them. A fused kernel skips them, so an MFU by PaLM's count can exceed 100%.
        """
        weights = self.vocab * self.width  # the matrix entries that one token is multiplied by
        for name, shape, count in block_parameters(self):
            if name.startswith("mlp.experts."):
                weights += count * self.top_k * math.prod(shape[1:])
            elif len(shape) == 2:
                weights += count * math.prod(shape)
        # Attention is two more matmuls, in which the keys and values take the place of weights.
        keys_seen = seq if count_masked else seq / 2
        keys_and_values = self.layers * self.heads * (self.head_dim + self.value_dim) * keys_seen
        # Each weight costs a multiplication and an addition forward, and twice that backward.
        return 6 * weights + round(6 * keys_and_values)


def block_parameters(config: Config) -> list[tuple[str, tuple[int, ...], int]]:
    """List (name, shape, number of blocks that have it) for the dense and the MoE blocks."""
    counts = {False: config.layers - config.moe_blocks, True: config.moe_blocks}
    return [
        (name, shape, count)
        for moe, count in counts.items()
        for name, shape in block_shapes(config, moe).items()
    ]


def block_shapes(config: Config, moe: bool) -> Shapes:
    """Return the shapes of the parameters of one dense block, or of one MoE block."""
    shapes = _norm(config, "norm1", config.width) | _attention_shapes(config)
    shapes |= _norm(config, "norm2", config.width)
    if not moe:
        ffn_size = config.dense_inner if config.experts else config.mlp_width
        return shapes | _mlp_shapes(config, "mlp", ffn_size, config.has_mlp_bias)
    shapes |= _linear("mlp.router", config.width, config.experts)
    for name, shape in _mlp_shapes(config, "mlp.experts", config.mlp_width).items():
        shapes[name.replace(".weight", "_weight")] = (config.experts, *shape)  # stacked
    if config.shared_experts:
        shapes |= _mlp_shapes(config, "mlp.shared", config.shared_experts * config.mlp_width)
    return shapes


def _attention_shapes(config: Config) -> Shapes:
    h, heads, bias = config.width, config.heads, config.qkv_bias
    shapes: Shapes = {}
    if latent := config.latent:
        if latent.query_rank:
            shapes |= _linear("attention.q_compress", h, latent.query_rank, bias)
            shapes |= _norm(config, "attention.q_latent_norm", latent.query_rank)
        shapes |= _linear("attention.q", latent.query_rank or h, heads * config.head_dim)
        compressed_size = latent.key_value_rank + latent.rotary_size
        shapes |= _linear("attention.kv_compress", h, compressed_size, bias)
        shapes |= _norm(config, "attention.kv_latent_norm", latent.key_value_rank)
        kv_per_head = config.head_dim - latent.rotary_size + latent.value_size
        shapes |= _linear("attention.kv", latent.key_value_rank, heads * kv_per_head)
    else:
        shapes |= _linear("attention.q", h, heads * config.head_dim, bias)
        shapes |= _linear("attention.k", h, config.kv_heads * config.head_dim, bias)
        shapes |= _linear("attention.v", h, config.kv_heads * config.head_dim, bias)
    shapes |= _linear("attention.out", heads * config.value_dim, h, config.bias)
    if config.qk_norm:
        shapes |= _norm(config, "attention.q_norm", config.head_dim)
        shapes |= _norm(config, "attention.k_norm", config.head_dim)
    return shapes


def _mlp_shapes(config: Config, name: str, ffn_size: int, bias: bool = False) -> Shapes:
    h = config.width
    gate = _linear(f"{name}.gate", h, ffn_size, bias) if config.mlp == "swiglu" else {}
    up, down = _linear(f"{name}.up", h, ffn_size, bias), _linear(f"{name}.down", ffn_size, h, bias)
    return gate | up | down


def _embedding_shapes(config: Config) -> Shapes:
    shapes: Shapes = {"embed.tokens.weight": (config.vocab, config.width)}
    if not config.rope_base:
        shapes["embed.positions.weight"] = (config.positions, config.width)
    return shapes


def _head_shapes(config: Config) -> Shapes:
    matrix = {} if config.tied else _linear("head.out", config.width, config.vocab)
    return _norm(config, "head.norm", config.width) | matrix


def _linear(name: str, inputs: int, outputs: int, bias: bool = False) -> Shapes:
    weight: Shapes = {f"{name}.weight": (outputs, inputs)}
    return weight | {f"{name}.bias": (outputs,)} if bias else weight


def _norm(config: Config, name: str, size: int) -> Shapes:
    kinds = ("weight", "bias") if config.norm == "layer" else ("weight",)
    return {f"{name}.{kind}": (size,) for kind in kinds}


_TINY = Config(vocab=256, positions=512, layers=8, width=96, heads=12)  # a token is a byte
_TINY_LLAMA = replace(
    _TINY,
    inner=256,  # 8/3 × width, so that three matrices have as many weights as GPT-2's two
    norm="rms",
    rope_base=10_000.0,
    mlp="swiglu",
    key_heads=4,
    qkv_bias=False,
    bias=False,
)
PRESETS = {"tiny": _TINY, "tiny-moe": replace(_TINY, experts=12), "tiny-llama": _TINY_LLAMA}
"""Small byte-level models by name: "tiny", "tiny-moe" and "tiny-llama"."""
