import weakref

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from shardlab.errors import InputError
from shardlab.model import GPT, Block, Config, causal_attention
from shardlab.parallel.context import (
    apply_context_parallel,
    cut_batch,
    ring_attention,
    ulysses_attention,
    zigzag,
)
from shardlab.parallel.engine import block_attention, ring
from shardlab.trace import span
from tests.parallel.sliced import DENSE, SPARSE, worst_error
from tests.support import refereed


@pytest.mark.quick_cases("2")
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_losses_and_gradients_are_those_of_one_process(ranks):
    def errors():
        return [
            worst_error(DENSE, cp=ranks),
            worst_error(DENSE, cp=ranks, method="ulysses"),
            worst_error(SPARSE, cp=ranks, recompute=True),
        ]

    assert all(error < 1e-9 for found in refereed(errors, ranks=ranks).results for error in found)


@pytest.mark.extended
@pytest.mark.parametrize(
    "layout",
    [
        {"cp": 2, "tp": 2},
        {"cp": 2, "tp": 2, "sp": True, "method": "ulysses"},
        {"ep": 2, "tp": 2},
        {"ep": 2, "cp": 2, "tp": 2, "sp": True},
    ],
    ids=str,
)
def test_the_schemes_compose(layout):
    ranks = layout.get("ep", 1) * layout.get("cp", 1) * layout["tp"]
    run = refereed(lambda: worst_error(SPARSE, **layout), ranks=ranks)
    assert all(error < 1e-9 for error in run.results)


def _relative_error(attention, dtype, scale):
    generator = torch.Generator().manual_seed(0)
    *whole, grad = torch.randn(4, 2, 3, 24, 8, generator=generator).to(dtype)
    whole = [(t * factor).requires_grad_() for t, factor in zip(whole, (scale, scale, 1))]
    exact = causal_attention(*(t.double() for t in whole))
    expected = exact, *torch.autograd.grad(exact, whole, grad.double())
    own = zigzag(24, dist.get_world_size())[dist.get_rank()]
    shards = [t.detach()[:, :, own].requires_grad_() for t in whole]
    out = attention(*shards)
    found = out, *torch.autograd.grad(out, shards, grad[:, :, own])
    assert all(t.dtype == dtype for t in found)
    errors = [(a - b[:, :, own]).norm() / b.norm() for a, b in zip(found, expected)]
    return torch.stack([error.double() for error in errors]).max().item()


@pytest.mark.parametrize("ranks", [1, 3])
def test_large_scores_and_bfloat16_are_safe_with_the_fused_kernel_and_without(ranks):
    def errors():
        found = [_relative_error(ulysses_attention, torch.float64, 30) < 1e-9]
        for kernel in ("cpu", "plain"):
            block_attention.kernel_for = lambda *_, kernel=kernel: kernel
            found.append(_relative_error(ring_attention, torch.float64, 30) < 1e-9)
            found.append(_relative_error(ring_attention, torch.bfloat16, 1) < 0.01)
        return found

    assert refereed(errors, ranks=ranks).results == [[True] * 5] * ranks


def test_the_gpu_kernel_accepts_our_arguments(monkeypatch):
    """On meta tensors, which checks the operators' signatures and shapes but no values."""
    monkeypatch.setattr(block_attention, "kernel_for", lambda *_: "flash")
    q, k = (torch.empty(2, 3, n, 8, dtype=torch.bfloat16, device="meta") for n in (6, 12))
    out, lse = block_attention.attend(q, k, k, False)
    grads = block_attention.attend_backward(out, q, k, k, out, lse, False)
    assert [t.shape for t in (lse, *grads)] == [q.shape[:3], q.shape, k.shape, k.shape]


class _KeyBlocks(TorchDispatchMode):
    """Counts the live buffers that have carried keys. Their gradients travel in float32."""

    def __init__(self):
        super().__init__()
        self.live, self.most = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d" and args[0][0].dtype == torch.bfloat16:
            self.live.add(args[0][0].untyped_storage())
            self.most = max(self.most, len(self.live))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("ranks", [4, 6])
