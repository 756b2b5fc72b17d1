"""The planner's counts of kernels, against what torch really dispatches."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from shardlab.hardware import Cluster, Software
from shardlab.hardware.software import PROFILES
from shardlab.model import Config, token_loss
from shardlab.model.gpt import Block, Head
from shardlab.planner import Job, estimate, kernels
from shardlab.planner.models import MODELS
from shardlab.planner.workload import Workload
from shardlab.train import Layout

BATCH, SEQ = 8, 64
GPT2 = Config(vocab=512, positions=SEQ, layers=1, width=64, heads=4, tied=False)
# With LayerNorm, since RMSNorm is one kernel only on a GPU.
LLAMA = replace(GPT2, rope_base=1e4, mlp="swiglu", key_heads=2, qkv_bias=False, bias=False)


class Counted(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = self.product_flops = self.bytes_moved = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        if operator.is_view or name in ("_unsafe_view", "empty"):
            return result
        self.kernels += 1
        if name in ("mm", "addmm"):
            self.product_flops += 2 * args[-2].numel() * args[-1].size(1)
        elif "attention" not in name:
            tensors = [each for each in tree_leaves((args, result)) if torch.is_tensor(each)]
            self.bytes_moved += sum(each.nbytes for each in tensors)
        return result


def counted(forward, config):
    x = torch.randn(BATCH, SEQ, config.width, requires_grad=True)
    with Counted() as going:
        y = forward(x)
    grad = torch.ones_like(y)
    with Counted() as returning:
        y.backward(grad)
    return going, returning


def job_of(config):
    return Job(config, Cluster.of("a100", 1), BATCH, SEQ, "fp32")


def forward_and_backward(layer):
    backward = kernels.KernelCosts(layer.F.account)
    backward.add(layer.I)
    backward.add(layer.W)
    return layer.F, backward


@pytest.mark.parametrize("config", [GPT2, LLAMA, replace(LLAMA, qk_norm=True, qkv_bias=True)])
def test_a_blocks_kernels_are_those_that_torch_runs(config):
    block = kernels.block(Workload(job_of(config), Layout(), 1).microbatch)
    ours = zip(forward_and_backward(block.total), forward_and_backward(block.attention))
    for real, (costs, attention) in zip(counted(Block(config), config), ours):
        assert costs.flops - attention.flops == real.product_flops
        assert costs.bytes_moved == pytest.approx(real.bytes_moved, rel=0.08)
        assert costs.kernels == pytest.approx(real.kernels, rel=0.05)


def test_the_heads_kernels_are_those_that_torch_runs():
    head, targets = Head(GPT2), torch.zeros(BATCH, SEQ, dtype=torch.long)
    going, returning = counted(lambda x: token_loss(head(x), targets), GPT2)
    forward, backward = forward_and_backward(
        kernels.head(Workload(job_of(GPT2), Layout(), 1).microbatch)
    )
    assert (forward.flops, backward.flops) == (going.product_flops, returning.product_flops)
    # nll_loss is given all the log-probabilities each way, and reads only the targets'.
    unread = 4 * BATCH * SEQ * GPT2.vocab
    assert forward.bytes_moved == pytest.approx(going.bytes_moved - unread, rel=0.02)
    assert backward.bytes_moved == pytest.approx(returning.bytes_moved - unread, rel=0.02)


@pytest.mark.slow
def test_recomputation_stops_before_the_last_product_as_torchs_does():
    block = Block(GPT2)
    going, plain = counted(block, GPT2)
    _, recomputing = counted(lambda x: checkpoint(block, x, use_reentrant=False), GPT2)
    job = job_of(GPT2)
    ours = kernels.block(Workload(job, Layout(), 1).microbatch)
    again = recomputing.product_flops - plain.product_flops
    assert again == going.product_flops - ours.output.F.flops
    seconds = estimate(job, Layout(recompute=True)).time.recompute
    assert seconds == pytest.approx(ours.total.F.seconds - ours.output.F.seconds)


def test_gpt2s_odd_vocabulary_slows_an_eager_step_but_not_megatron_which_pads_it():
    def slowdown(software):
        odd, padded = (
            estimate(Job(config, Cluster.of("h100", 1), 16, 1024, software=software), Layout())
            for config in (MODELS["gpt2"], replace(MODELS["gpt2"], vocab=50304))
        )
        return odd.seconds / padded.seconds

    assert slowdown(Software()) == pytest.approx(1.5, rel=0.1)  # as measured on an H100
    assert slowdown(PROFILES["megatron"]) == pytest.approx(1, rel=0.01)
