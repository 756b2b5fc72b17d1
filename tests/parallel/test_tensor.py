from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import shardlab
from shardlab.errors import InputError
from shardlab.model import GPT, IGNORE, Block, Config, seeded, token_loss
from shardlab.parallel.shards import fill
from shardlab.parallel.tensor import apply_tensor_parallel, vocab_parallel_loss
from shardlab.trace import span
from tests.parallel.sliced import DENSE, SPARSE, worst_error
from tests.support import refereed


@pytest.mark.quick_cases("2")
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_losses_and_gradients_are_those_of_one_process(ranks):
    def errors():
        return [worst_error(c, tp=ranks) for c in (DENSE, replace(DENSE, tied=False), SPARSE)]

    assert all(error < 1e-9 for found in refereed(errors, ranks=ranks).results for error in found)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_block_makes_four_all_reduces_of_its_input_and_holds_its_share(ranks):
    def one_block():
        block = Block(Config(256, 32, 1, 96, 12))
        whole = sum(p.numel() for p in block.parameters())
        apply_tensor_parallel(block)
        block(torch.randn(2, 32, 96, requires_grad=True)).sum().backward()
        return sum(p.numel() for p in block.parameters()), whole

    run = refereed(one_block, ranks=ranks)
    for calls, (held, whole) in zip(run.trace.calls, run.results):
        assert [(call.kind, call.numel) for call in calls] == [("all_reduce", 2 * 32 * 96)] * 4
        assert held == (whole - 6 * 96) // ranks + 6 * 96  # two norms and two row biases are whole
    assert run.trace.bytes_sent == [4 * 2 * (ranks - 1) * 2 * 32 * 96 * 4 // ranks] * ranks


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_full_logits_of_gpt2s_vocabulary_never_exist(ranks):
    config = Config(vocab=50257, positions=64, layers=1, width=12, heads=12)
    tokens = torch.randint(50257, (1, 64), generator=torch.Generator().manual_seed(0))
    tokens[0, :2] = torch.tensor([0, 50256])

    def step():
        with torch.device("meta"):
            model = GPT(config)
        apply_tensor_parallel(model)
        fill(model, seeded(config), torch.device("cpu"))
        with span("step"):
            loss = vocab_parallel_loss(model(tokens), tokens, config.vocab)
            loss.backward()
        return loss.item()

    run = refereed(step, ranks=ranks)
    assert run.results == pytest.approx([token_loss(GPT(config)(tokens), tokens).item()] * ranks)
    own_logits = 64 * -(-50257 // ranks) * 4
    for (step_span,), calls in zip(run.trace.spans, run.trace.calls):
        # A shard of the logits and a shard of their exponentials, where one process has 3 wholes.
        assert step_span.peak_memory - step_span.memory_before < 2.05 * own_logits
        assert max(call.numel for call in calls) == 64 * 12


def test_the_loss_survives_huge_logits_padding_and_bfloat16():
    generator = torch.Generator().manual_seed(0)
    logits = 3000 * torch.randn(2, 5, 10, generator=generator)
    targets = torch.tensor([[0, 3, 4, 9, IGNORE], [IGNORE] * 5])

    def compare():
        for dtype in (torch.float32, torch.bfloat16):
            whole = logits.to(dtype).clone().requires_grad_()
            own = whole.detach().chunk(3, -1)[dist.get_rank()].clone().requires_grad_()
            loss, expected = vocab_parallel_loss(own, targets, 10), token_loss(whole, targets)
            (0.5 * loss + 0.5 * expected).backward()
            torch.testing.assert_close(loss, expected)
            torch.testing.assert_close(own.grad, whole.grad.chunk(3, -1)[dist.get_rank()])
        return loss.dtype

    assert refereed(compare, ranks=3).results == [torch.float32] * 3


def test_bad_input_is_refused_with_what_would_work():
    def refusals():
        with pytest.raises(InputError, match="3 ranks cannot share 4 heads; use one of 1, 2, 4 "):
            apply_tensor_parallel(GPT(replace(DENSE, heads=4)))
        with pytest.raises(InputError, match="vocabulary of 4 .* pad it to 6"):
            apply_tensor_parallel(GPT(replace(DENSE, vocab=4)))
        torch.manual_seed(dist.get_rank())
        with pytest.raises(InputError, match="one seed"):
            apply_tensor_parallel(GPT(replace(DENSE, dropout=0.1)))
        model = GPT(DENSE)
        apply_tensor_parallel(model)
        with pytest.raises(InputError, match="already sharded"):
            apply_tensor_parallel(model)
        with pytest.raises(InputError, match="53 columns"):
            vocab_parallel_loss(torch.zeros(1, 2, 53), torch.zeros(1, 2).long(), 53)
        with pytest.raises(RuntimeError, match="outside the vocabulary of 53"):
            model(torch.tensor([[1, 53]]))
        return model.head.out.weight is model.embed.tokens.weight

    assert shardlab.launch(refusals, ranks=3, backend="gloo").results == [True] * 3
