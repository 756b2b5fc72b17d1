"""What finishes and is wrong gets a warning, and what only looks like it gets none."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook, powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

from shardlab import RankError, launch


def rows():
    return torch.full((2, 4), 1.0 + dist.get_rank())


def gathered(use, whole=False):
    mine = nn.Linear(4, 4)(rows())
    if whole:
        dist.all_gather_single(parts := torch.empty(4, 4), mine)
    else:
        dist.all_gather(parts := [torch.empty(2, 4) for _ in range(2)], mine)
    (mine.sum() + use(parts, mine)).backward()


def own_put_back(parts, mine):
    parts[dist.get_rank()] = mine
    return torch.cat(parts).sum()


def own_written_back(whole, mine):
    whole[2 * dist.get_rank() :][:2] = mine
    return whole.sum()


def exchanged():
    mine = nn.Linear(4, 4)(rows())
    dist.all_to_all_single(theirs := torch.empty(2, 4), mine)
    nn.Linear(4, 1)(theirs).sum().backward()


def trained(step, optimizer=torch.optim.SGD, prepare=lambda model: None, steps=4, **options):
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model = DDP(layers, **options)
    prepare(model)
    optimizer = optimizer(model.parameters(), lr=0.01)
    for _ in range(steps):
        step(model)
        optimizer.step()
        optimizer.zero_grad()


def plain(model):
    model(rows()).sum().backward()


def accumulated(model):
    with model.no_sync():
        plain(model)
    plain(model)


def locally(model):
    with model.no_sync():
        plain(model)


def reduced_by_hand(model):
    plain(model.module)
    for param in model.parameters():
        dist.all_reduce(param.grad)


def with_a_penalty(model):
    out = model(x := rows().requires_grad_()).sum()
    (slope,) = torch.autograd.grad(out, x, create_graph=True)
    (out + slope.square().sum()).backward()


def twice_backward(model):
    out = model(rows())
    out.sum().backward(retain_graph=True)
    out.square().sum().backward()


def unused(steps, **options):
    layer = nn.Linear(4, 1)
    layer.spare = nn.Parameter(torch.ones(1))
    model = DDP(layer, **options)
    plain(model)
    if steps:
        torch.optim.SGD(model.parameters()).step()


def joined():
    model = DDP(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join():
        for _ in range(2 + 3 * dist.get_rank()):
            plain(model)
            optimizer.step()


def sharded(pick):
    model = nn.Module()
    model.a, model.b = nn.Linear(4, 4), nn.Linear(4, 4)
    model.forward = lambda x: getattr(model, pick(dist.get_rank()))(x)
    for part in model.a, model.b, model:
        fully_shard(part, mesh=dist.init_device_mesh("cpu", (2,)))
    plain(model)


def hooked(state, hook):
    return lambda: trained(plain, prepare=lambda model: model.register_comm_hook(state(), hook))


def add_a_layer(model):
    model.module.append(nn.Linear(4, 4))


WRONG = {
    "a layer added late": (lambda: trained(plain, prepare=add_a_layer), "differ in `2.weight`"),
    "a gather's list": (lambda: gathered(lambda parts, _: torch.cat(parts).sum()), "autograd does"),
    "a gather's tensor": (lambda: gathered(lambda all, _: all.exp().sum(), True), "autograd does"),
    "an all-to-all": (exchanged, "its all_to_all, which autograd does not record"),
    "unused, no step": (lambda: unused(steps=False), "never reduced.*`spare`"),
    "unused, a step": (lambda: unused(steps=True), "never reduced.*`spare`"),
    "two backwards of one forward": (
        lambda: trained(twice_backward),
        "did not see the last backward",
    ),
    "modules of one size": (
        lambda: sharded("ab".__getitem__),
        "`a` .Linear. was matched with rank 1's for `b`",
    ),
}
RIGHT = {
    "a gather to log": lambda: gathered(lambda parts, _: torch.cat(parts).mean().item()),
    "its own piece put back": lambda: gathered(own_put_back),
    "its own piece written back": lambda: gathered(own_written_back, whole=True),
    "a gather detached": lambda: gathered(lambda parts, _: torch.cat(parts).detach().sum()),
    "a gather for labels": lambda: gathered(lambda parts, mine: mine[0, parts[0].argmax() % 4]),
    "unused and looked for": lambda: unused(steps=True, find_unused_parameters=True),
    "accumulation": lambda: trained(accumulated),
    "local SGD": lambda: trained(locally),
    "gradients reduced by hand": lambda: trained(reduced_by_hand),
    "a gradient penalty": lambda: trained(with_a_penalty),
    "a static graph": lambda: trained(plain, static_graph=True),
    "ZeroRedundancyOptimizer": lambda: trained(
        plain, lambda params, lr: ZeroRedundancyOptimizer(params, torch.optim.Adam, lr=lr)
    ),
    "join": joined,
    "PowerSGD": hooked(
        lambda: powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1),
        powerSGD_hook.powerSGD_hook,
    ),
    "post-local SGD": hooked(
        lambda: post_localSGD_hook.PostLocalSGDState(None, None, 1, False),
        post_localSGD_hook.post_localSGD_hook,
    ),
    "the same module": lambda: sharded(lambda rank: "a"),
    "channels last": lambda: dist.all_reduce(
        torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    ),
    "a sparse gradient": lambda: dist.all_reduce(torch.eye(3).to_sparse()),
    "a monitored barrier": lambda: [dist.monitored_barrier(), dist.barrier()],
}


@pytest.mark.extended
@pytest.mark.parametrize("case", WRONG)
def test_a_silent_fault_gets_one_warning_with_its_line(case):
    program, says = WRONG[case]
    (warning,) = launch(program, ranks=2, backend="gloo", timeout=60).warnings
    assert re.search(says, warning, re.S) and "test_warnings.py, line" in warning


@pytest.mark.quick_cases("a gather to log", "unused and looked for")
@pytest.mark.parametrize("case", RIGHT)
def test_a_right_program_gets_none(case):
    assert launch(RIGHT[case], ranks=2, backend="gloo", timeout=60).warnings == []


def test_the_exception_behind_a_mismatch_is_named():
    def tidy():
        try:
            dist.all_reduce(torch.ones(1) * [1][dist.get_rank()])
        finally:
            dist.barrier()

    with pytest.raises(RankError, match="rank 1, the barrier was made while handling IndexError"):
        launch(tidy, ranks=2, backend="gloo", timeout=60)


def test_a_monitored_barrier_on_one_rank_is_stopped():
    def skipped():
        dist.get_rank() or dist.monitored_barrier()
        dist.all_reduce(torch.ones(1))

    with pytest.raises(RankError, match="rank 0's monitored_barrier and rank 1's all_reduce"):
        launch(skipped, ranks=2, backend="gloo", timeout=60)
