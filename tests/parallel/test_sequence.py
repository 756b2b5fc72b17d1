from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from shardlab.errors import InputError
from shardlab.model import GPT, Block, Config
from shardlab.parallel.sequence import apply_sequence_parallel
from shardlab.parallel.tensor import apply_tensor_parallel
from shardlab.trace import live_bytes, span
from tests.parallel.sliced import DENSE, SPARSE, worst_error
from tests.support import refereed


@pytest.mark.quick_cases("2")
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_losses_and_gradients_are_those_of_one_process(ranks):
    def errors():
        return [
            worst_error(DENSE, tp=ranks, sp=True),
            worst_error(replace(DENSE, tied=False), tp=ranks, sp=True, recompute=True),
            worst_error(SPARSE, tp=ranks, sp=True),
        ]

    assert all(error < 1e-9 for found in refereed(errors, ranks=ranks).results for error in found)


def _saved_bytes(name, apply, length):
    block = Block(Config(256, 96, 1, 96, 12))
    apply(block)
    with span(name):
        before = live_bytes()
        out = block(torch.randn(2, length, 96, requires_grad=True))
        saved = live_bytes() - before - out.nbytes
        out.sum().backward()
    return saved


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_block_saves_its_share_for_a_quarter_more_bytes_than_tensor_parallelism(ranks):
    def measure():
        return (
            _saved_bytes("whole", lambda block: None, 96),
            _saved_bytes("tp", apply_tensor_parallel, 96),
            _saved_bytes("sp", apply_sequence_parallel, 96 // ranks),
        )

    run = refereed(measure, ranks=ranks)
    unit = 2 * 96 * 96 * 4
    for whole, tp, sp in run.results:
        assert whole == pytest.approx(16 * unit, rel=0.02)
        assert tp == pytest.approx((4 + 12 / ranks) * unit, rel=0.02)
        assert sp == pytest.approx(whole / ranks, rel=0.01)
    tp, sp = (run.trace.within(name).bytes_sent for name in ("tp", "sp"))
    assert sp == [1.25 * sent for sent in tp] and tp[0] > 0


def test_shards_draw_different_dropout_masks_and_recomputation_draws_them_again():
    def masks():
        torch.manual_seed(0)
        block = Block(replace(DENSE, dropout=0.5))
        apply_sequence_parallel(block)
        x = torch.randn(1, 8, 24, requires_grad=True)
        grads = []
        for forward in (block, lambda x: checkpoint(block, x, use_reentrant=False)):
            torch.manual_seed(1)
            grads += torch.autograd.grad(forward(x).square().sum(), x)
        torch.testing.assert_close(*grads)
        ones = torch.ones(4000)
        return block.dropout(ones), block.dropout(ones), block.eval().dropout(ones)

    (first, second, evaluated), (other, *_) = refereed(masks, ranks=2).results
    assert (first == other).float().mean() == pytest.approx(0.5, abs=0.05)
    assert (first == second).float().mean() == pytest.approx(0.5, abs=0.05)
    assert first.mean() == pytest.approx(1, abs=0.1) and evaluated.eq(1).all()


def test_autocast_and_frozen_weights_work():
    def compare():
        whole, model = GPT(DENSE), GPT(DENSE)
        apply_sequence_parallel(model)
        model.blocks[0].attention.k.weight.requires_grad_(False)
        tokens = torch.arange(16).view(2, 8)
        for either in (whole, model):
            with torch.autocast("cpu", torch.bfloat16):
                logits = either(tokens)
            logits.float().square().sum().backward()
        expected = whole.blocks[0].mlp.up.weight.grad.chunk(2)[dist.get_rank()]
        error = (model.blocks[0].mlp.up.weight.grad - expected).norm() / expected.norm()
        return error.item() < 0.05, model.blocks[0].attention.k.weight.grad

    assert refereed(compare, ranks=2).results == [(True, None)] * 2


def test_a_length_that_does_not_divide_is_refused_with_the_nearest_that_do():
    def refuse():
        model = GPT(DENSE)
        apply_sequence_parallel(model)
        with pytest.raises(InputError) as refusal:
            model(torch.zeros(1, 10).long())
        return str(refusal.value)

    assert refereed(refuse, ranks=3).results[0].endswith("such as 9 or 12")
