"""Ranks: why one device is not enough, and programs that hang."""

import math
import random
from itertools import pairwise
from typing import no_type_check

import torch
import torch.distributed as dist
from torch import Tensor

from shardgrade.problems.families.sizes import draw_gpu
from shardgrade.problems.hunts import SETTING, Hunt, HuntCase, Pitfall, Randn
from shardgrade.problems.problem import Calculation, MultipleChoice, calculation, choice, family
from shardgrade.problems.timelines import Bar, by_rank, figure
from shardlab.show.style import COMPUTE, ERROR


@family
def fewest_gpus(rng: random.Random) -> Calculation:
    size, (name, gpu), spare = rng.randint(13, 400), draw_gpu(rng), rng.randint(10, 40)
    state, room = 16 * size, gpu.memory - spare  # in GB
    weights_only = math.ceil(state / 4 / room)
    return calculation(
        f"A model has **{size} billion** parameters. Training it with Adam takes 16 bytes per "
        f"parameter, for the weights, gradients and Adam's state. One {name} has "
        f"**{gpu.memory} GB**, of which **{spare} GB** must stay free for activations. If that "
        "state could be split evenly, what is the smallest number of GPUs that would hold it?",
        measure="count",
        why="Divide the total state by the free memory of one GPU, and round up.",
        working=f"ceil({size} billion * 16 bytes / ({gpu.memory} GB - {spare} GB))",
        mistakes={
            "You left no memory for the activations.": math.ceil(state / gpu.memory),
            "That holds the weights, but not the gradients and Adam's state.": weights_only,
            "You rounded down, and the rest of the state needs a GPU too.": state // room,
        },
    )


@family
def who_deadlocks(rng: random.Random) -> MultipleChoice | None:
    ranks = rng.randint(6, 8)
    order = rng.sample(range(ranks), ranks)
    cycle = order[: rng.randint(3, ranks - 2)]
    peers = dict(pairwise([*cycle, cycle[0]]))
    for victim in order[len(cycle) :]:
        peers[victim] = rng.choice(list(peers))
    stuck_at = rng.sample(range(2, 12), ranks)
    calls = [rng.choice(["send to", "recv from"]) for _ in range(ranks)]
    rows = [
        [Bar(0, time, "work", COMPUTE), Bar(time, 16, f"{call} {peers[rank]}", ERROR)]
        for rank, (time, call) in enumerate(zip(stuck_at, calls))
    ]
    earliest = sorted(range(ranks), key=stuck_at.__getitem__)[: len(cycle)]
    senders = [rank for rank in range(ranks) if calls[rank] == "send to"]
    way = " → ".join(map(str, [*cycle, cycle[0]]))
    one_extra = "One of those ranks waits for a rank in the cycle, but is not in the cycle."
    groups = [
        (cycle, f"Follow the waits from any rank, and they lead to the cycle {way}."),
        (earliest, "Those ranks stopped first. Look at which rank each one is waiting for."),
        (senders, "Those are the ranks in a send. A receive waits just as a send does."),
        (order[: len(cycle) + 1], one_extra),
        (order[1 : len(cycle) + 1], "One of those waits for a rank that is not in the list."),
    ]
    options = {f"Ranks {', '.join(map(str, sorted(group)))}": advice for group, advice in groups}
    if len(options) < len(groups) or len(senders) < 2:
        return None
    question = (
        "Every rank of this run is stuck forever in a blocking call. Some ranks wait for each "
        "other in a cycle, and the rest wait for them. Which ranks form the cycle?"
    )
    picture = figure(by_rank(rows))
    return choice(rng, f"{question}\n\n{picture}", options=options, right=next(iter(options)))


@no_type_check
def blend_neighbours(tensor: Tensor) -> Tensor:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    left, right = (rank - 1) % ranks, (rank + 1) % ranks
    from_left, from_right = torch.empty_like(tensor), torch.empty_like(tensor)
    for target, source, into in (right, left, from_left), (left, right, from_right):
        batch = [dist.P2POp(dist.isend, tensor, target), dist.P2POp(dist.irecv, into, source)]
        handles = dist.batch_isend_irecv(batch)
        for handle in handles:
            handle.wait()
    return SETTING * from_left + from_right


def _case(randn: Randn, factor: int) -> HuntCase:
    rows = randn(3, 5)
    return HuntCase([(row,) for row in rows], list(factor * rows.roll(1, 0) + rows.roll(-1, 0)))


_POSTING = """\
        batch = [dist.P2POp(dist.isend, tensor, target), dist.P2POp(dist.irecv, into, source)]
        handles = dist.batch_isend_irecv(batch)
"""
HUNT = Hunt(
    program=blend_neighbours,
    contract="The ranks form a ring, with rank r - 1 on the left of rank r. Each should return "
    "{} times its left neighbor's tensor plus its right neighbor's, using only P2P calls.",
    settings=range(2, 6),
    case=_case,
    calls=("send", "recv"),
    pitfalls=[
        Pitfall(
            "every rank is in a blocking send before any has posted a receive",
            _POSTING,
            "        dist.send(tensor, target)\n        handles = [dist.irecv(into, source)]\n",
        ),
        Pitfall(
            "the send and the receive are not one batch, so that NCCL would queue one behind the "
            "other",
            _POSTING,
            "        handles = [dist.isend(tensor, target), dist.irecv(into, source)]\n",
        ),
        Pitfall(
            "each message is received into the other message's buffer",
            "(right, left, from_left), (left, right, from_right)",
            "(left, right, from_left), (right, left, from_right)",
        ),
    ],
)
