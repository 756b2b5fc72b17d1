from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from shardlab.errors import InputError
from shardlab.model import MoE
from shardlab.parallel.expert import apply_expert_parallel
from shardlab.parallel.shards import piece_of
from tests.parallel.sliced import SPARSE, lively, worst_error
from tests.support import refereed


@pytest.mark.quick_cases("2")
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_losses_and_gradients_are_those_of_one_process(ranks):
    def errors():
        return [worst_error(replace(SPARSE, top_k=k), ep=ranks) for k in (1, 2, 3)]

    assert all(error < 1e-9 for found in refereed(errors, ranks=ranks).results for error in found)


def _crowded():
    """A layer that sends every positive token to experts 0 and 1, which rank 0 holds."""
    layer = lively(SPARSE).blocks[0].mlp
    layer.router.weight.detach()[:2] += 1
    return layer


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_rank_may_send_no_token_or_receive_none(ranks):
    def compare():
        whole, layer = _crowded(), _crowded()
        apply_expert_parallel(layer)
        generator = torch.Generator().manual_seed(0)
        batches = [torch.rand(n, 5, 24, generator=generator).double() for n in (2, 0, 1, 3)[:ranks]]
        inputs, own = torch.cat(batches).requires_grad_(), batches[dist.get_rank()].requires_grad_()
        expected, out = whole(inputs), layer(own)
        (expected.square().sum() + out.square().sum()).backward()
        sizes = [len(batch) for batch in batches]
        torch.testing.assert_close(out, expected.split(sizes)[dist.get_rank()])
        torch.testing.assert_close(own.grad, inputs.grad.split(sizes)[dist.get_rank()])
        dist.all_reduce(layer.router.weight.grad)
        for name, param in layer.named_parameters():
            torch.testing.assert_close(param.grad, piece_of(whole.get_parameter(name).grad, param))
        return layer.experts.up_weight.grad.flatten(1).any(1).tolist()

    used = sum(refereed(compare, ranks=ranks).results, [])
    assert used == [True, True] + [False] * 10


def test_capacity_keeps_the_earliest_tokens_and_bounds_the_messages():
    def drop():
        whole, layer = _crowded(), _crowded()
        apply_expert_parallel(layer, capacity=1.25)
        x = torch.rand(1, 24, 24, dtype=torch.float64, requires_grad=True)
        out = layer(x)
        out.sum().backward()
        torch.testing.assert_close(out[:, :5], whole(x)[:, :5])  # 1.25 × 48 slots / 12 experts
        return out[:, 5:].any().item(), x.grad[:, 5:].any().item()

    run = refereed(drop, ranks=2)
    assert run.results == [(False, False)] * 2
    assert run.trace.bytes_sent[1] == 2 * (2 * 5) * 24 * 8 + 6 * 8


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_rank_holds_its_share_and_sends_each_travelling_row_four_times(ranks):
    def count():
        layer = lively(SPARSE).blocks[0].mlp
        apply_expert_parallel(layer)
        torch.manual_seed(dist.get_rank())
        x = torch.randn(2, 30, 24, dtype=torch.float64, requires_grad=True)
        layer(x).sum().backward()
        travelling = (layer.route(x)[1] // (12 // ranks) != dist.get_rank()).sum().item()
        return travelling, sum(p.untyped_storage().nbytes() for p in layer.experts.parameters())

    run = refereed(count, ranks=ranks)
    travelling, held = zip(*run.results)
    counts = (ranks - 1) * 12 * 8
    assert sum(run.trace.bytes_sent) == 4 * sum(travelling) * 24 * 8 + counts
    assert set(held) == {sum(8 * p.numel() for p in MoE(SPARSE).experts.parameters()) // ranks}


def test_bad_input_is_refused_with_what_would_work():
    def refusals():
        with pytest.raises(InputError, match="cannot share 9 experts; use one of 1, 3, 9 ranks"):
            apply_expert_parallel(MoE(replace(SPARSE, experts=9)))
        with pytest.raises(InputError, match="None for no limit"):
            apply_expert_parallel(MoE(SPARSE), capacity=0)

    assert refereed(refusals, ranks=2).trace.bytes_sent == [0, 0]
