"""torch's own way to train under each layout, for `emulated_schemes` and `slicing`.

Each peer takes a `Config`, a `Layout` and a batch, and returns a function that runs one step.
As in our trainer, the model computes in bf16, and fused AdamW updates fp32 weights after clipping.
Gradients are reduced in bf16, or in fp32 if several microbatches accumulate.
"""

from collections import defaultdict
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from shardlab.model import GPT, on_meta, token_loss
from shardlab.parallel.clipping import clip_factor
from shardlab.parallel.partition import cut, even_balance
from shardlab.parallel.precision import MasterWeights, accumulate_in_fp32
from shardlab.train.optimizers import adamw

CLIP = 1.0


def _on_meta(config):
    with on_meta():
        return GPT(config)


def _mesh(layout):
    sizes = layout.pp, layout.dp, layout.tp
    return init_device_mesh("cuda", sizes, mesh_dim_names=("pp", "dp", "tp"))


def _local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _by_mesh(params):
    """A foreach or fused kernel takes tensors of only one mesh."""
    groups = defaultdict(list)
    for param in params:
        groups[getattr(param, "device_mesh", None)].append(param)
    return list(groups.values())


def _gradient_norm(module, pipeline=None):
    norms = [get_total_norm([p.grad for p in each]) for each in _by_mesh(module.parameters())]
    norms = [norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]
    squared = torch.stack(norms).float().square().sum()
    if pipeline is not None and pipeline.size() > 1:
        dist.all_reduce(squared, group=pipeline.get_group())
    return squared.sqrt()


class _AdamWOnMasters(torch.optim.Optimizer):
    """torch has no master weights outside FSDP, so these peers use ours, with the same kernels."""

    def __init__(self, params):
        super().__init__(params, {})
        params = self.param_groups[0]["params"]
        self._pairs = [(param, nn.Parameter(_local(param.detach()))) for param in params]
        named = {str(number): local for number, (_, local) in enumerate(self._pairs)}
        self._masters = MasterWeights(named, partial(adamw, weight_decay=0.0))

    def step(self, factor):
        for param, local in self._pairs:
            local.grad_dtype = param.grad.dtype
            local.grad, param.grad = _local(param.grad), None
        self._masters.step(factor)


def _update_masters(module, optimizer, pipeline=None):
    for param in module.parameters():
        if isinstance(param, DTensor):  # sum a norm's gradient, and shard the embedding's
            param.grad = param.grad.redistribute(placements=param.placements)
    optimizer.step(factor=clip_factor(_gradient_norm(module, pipeline).item(), CLIP))
    module.zero_grad()


def _prepare(module, layout, mesh, device):
    """Allocate `module`, under FSDP2 if dp > 1, and return a function that updates it."""
    accumulates = (layout.microbatches or 1) > 1
    if layout.dp == 1:
        module.to(torch.bfloat16).to_empty(device=device)
        if accumulates:
            accumulate_in_fp32(module)
        return partial(_update_masters, module, _AdamWOnMasters(module.parameters()), mesh["pp"])

    # As in torchtitan: the head, whose backward comes first, is not resharded after its forward.
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32 if accumulates else torch.bfloat16)
    for layer in filter(None, (module.embed, *module.blocks, module.head)):
        reshard = layout.zero == 3 and layer is not module.head
        fully_shard(layer, mesh=mesh["dp"], mp_policy=policy, reshard_after_forward=reshard)
    fully_shard(module, mesh=mesh["dp"], mp_policy=policy)
    groups = _by_mesh(module.to_empty(device=device).parameters())
    optimizer = torch.optim.AdamW([{"params": params} for params in groups], fused=True)

    def update():  # the host never waits for the GPU
        norm = _gradient_norm(module, mesh["pp"])
        for params in groups:
            clip_grads_with_norm_(params, CLIP, norm)
        optimizer.step()
        optimizer.zero_grad()

    return update


def ddp(config, layout, tokens):
    """DDP, with `ZeroRedundancyOptimizer` if the layout has ZeRO-1."""
    model = _on_meta(config).to(torch.bfloat16).to_empty(device=tokens.device)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if layout.zero:
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), _AdamWOnMasters, parameters_as_bucket_view=True
        )
    else:
        optimizer = _AdamWOnMasters(model.parameters())

    def step():
        (token_loss(wrapped(tokens), tokens) / tokens.numel()).backward()
        _update_masters(model, optimizer)

    return step


def tensor_parallel_plan(config, sequence):
    """torchtitan's plan. Layers that read one input share one collective."""
    between = Shard(1) if sequence else Replicate()
    plan = {
        "embed.tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "blocks.*.attention": PrepareModuleInput(
            input_layouts=(between, None, None), desired_input_layouts=(Replicate(), None, None)
        ),
        "blocks.*.attention.[qkv]": ColwiseParallel(),
        "blocks.*.attention.out": RowwiseParallel(output_layouts=between),
        "blocks.*.mlp": PrepareModuleInput(
            input_layouts=between, desired_input_layouts=Replicate()
        ),
        "blocks.*.mlp.up": ColwiseParallel(),
        "blocks.*.mlp.down": RowwiseParallel(output_layouts=between),
        "head.out": ColwiseParallel(input_layouts=between, use_local_output=False),
    }
    if config.mlp == "swiglu":
        plan["blocks.*.mlp.gate"] = ColwiseParallel()
    if sequence:
        plan |= {"blocks.*.norm[12]": SequenceParallel(), "head.norm": SequenceParallel()}
    if sequence and not config.rope_base:
        plan["embed.positions"] = RowwiseParallel(
            input_layouts=Replicate(), output_layouts=Shard(0)
        )
    return plan


def fsdp2_and_dtensor(config, layout, tokens):
    """DTensor with `loss_parallel` over tp, and FSDP2 over dp, which reshards under ZeRO-3."""
    model, mesh = _on_meta(config), _mesh(layout)
    if layout.tp > 1:
        parallelize_module(model, mesh["tp"], tensor_parallel_plan(config, layout.sp))
    update = _prepare(model, layout, mesh, tokens.device)

    def step():
        with loss_parallel() if layout.tp > 1 else nullcontext():
            F.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten()).backward()
        update()

    return step


def pipeline(config, layout, tokens):
    """`Schedule1F1B`. With dp > 1, FSDP2 gathers once and reduces once per step, as ZeRO-1 does."""
    mesh = _mesh(layout)
    rank, last = mesh["pp"].get_local_rank(), layout.pp - 1
    module = cut(_on_meta(config), even_balance(config.layers, layout.pp))[rank]
    update = _prepare(module, layout, mesh, tokens.device)
    stage = pipelining.PipelineStage(
        module, rank, layout.pp, tokens.device, group=mesh["pp"].get_group()
    )
    schedule = pipelining.Schedule1F1B(
        stage,
        layout.microbatches,
        loss_fn=lambda logits, targets: token_loss(logits, targets) / tokens.numel(),
        scale_grads=False,
    )
    inputs, target = [tokens] if rank == 0 else [], tokens if rank == last else None

    def step():
        schedule.step(*inputs, target=target, return_outputs=False)
        update()

    return step
