"""Tensor, sequence, context and expert parallelism on 2 ranks, beside their peers and limits.

Contenders take turns step by step in one launch, with one thread per rank and no referee. A time is
the median of the slower rank's; memory comes from a second, traced launch.
"""

import statistics
import time
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import loss_parallel, parallelize_module

import shardlab
from benchmarks._torch_peers import tensor_parallel_plan
from shardlab.model import GPT, Config, MoE, causal_attention
from shardlab.parallel.context import ring_attention, ulysses_attention
from shardlab.parallel.expert import apply_expert_parallel
from shardlab.parallel.sequence import apply_sequence_parallel
from shardlab.parallel.tensor import (
    apply_tensor_parallel,
    sum_partial_gradients,
    vocab_parallel_loss,
)
from shardlab.trace import live_bytes, span

RANKS, ROUNDS = 2, 11
CONFIG = Config(vocab=8192, positions=256, layers=4, width=256, heads=8, tied=False)


def _training(model, backward):
    optimizer = torch.optim.AdamW(model.parameters())
    generator = torch.Generator().manual_seed(0)
    tokens, targets = torch.randint(CONFIG.vocab, (2, 4, CONFIG.positions), generator=generator)

    def step():
        loss = backward(tokens, targets)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def ours(apply):
    model = GPT(CONFIG)
    apply(model)

    def backward(tokens, targets):
        loss = vocab_parallel_loss(model(tokens), targets, CONFIG.vocab)
        loss.backward()
        sum_partial_gradients(model)
        return loss.item()

    return _training(model, backward)


def dtensor(sequence):
    """torchtitan's plan, with `loss_parallel`."""
    model, positions = GPT(CONFIG), torch.arange(CONFIG.positions)
    mesh = init_device_mesh("cpu", (RANKS,))
    parallelize_module(model, mesh, tensor_parallel_plan(CONFIG, sequence))

    def backward(tokens, targets):
        with loss_parallel():
            loss = F.cross_entropy(
                model(tokens, positions).flatten(0, 1), targets.flatten(), reduction="sum"
            )
            loss.backward()
        return loss.to_local().item()

    return _training(model, backward)


def attention(core, length):
    inputs = [torch.randn(1, length, 8, 64).transpose(1, 2).requires_grad_() for _ in "qkv"]

    def step():
        out = core(*inputs)
        torch.autograd.grad(out, inputs, out.detach())

    return step


def experts(parallel):
    torch.manual_seed(0)
    layer = MoE(Config(256, 256, 1, 512, 8, experts=8))
    if parallel:
        apply_expert_parallel(layer)
    x = torch.randn(8, 256, 512)
    x = (x.chunk(RANKS)[dist.get_rank()].clone() if parallel else x).requires_grad_()

    def step():
        out = layer(x)
        torch.autograd.grad(out, [x, *layer.parameters()], out.detach())

    return step


ALONE = "one device ÷ 2"  # both ranks run the whole job at once, so the cores are equally busy
CONTESTS = {
    "Tensor": {"DTensor": partial(dtensor, False), "ours": partial(ours, apply_tensor_parallel)},
    "Sequence": {"DTensor": partial(dtensor, True), "ours": partial(ours, apply_sequence_parallel)},
    "Attention": {
        ALONE: partial(attention, causal_attention, 4096),
        "ring": partial(attention, ring_attention, 4096 // RANKS),
        "Ulysses": partial(attention, ulysses_attention, 4096 // RANKS),
    },
    "Experts": {ALONE: partial(experts, False), "ours": partial(experts, True)},
}


def _time(contenders, rounds):
    torch.set_num_threads(1)
    steps = [build() for build in contenders.values()]
    losses = [(step(), step())[1] for step in steps]
    if losses[0] is not None:  # the second step's loss shows that both did the same work
        assert abs(losses[1] / losses[0] - 1) < 1e-4, losses
    seconds = torch.zeros(len(steps), rounds)
    for turn in range(rounds):
        for index, step in enumerate(steps):
            dist.barrier()
            start = time.perf_counter()
            step()
            seconds[index, turn] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return [statistics.median(row) for row in seconds.tolist()]


def _peak(build):
    before = live_bytes()
    step = build()
    step()
    with span("step"):
        step()
    return before


def peak_bytes(build):
    run = shardlab.launch(_peak, build, ranks=RANKS, backend="gloo")
    return max(s[-1].peak_memory - before for s, before in zip(run.trace.spans, run.results))


def main():
    print("| Strategy | Implementation | Step, ms | Ratio | Peak, MB per rank | Ratio |")
    print("|---|---|---:|---:|---:|---:|")
    for scheme, contenders in CONTESTS.items():
        rounds = ROUNDS if "DTensor" in contenders else ROUNDS // 2
        run = shardlab.launch(_time, contenders, rounds, ranks=RANKS, backend="gloo", referee=False)
        first = None
        for (name, build), seconds in zip(contenders.items(), run.results[0]):
            share = RANKS if name == ALONE else 1
            ms, mb = 1e3 * seconds / share, peak_bytes(build) / 1e6 / share
            first = first or (ms, mb)
            ratios = f"{ms:.0f} | {ms / first[0]:.2f} | {mb:.1f} | {mb / first[1]:.2f}"
            print(f"| {scheme} | {name} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