def test_a_rank_holds_at_most_three_key_blocks(ranks):
    def most_blocks():
        q, k, v = (
            torch.randn(1, 8, 2, 4).bfloat16().requires_grad_().transpose(1, 2) for _ in "qkv"
        )
        with _KeyBlocks() as blocks:
            ring_attention(q, k, v).sum().backward()
        return blocks.most / 2  # keys and values travel apart

    assert refereed(most_blocks, ranks=ranks).results == [3] * ranks


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_work_is_equal_messages_fly_during_it_and_bytes_follow_the_formulas(ranks):
    def measure():
        pairs = []

        def counted(q, k, v, causal, mask):
            pairs.append(q.size(2) * (k.size(2) + 1) // 2 if causal else q.size(2) * k.size(2))
            with span("attend"):
                return block_attention.attend(q, k, v, causal)

        ring.attend = counted
        q, k, v = torch.randn(3, 1, 12, 8, 4, requires_grad=True)
        for attention in (ring_attention, ulysses_attention):
            with span(attention.__name__):
                attention(q, k, v).sum().backward()
        return pairs

    run = refereed(measure, ranks=ranks)
    length, shard = 8 * ranks, 12 * 8 * 4 * 4
    assert run.results == [[36] + [32] * (ranks - 1)] * ranks
    assert sum(map(sum, run.results)) == length * (length + 1) // 2
    assert run.trace.within("ring_attention").bytes_sent == [6 * (ranks - 1) * shard] * ranks
    sent = run.trace.within("ulysses_attention").bytes_sent
    assert sent == [8 * (ranks - 1) * shard // ranks] * ranks
    for calls, spans in zip(run.trace.calls, run.trace.spans):
        receives = [call for call in calls if call.kind == "recv"][::2]
        attends = [s for s in spans if s.name == "attend"][:-1]
        assert all(r.start <= s.start and s.end <= r.end for r, s in zip(receives, attends))


@pytest.mark.extended
def test_memory_stays_flat_when_sequence_and_ranks_grow_together():
    def one_block():
        block = Block(Config(256, 64, 1, 48, 4))
        apply_context_parallel(block)
        block(torch.randn(1, 512, 48, requires_grad=True)).sum().backward()

    peaks = [max(refereed(one_block, ranks=ranks).trace.peak_memory) for ranks in (2, 4, 6)]
    assert peaks[1] == peaks[2] and peaks[1] < 1.1 * peaks[0]


def test_bad_input_is_refused_with_what_would_work():
    def refusals():
        tokens = torch.zeros(1, 20).long()
        with pytest.raises(InputError, match="multiple of 6, such as 18 or 24"):
            cut_batch(tokens, tokens)
        with pytest.raises(InputError, match="3 ranks cannot share 4 heads; use one of 1, 2, 4"):
            ulysses_attention(*torch.zeros(3, 1, 4, 2, 8))
        with pytest.raises(InputError, match="multiple of 6"):
            ring_attention(*torch.zeros(3, 1, 4, 3, 8))
        model = GPT(DENSE)
        with pytest.raises(InputError, match="use ring or ulysses"):
            apply_context_parallel(model, method="tree")
        apply_context_parallel(model)
        with pytest.raises(InputError, match="positions from cut_batch"):
            model(tokens)

    assert refereed(refusals, ranks=3).trace.bytes_sent == [0] * 3


def test_backward_in_laps_has_the_same_gradients_and_bytes_in_less_memory():
    def measure():
        generator = torch.Generator().manual_seed(dist.get_rank())
        q, k, v = (
            torch.randn(1, 64, heads, 32, generator=generator).transpose(1, 2).requires_grad_()
            for heads in (8, 8, 8)
        )
        grads = []
        for name, ring.LAP_BYTES in ("one lap", 2**30), ("four laps", 1):
            out = ring_attention(q, k, v)
            with span(name):
                grads.append(torch.autograd.grad(out, (q, k, v), out.detach()))
        torch.testing.assert_close(*grads)
        return q.nbytes

    run = refereed(measure, ranks=3)
    one, four = (run.trace.within(name) for name in ("one lap", "four laps"))
    assert one.bytes_sent == four.bytes_sent
    for (one, four), unit in zip(run.trace.spans, run.results):
        # The three gradients, and a quarter of all that one lap holds.
        assert (
            four.peak_memory - four.memory_before
            <= 3 * unit + (one.peak_memory - one.memory_before) / 4
        )


def test_under_gqa_the_ring_sends_only_the_key_heads():
    def send():
        ring.LAP_BYTES = 1
        q, k, v = (torch.randn(1, heads, 8, 4, requires_grad=True) for heads in (8, 2, 2))
        ring_attention(q, k, v).sum().backward()
        return k.nbytes

    run = refereed(send, ranks=3)
    assert run.trace.bytes_sent == [6 * 2 * keys for keys in run.results]


@pytest.mark.quick_cases("plain-False")
@pytest.mark.parametrize(
    ("kernel", "has_documents"), [("plain", False), ("plain", True), ("cpu", True)]
)
def test_without_flash_attention_the_ring_works_in_tiles(kernel, has_documents):
    def work():
        block_attention.kernel_for, block_attention.TILE_SCORES = lambda *_: kernel, 3000
        torch.manual_seed(0)
        whole = [torch.randn(1, heads, 1024, 2, requires_grad=True) for heads in (2, 1, 1)]
        documents = (torch.arange(1024) // 300)[None] if has_documents else None
        expected = causal_attention(*whole, documents)
        own = zigzag(1024, 2)[dist.get_rank()]
        with span("ring"):
            out = ring_attention(*(t[:, :, own] for t in whole), documents=documents)
            found = torch.autograd.grad(out.square().sum(), whole)
        torch.testing.assert_close(out, expected[:, :, own])
        for a, b in zip(found, torch.autograd.grad(expected.square().sum(), whole)):
            torch.testing.assert_close(a[:, :, own], b[:, :, own], atol=1e-4, rtol=1e-4)

    (ring_span,) = refereed(work, ranks=2).trace.spans[0]
    assert ring_span.peak_memory - ring_span.memory_before < 512 * 512  # a byte for each pair
