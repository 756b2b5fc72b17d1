"""The plain version at the top of each strategy's file matches the single-device baseline."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from shardlab.model import MoE, token_loss
from shardlab.parallel.data import sum_gradients
from shardlab.parallel.expert import plain_expert_parallel_moe
from shardlab.parallel.muon import orthogonalize, orthogonalize_everywhere
from shardlab.parallel.partition import cut
from shardlab.parallel.pipeline import gpipe_step, one_f_one_b_step
from shardlab.parallel.ring import PlainRingAttention, zigzag
from shardlab.parallel.sequence import plain_sequence_parallel_mlp
from shardlab.parallel.tensor import plain_tensor_parallel_mlp
from shardlab.parallel.zero import plain_zero1_step
from shardlab.parallel.zero3 import ShardedLayer
from shardlab.trace import live_bytes
from tests.parallel.sliced import DENSE, batch, lively
from tests.support import refereed

RANKS, STEPS = 3, 3
UNTIED = replace(DENSE, tied=False)


def random(seed, *shape):
    """The same values on every rank."""
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def local(tensor, dim=0):
    return tensor.detach().chunk(RANKS, dim)[dist.get_rank()].clone()


def sgd(params):
    return torch.optim.SGD(params, 1e-3, momentum=0.9)


def test_data_parallelism_and_zero1_match_over_several_steps():
    config = replace(DENSE, vocab=54, inner=36)  # the ranks divide every dimension 0

    def train():
        full, summed, sharded = (lively(config) for _ in range(3))
        shard_of = {param: nn.Parameter(local(param)) for param in sharded.parameters()}
        optimizers = sgd(full.parameters()), sgd(summed.parameters()), sgd(shard_of.values())
        for step in range(STEPS):
            tokens, targets = batch(step, config, RANKS)
            token_loss(full(tokens), targets).backward()
            for model in summed, sharded:
                token_loss(model(local(tokens)), local(targets)).backward()
            sum_gradients(summed)
            plain_zero1_step(shard_of, optimizers[2])
            for optimizer in optimizers[:2]:
                optimizer.step()
                optimizer.zero_grad()
        for model in summed, sharded:
            assert_close(model.state_dict(), full.state_dict())

    refereed(train, ranks=RANKS)


def test_zero3_matches_over_several_steps_with_microbatches_and_padding():
    def train():
        full, model = lively(UNTIED), lively(UNTIED)
        layers = [ShardedLayer(layer) for layer in (model.embed, *model.blocks, model.head)]
        assert any(layer.padding for layer in layers)
        optimizers = sgd(full.parameters()), sgd([layer.shard for layer in layers])
        for step in range(STEPS):
            for microbatch in range(2):
                tokens, targets = batch(2 * step + microbatch, UNTIED, RANKS)
                expected = token_loss(full(tokens), targets)
                loss = token_loss(model(local(tokens)), local(targets))
                expected.backward()
                loss.backward()
                dist.all_reduce(loss.detach())
                assert_close(loss, expected)
            for layer, original in zip(layers, (full.embed, *full.blocks, full.head)):
                grads = layer.flatten([param.grad for param in original.parameters()])
                assert_close(layer.shard.grad, local(grads))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            assert_close(model(tokens), full(tokens))
        assert all(param.numel() == 0 for param in model.parameters())

    refereed(train, ranks=RANKS)


def test_zero3_allows_an_in_place_change_of_the_output_and_reports_an_unused_parameter():
    def step():
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)), torch.randn(2, 3, 4)
        (expected,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
        model[0].unused = nn.Parameter(torch.ones(1))
        ShardedLayer(model[0])
        model(x).sum().backward()
        assert_close(x.grad, expected)
        with pytest.raises(RuntimeError, match="no gradient"):
            model(x)

    refereed(step, ranks=2)


def test_zero3_holds_one_full_layer_and_sends_the_model_three_times():
    layer_bytes, count = 4 * 96 * 96, 6

    def step():
        model = nn.Sequential(*(nn.Linear(96, 96, bias=False) for _ in range(count)))
        held = []
        for layer in model:
            ShardedLayer(layer)
            layer.register_forward_pre_hook(lambda *_: held.append(live_bytes()))
        at_rest = live_bytes()
        model(torch.ones(1, 96)).sum().backward()
        return at_rest, max(held), live_bytes()

    run = refereed(step, ranks=RANKS)
    shards = count * layer_bytes / RANKS
    for measured in run.results:
        assert measured == pytest.approx((shards, shards + layer_bytes, 2 * shards), rel=0.04)
    assert run.trace.bytes_sent == [3 * count * layer_bytes * (RANKS - 1) // RANKS] * RANKS


def test_gpipe_and_1f1b_match_and_1f1b_keeps_fewer_microbatches():
    def steps():
        most_in_flight = {}
        for run_step in gpipe_step, one_f_one_b_step:
            full, stage = lively(UNTIED), cut(lively(UNTIED), [1, 1, 1])[dist.get_rank()]
            optimizers, changes = (sgd(full.parameters()), sgd(stage.parameters())), []
            stage.register_forward_hook(lambda *_, changes=changes: changes.append(1))
            next(stage.parameters()).register_hook(lambda _, changes=changes: changes.append(-1))
            for m in 1, 2, 3, 5:  # fewer than the stages, as many, and more
                tokens, targets = batch(m, UNTIED, 7)
                token_loss(full(tokens), targets).backward()
                labels = targets.tensor_split(m)
                loss_fn = lambda y, i, labels=labels: token_loss(y, labels[i])  # noqa: E731
                run_step(stage, tokens.tensor_split(m), loss_fn, (24, 24))
                for name, param in stage.named_parameters():
                    assert_close(param.grad, full.get_parameter(name).grad)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            most_in_flight[run_step] = torch.tensor(changes).cumsum(0).max().item()
        return most_in_flight[gpipe_step], most_in_flight[one_f_one_b_step]

    assert refereed(steps, ranks=RANKS).results == [(5, 3), (5, 2), (5, 1)]


@pytest.mark.parametrize("sequence", [False, True], ids=["tensor", "sequence"])
def test_the_sharded_mlp_matches_and_sends_two_all_reduces(sequence):
    def train():
        up, down = (random(1, 9, 4).requires_grad_(), random(2, 4, 9).requires_grad_())
        own_up, own_down = local(up).requires_grad_(), local(down, 1).requires_grad_()
        norm = nn.LayerNorm(4).double()
        own_norm = copy.deepcopy(norm)
        own = (lambda t: local(t, 1)) if sequence else torch.Tensor.detach
        optimizer = sgd([up, down, own_up, own_down])
        for step in range(STEPS):
            x, grad = random(3 + step, 2, 2, 6, 4)
            own_x = own(x).requires_grad_()
            expected = F.linear(F.gelu(F.linear(norm(x.requires_grad_()), up)), down) + x
            if sequence:
                y = plain_sequence_parallel_mlp(own_x, own_norm, own_up, own_down)
            else:
                y = plain_tensor_parallel_mlp(own_norm(own_x), own_up, own_down) + own_x
            expected.backward(grad)
            y.backward(own(grad))
            assert_close((y, own_x.grad), (own(expected), own(x.grad)))
            assert_close((own_up.grad, own_down.grad), (local(up.grad), local(down.grad, 1)))
            optimizer.step()
            optimizer.zero_grad()
        return own_norm.weight.grad, norm.weight.grad

    run = refereed(train, ranks=RANKS)
    found, expected = zip(*run.results)
    assert_close(sum(found) if sequence else found[0], expected[0])
    all_reduce = 2 * (2 * 6 * 4 * 8) * (RANKS - 1) // RANKS
    assert run.trace.bytes_sent == [STEPS * 2 * all_reduce] * RANKS


@pytest.mark.parametrize("ranks", [1, RANKS])
def test_ring_attention_matches_for_any_split_of_the_tokens(ranks):
    def attend():
        shuffled = torch.randperm(12, generator=torch.Generator().manual_seed(0))
        for seed, positions in enumerate([zigzag(12, ranks), torch.arange(12), shuffled]):
            positions = positions.view(ranks, -1)
            own = positions[dist.get_rank()]
            qkv, grad = 3 * random(seed, 3, 2, 2, 12, 4), random(9, 2, 2, 12, 4)
            shards = qkv[..., own, :].requires_grad_()
            expected = F.scaled_dot_product_attention(*qkv.requires_grad_(), is_causal=True)
            out = PlainRingAttention.apply(*shards, positions, None)
            expected.backward(grad)
            out.backward(grad[:, :, own])
            assert_close((out, shards.grad), (expected[:, :, own], qkv.grad[..., own, :]))

    # k and v make p - 1 passes in each direction, and their gradients make p.
    passes = 2 * (2 * (ranks - 1) + ranks) if ranks > 1 else 0
    block_bytes = 2 * 2 * (12 // ranks) * 4 * 8
    assert refereed(attend, ranks=ranks).trace.bytes_sent == [3 * passes * block_bytes] * ranks


def test_expert_parallelism_matches_even_when_an_expert_gets_no_token():
    def train():
        torch.manual_seed(0)
        rank, moe = dist.get_rank(), MoE(replace(DENSE, experts=RANKS)).double()
        router = copy.deepcopy(moe.router)
        stacks = moe.experts.up_weight, moe.experts.down_weight
        up, down = (local(stack)[0].requires_grad_() for stack in stacks)
        optimizer = sgd([*moe.parameters(), router.weight, up, down])

        def expert(x):
            return F.linear(F.gelu(F.linear(x, up), approximate="tanh"), down)

        for step in range(STEPS):
            x, grad = random(step, 2, RANKS, 5, 24)
            x = x[:1, :1].expand_as(x).clone() if step == 0 else x  # all choose the same experts
            own_x = x[rank].clone().requires_grad_()
            expected = moe(x.requires_grad_())
            y = plain_expert_parallel_moe(own_x, *router(own_x).softmax(-1).topk(2), expert)
            expected.backward(grad)
            y.backward(grad[rank])
            sum_gradients(router)
            assert_close((y, own_x.grad), (expected[rank], x.grad[rank]))
            assert_close(router.weight.grad, moe.router.weight.grad)
            assert_close([up.grad, down.grad], [stack.grad[rank] for stack in stacks])
            optimizer.step()
            optimizer.zero_grad()

    refereed(train, ranks=RANKS)


def test_muon_orthogonalizes_the_full_matrix_and_not_each_shard():
    def orthogonalized():
        matrix = random(0, 6, 10)
        assert_close(
            orthogonalize_everywhere(local(matrix)), expected := local(orthogonalize(matrix))
        )
        assert (orthogonalize(local(matrix)) - expected).norm() > 0.3 * expected.norm()

    refereed(orthogonalized, ranks=RANKS)
