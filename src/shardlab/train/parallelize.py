"""The steps that turn a model on `meta` into one rank's part of it. `Trainer` calls them in order.

Each step does nothing if the layout does not use its strategy.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardlab.parallel.context import apply_context_parallel
from shardlab.parallel.engine.buckets import Group
from shardlab.parallel.engine.plans import find_parts
from shardlab.parallel.engine.replicas import Replicas
from shardlab.parallel.expert import apply_expert_parallel
from shardlab.parallel.precision import accumulate_in_fp32
from shardlab.parallel.sequence import apply_sequence_parallel
from shardlab.parallel.shards import set_data
from shardlab.parallel.tensor import apply_tensor_parallel
from shardlab.parallel.zero import STAGES, Zero1, Zero3, hollow
from shardlab.schedule import Schedule
from shardlab.train.layout import Layout, Mesh


def local_stages(
    stages: Sequence[nn.Module], schedule: Schedule, mesh: Mesh
) -> dict[int, nn.Module]:
    """Pipeline parallelism: the stages that this rank runs, by number.

    They are copies, so each has a tied weight of its own, whose gradient is complete after that
    stage's backward pass. The trainer sums those gradients afterwards, as it must across ranks.
    """
    return {number: copy.deepcopy(stages[number]) for number in schedule.placement[mesh.pp.rank()]}


def shard_experts(stage: nn.Module, layout: Layout, mesh: Mesh) -> None:
    """Expert parallelism."""
    if layout.ep > 1 and moe_layers(stage):
        apply_expert_parallel(stage, mesh.ep)


def shard_matrices(stage: nn.Module, layout: Layout, mesh: Mesh) -> None:
    """Tensor parallelism, with or without sequence parallelism."""
    if layout.sp:
        apply_sequence_parallel(stage, mesh.tp)
    elif layout.tp > 1:
        apply_tensor_parallel(stage, mesh.tp)


def shard_context(stage: nn.Module, layout: Layout, mesh: Mesh) -> None:
    """Context parallelism."""
    if layout.cp > 1:
        apply_context_parallel(stage, mesh.cp)


def allocate(
    stage: nn.Module, zero: int, device: torch.device, dtype: torch.dtype, microbatches: int
) -> None:
    """Move the parameters from `meta` to `device`. ZeRO-3 will allocate only its shards."""
    empty_like = hollow if zero == 3 else torch.empty_like
    for param in stage.parameters():
        set_data(param, empty_like(param, device=device, dtype=dtype))
    if microbatches > 1:
        accumulate_in_fp32(stage)


def replicate(stage: nn.Module, zero: int, layout: Layout, mesh: Mesh) -> Replicas:
    """Data parallelism, or a stage of ZeRO. An expert has fewer replicas than other parameters."""
    group = mesh.hybrid[0] if mesh.hybrid else mesh.replicas
    expert_group = mesh.expert_hybrid[0] if mesh.expert_hybrid else mesh.expert_replicas
    strategy: Callable[..., Replicas] = STAGES[zero]
    if layout.keep_gathered and zero:  # ZeRO-2 that reduces only once per step is ZeRO-1
        strategy = partial(Zero3, keep_gathered=True) if zero == 3 else Zero1
    groups = dict.fromkeys(_sharded_experts(stage, layout), expert_group)
    return strategy(stage, group, groups=groups, broadcast=False)


def shard_replicas(replicas: Replicas, layout: Layout, mesh: Mesh) -> dict[nn.Parameter, Group]:
    """Under hybrid sharding (HSDP), map each shard to the ranks that hold the same shard."""
    if not (mesh.hybrid and mesh.expert_hybrid):
        return {}
    experts = _sharded_experts(replicas.module, layout)
    return {
        replicas.shards[name]: mesh.expert_hybrid[1] if param in experts else mesh.hybrid[1]
        for name, param in replicas.module.named_parameters()
    }


def moe_layers(module: nn.Module) -> list[Any]:
    return [part.value for part in find_parts(module) if part.role == "mixture"]


def _sharded_experts(stage: nn.Module, layout: Layout) -> set[Tensor]:
    layers = moe_layers(stage) if layout.ep > 1 else []
    return {param for moe in layers for param in moe.experts.parameters()}
