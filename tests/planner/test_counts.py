from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from shardlab.errors import InputError
from shardlab.model import GPT, Config, on_meta, seeded
from shardlab.model.config import LatentAttention
from shardlab.planner.counts import Counts

SMALL = Config(vocab=11, positions=7, layers=2, width=24, heads=4)
CHOICES = {
    "norm": ["layer", "rms"],
    "rope_base": [None, 100.0],
    "mlp": ["gelu", "swiglu"],
    "key_heads": [None, 2],
    "head_size": [None, 10],
    "qk_norm": [False, True],
    "qkv_bias": [True, False],
    "bias": [True, False],
    "tied": [True, False],
    "experts": [0, 3],
}


@pytest.mark.extended
def test_a_config_knows_the_names_shapes_and_order_of_gpts_parameters():
    for values in product(*CHOICES.values()):
        config = replace(SMALL, **dict(zip(CHOICES, values)))
        with on_meta():
            built = dict(GPT(config).named_parameters())
        assert list(config.shapes().items()) == [(n, p.shape) for n, p in built.items()], config
        assert config.parameters == sum(param.numel() for param in built.values())


@pytest.mark.parametrize(
    "changes", [{}, {"mlp": "swiglu", "key_heads": 2, "head_size": 10}, {"experts": 3}], ids=str
)
def test_six_flops_per_weight_are_what_torch_counts_outside_attention(changes):
    config = replace(SMALL, **changes)
    with FlopCounterMode(display=False) as counter:
        GPT(config)(torch.arange(5)[None]).sum().backward()
    counted = counter.get_flop_counts()["Global"]
    in_linears = counted[torch.ops.aten.mm] + counted.get(torch.ops.aten.addmm, 0)
    assert in_linears == 5 * config.flops_per_token(seq=0)


LATENT = Config(
    vocab=11,
    positions=7,
    layers=4,
    width=24,
    heads=4,
    head_size=10,
    norm="rms",
    mlp="swiglu",
    qkv_bias=False,
    bias=False,
    experts=6,
    inner=8,
    shared_experts=2,
    dense_blocks=1,
    dense_inner=40,
    latent=LatentAttention(query_rank=5, key_value_rank=3, rotary_size=2, value_size=7),
)


def test_tensor_parallelism_replicates_the_compressing_matrices_of_latent_attention():
    counts = Counts(LATENT)
    assert counts.attention_matrices == [
        (24, 5, "replicated"),
        (5, 4 * 10, "column"),
        (24, 3 + 2, "replicated"),
        (3, 4 * (8 + 7), "column"),
        (4 * 7, 24, "row"),
    ]
    assert (counts.query_width, counts.value_width, counts.key_value_width) == (40, 28, 68)
    norms, routers = 2 * 24 + 5 + 3, 3 / 4 * 6 * 24
    replicated = 2 * counts.block_parameters(tp=2) - counts.block_parameters(tp=1)
    assert replicated == 2 * 24 * 5 + norms + routers


def test_blocks_that_differ_are_averaged():
    counts = Counts(LATENT)
    assert (counts.moe_fraction, counts.expert_width) == (3 / 4, 8)
    assert counts.dense_mlp_width == (40 + 3 * 2 * 8) / 4
    routed = 6 * 24 + 2 * 3 * 24 * 8  # the router, and two experts
    in_attention = sum(inputs * outputs for inputs, outputs, _ in counts.attention_matrices)
    per_block = in_attention + 3 * 24 * 22 + 3 / 4 * routed
    assert LATENT.flops_per_token(seq=0) == 6 * (4 * per_block + 11 * 24)
    attention = counts.flops_per_token(seq=10) - counts.flops_per_token(seq=0)
    assert attention == 6 * 4 * (40 + 28) * 10 / 2


@pytest.mark.parametrize("build", [GPT, Config.shapes, seeded])
def test_a_config_that_can_only_be_planned_is_not_built(build):
    with pytest.raises(InputError, match="not built with latent attention or shared experts"):
        build(LATENT)
