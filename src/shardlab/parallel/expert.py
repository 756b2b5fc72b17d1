"""Expert parallelism: each rank holds some of the experts, and tokens travel to their experts.

    y = Σ gate_e × expert_e(x), over the experts e that the router chose for token x

Each rank has different tokens, as in data parallelism. One all-to-all (*dispatch*) sends each token
to the ranks of its experts, and a second (*combine*) returns the outputs.

After backward an expert's gradient is complete, because every token that chose it came to its rank.
The gradients of all other parameters must still be summed over the group.
"""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.errors import InputError
from shardlab.parallel.all_to_all import all_to_all
from shardlab.parallel.engine.dispatcher import AllToAllDispatcher, check_moe_layer
from shardlab.parallel.engine.plans import Plan, find_parts, require_roles
from shardlab.parallel.engine.sharding import shard_parameter

# The plain version. It uses only torch, and the differentiable all-to-all of `all_to_all.py`.


def plain_expert_parallel_moe(
    x: Tensor,
    gates: Tensor,
    chosen: Tensor,
    expert: Callable[[Tensor], Tensor],
    group: ProcessGroup | None = None,
) -> Tensor:
    """An MoE layer with one expert on each rank: `expert` is this rank's, and has its number.

    `x` and the result are (tokens, h). `gates` and `chosen` are (tokens, top_k), from the router.
    """
    # Sort the token-expert assignments by expert, which is also by destination rank.
    expert_ids, order = chosen.flatten().sort(stable=True)
    token_ids = order // chosen.size(1)

    # A rank must know how many tokens will arrive, so the counts travel first.
    send_counts = expert_ids.bincount(minlength=dist.get_world_size(group))
    recv_counts = torch.empty_like(send_counts)
    dist.all_to_all_single(recv_counts, send_counts, group=group)
    send, recv = send_counts.tolist(), recv_counts.tolist()

    inputs = all_to_all(x[token_ids], send, recv, group)  # dispatch
    outputs = all_to_all(expert(inputs), recv, send, group)  # combine: in the order that we sent
    return torch.zeros_like(x).index_add(0, token_ids, outputs * gates.flatten()[order, None])


# The general version allows several experts on a rank, and a capacity.


def apply_expert_parallel(
    module: nn.Module,
    group: ProcessGroup | None = None,
    capacity: float | None = None,
    plan: Plan | None = None,
) -> None:
    """Shard the experts of a model, or of any part of one, over `group`, in place.

    `capacity` is the capacity factor. From each rank, an expert accepts at most that many times an
    even share of the rank's assignments, earliest tokens first. A dropped assignment adds nothing
    to its token's output. `plan` gives the role "mixture" to MoE layers that do not declare it.
    """
    if capacity is not None and not 0 < capacity < math.inf:
        raise InputError(
            f"a capacity of {capacity} is not a positive number; use None for no limit"
        )
    parts = find_parts(module, plan)
    require_roles(module, parts, ["mixture"], "expert parallelism")
    moe_layers = [part.value for part in parts if part.role == "mixture"]
    for moe in moe_layers:
        check_moe_layer(moe, dist.get_world_size(group))
    for moe in moe_layers:
        moe.dispatcher = AllToAllDispatcher(group, capacity)
        for name, _ in list(moe.experts.named_parameters()):
            shard_parameter(moe.experts, name, 0, group)
