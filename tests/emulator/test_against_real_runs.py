"""The same function, really run on gloo and emulated: equal bytes, and memory within 3%."""

import math
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import shardlab
from shardlab.model import GPT, PRESETS, token_loss
from shardlab.trace import span
from shardlab.train import Layout, Trainer

BATCH, SEQ = 8, 128


def compare(fn, *args, ranks, same_bytes=True):
    real = shardlab.launch(fn, *args, ranks=ranks, backend="gloo").trace.within("step")
    emulated = shardlab.emulate(fn, *args, cluster=f"h100:{ranks}", also=range(ranks))
    steps = emulated.trace.within("step")
    assert min(real.bytes_sent) > 0
    assert steps.bytes_sent == (
        real.bytes_sent if same_bytes else pytest.approx(real.bytes_sent, rel=0.03)
    )
    assert steps.peak_memory == pytest.approx(real.peak_memory, rel=0.03)


def trainer_steps(config, layout, dtype):
    from shardlab.parallel import precision
    from shardlab.parallel.engine import transport

    if config.experts or dtype != torch.float32:  # where a CPU's two shortcuts would matter
        transport.DIRECT_BYTES = math.inf
        precision._ELEMENTS_ON_CPU = precision._ELEMENTS_ON_GPU
    trainer = Trainer(config, layout, shardlab.init(), batch=BATCH, seq=SEQ, dtype=dtype)
    tokens = torch.randint(config.vocab, (BATCH // layout.dp, SEQ))
    for _ in range(2):
        with span("step"):
            trainer.step(tokens, tokens, 1e-4)


LAYOUTS = [
    Layout(pp=2, tp=2, sp=True, microbatches=4),
    Layout(dp=2),
    Layout(dp=2, zero=1, microbatches=2),
    Layout(dp=2, zero=2, recompute=True),
    Layout(dp=4, zero=3),
    Layout(dp=4, zero=3, shard_size=2, keep_gathered=True, microbatches=2),
    Layout(tp=2),
    Layout(cp=2, zero=1),
    Layout(pp=2, microbatches=4, schedule="interleaved", chunks=2),
    Layout(pp=2, microbatches=4, schedule="zbv"),
    Layout(pp=2, microbatches=4, schedule="dualpipe"),
    Layout(pp=2, dp=2, cp=2, zero=1, microbatches=2),
]
QUICK = "tiny-llama", LAYOUTS[0], torch.float32


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "layout", "dtype"),
    [
        pytest.param(
            *case,
            id=f"{case[0]}-{case[1]}-{case[1].schedule}-{case[2]}",
            marks=[] if case == QUICK else pytest.mark.slow,
        )
        for name in PRESETS
        for layout in LAYOUTS
        for dtype in (torch.float32, torch.bfloat16)
        for case in [(name, layout, dtype)]
    ],
)
def test_the_trainer(name, layout, dtype):
    compare(trainer_steps, replace(PRESETS[name], layers=4), layout, dtype, ranks=layout.ranks)


@pytest.mark.slow
def test_experts_on_several_ranks_but_for_their_uneven_routing():
    config = replace(PRESETS["tiny-moe"], layers=4)
    compare(trainer_steps, config, Layout(dp=2, ep=2), torch.float32, ranks=2, same_bytes=False)


def torch_steps(scheme):
    from torch.distributed.device_mesh import init_device_mesh

    device = shardlab.init()
    model = GPT(replace(PRESETS["tiny"], layers=2)).to(device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    if scheme == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif scheme == "FSDP2":
        from torch.distributed.fsdp import fully_shard

        for layer in (*model.blocks, model):
            fully_shard(layer, mesh=mesh)
    else:
        from torch.distributed.tensor import parallel

        plan = {"mlp.up": parallel.ColwiseParallel(), "mlp.down": parallel.RowwiseParallel()}
        for block in model.blocks:
            parallel.parallelize_module(block, mesh, plan)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=scheme != "DTensor")
    for _ in range(3):
        with span("step"):
            tokens = torch.randint(256, (4, SEQ), device=device)
            token_loss(model(tokens), tokens).backward()
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.extended
@pytest.mark.parametrize(
    "scheme", ["DDP", "FSDP2", pytest.param("DTensor", marks=pytest.mark.slow)]
)
def test_torchs_own_schemes(scheme):
    compare(torch_steps, scheme, ranks=2)
