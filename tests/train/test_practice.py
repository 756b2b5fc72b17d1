"""Few key heads, packed documents, HSDP, kept weights and evaluation, against one plain process."""

from dataclasses import replace

import pytest
import torch

from shardlab.errors import InputError
from shardlab.model import IGNORE, Config, token_loss
from shardlab.parallel.context import apply_context_parallel, cut_batch
from shardlab.parallel.engine import block_attention, ring
from shardlab.parallel.shards import piece_of
from shardlab.trace import live_bytes, span
from shardlab.train import Layout, Trainer, checkpoint
from tests.architectures import LLAMA, Stranger
from tests.parallel import sliced
from tests.support import refereed
from tests.train.test_trainer import BATCH, CPU, DENSE, MOE, SEQ, assert_matches, batch, start

FEW_KEYS = replace(sliced.DENSE, **LLAMA | {"heads": 12, "key_heads": 4})


@pytest.mark.extended
@pytest.mark.parametrize("ranks", [3, pytest.param(6, marks=pytest.mark.slow)])
def test_ranks_that_do_not_divide_the_key_heads_match_one_process(ranks):
    def errors():
        layouts = {"tp": ranks}, {"tp": ranks, "sp": True}, {"cp": ranks, "method": "ulysses"}
        return [sliced.worst_error(FEW_KEYS, **layout) for layout in layouts]

    assert all(error < 1e-8 for found in refereed(errors, ranks=ranks).results for error in found)


@pytest.mark.extended
@pytest.mark.parametrize(
    "layout",
    [
        Layout(dp=4, zero=3, shard_size=2),
        Layout(dp=2, zero=1, shard_size=1),
        Layout(tp=2, sp=True, schedule="zb1p", microbatches=2, recompute=True),
        *(
            pytest.param(layout, marks=pytest.mark.slow)
            for layout in [
                Layout(dp=2, cp=2, zero=2, shard_size=2, keep_gathered=True, microbatches=2),
                Layout(dp=4, ep=2, zero=3, shard_size=2),
                Layout(dp=4, ep=4, zero=1, shard_size=2),
                Layout(pp=2, dp=4, zero=3, shard_size=2),
                Layout(dp=4, tp=2, sp=True, zero=2, shard_size=2),
                Layout(pp=2, dp=2, zero=3, keep_gathered=True, schedule="zbv", microbatches=4),
                Layout(dp=2, tp=2, zero=3, schedule="zb1p", microbatches=2),
            ]
        ),
    ],
    ids=str,
)
def test_hybrid_sharding_and_kept_weights_match_one_process(layout):
    assert_matches(layout, MOE)


# Every first dimension divides by 4, so no shard is padded.
EVEN = Config(vocab=64, positions=4, layers=8, width=64, heads=2, tied=False)


def measure(layout):
    before = live_bytes()
    trainer = Trainer(EVEN, layout, CPU, batch=3 * layout.dp, seq=4)
    tokens = torch.zeros(3, 4, dtype=torch.long)
    trainer.step(tokens, tokens, 1e-3)
    with span("step"):
        trainer.step(tokens, tokens, 1e-3)
    return before, trainer.state_bytes()


@pytest.mark.extended
@pytest.mark.parametrize(
    "zero, shard_size, keep, passes, state, peak",
    [
        # With shards over S of N = 4 ranks and m = 3 microbatches. In bytes a parameter.
        (3, 4, False, 9, 12 / 4, 16 / 4),
        (3, 2, False, 9, 12 / 2, 16 / 2),
        (3, 4, True, 2, 12 / 4, 8 + 12 / 4),
        (3, 2, True, 2, 12 / 2, 8 + 12 / 2),
        (2, 2, True, 2, 4 + 8 / 2, 8 + 8 / 2 + 4),  # and one bucket, which here is the whole model
    ],
)
def test_their_bytes_and_memory_follow_the_formulas(zero, shard_size, keep, passes, state, peak):
    layout = Layout(dp=4, zero=zero, shard_size=shard_size, keep_gathered=keep, microbatches=3)
    run = refereed(measure, layout, ranks=4)
    step, n, copies = run.trace.within("step"), EVEN.parameters, 4 // shard_size
    inside = passes * (shard_size - 1) / shard_size
    across = 2 * (copies - 1) / copies / shard_size
    assert step.bytes_sent == pytest.approx([4 * n * (inside + across)] * 4, rel=1e-3)
    for (before, held), highest in zip(run.results, step.peak_memory):
        assert held == pytest.approx(state * n, rel=2e-3)
        # Beyond that: a few of the 8 layers, whole or in messages; and under HSDP, one bucket.
        assert peak * 0.97 < (highest - before) / n < peak + 2.5


def documents_of(step):
    generator = torch.Generator().manual_seed(step)
    return (torch.rand(BATCH, SEQ, generator=generator) < 0.3).cumsum(1)


def each_alone(model, tokens, targets, documents):
    """The summed loss, with no mask: every document is given to the model by itself."""
    return sum(
        token_loss(model(row[numbers == n][None]), labels[numbers == n])
        for row, labels, numbers in zip(tokens, targets, documents)
        for n in numbers.unique()
    )


@pytest.mark.extended
@pytest.mark.parametrize(
    "layout",
    [
        Layout(cp=2, recompute=True),
        Layout(pp=2, schedule="zbv", microbatches=3),
        Layout(tp=2, sp=True),
        Layout(dp=2, zero=3, keep_gathered=True, microbatches=2),
        pytest.param(Layout(cp=4, zero=3), marks=pytest.mark.slow),
        pytest.param(Layout(pp=2, cp=2, tp=2, sp=True, microbatches=2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_packed_documents_train_and_evaluate_as_each_does_alone(layout):
    def compare():
        ring.LAP_BYTES = 1
        for config in DENSE, replace(DENSE, **LLAMA | {"key_heads": 2}):
            whole = start(config)
            options = {"weights": whole.get_parameter, "dtype": torch.float64}
            trainer = Trainer(config, layout, CPU, batch=BATCH, seq=SEQ, **options)
            for step in range(2):
                rows = *batch(step), documents_of(step)
                mine = [t[trainer.mesh.dp.rank() :: layout.dp] for t in rows]
                total, count = each_alone(whole, *rows), (rows[1] != IGNORE).sum().item()
                assert trainer.evaluate(*mine).tolist() == pytest.approx([total.item(), count])
                assert all(piece.grad is None for piece in trainer.shards.values())
                (total / count).backward()
                assert trainer.gradients(*mine[:2], 1, mine[2]) == pytest.approx(
                    total.item() / count
                )
                for name, piece in trainer.shards.items():
                    torch.testing.assert_close(
                        piece.grad, piece_of(whole.get_parameter(name).grad, piece)
                    )
                trainer.optimizer.zero_grad()
                for param in whole.parameters():
                    param.detach().sub_(0.1 * param.grad)
                whole.zero_grad()
                trainer.load(whole.get_parameter)

    refereed(compare, ranks=layout.ranks)


@pytest.mark.extended
def test_ulysses_and_the_ring_without_a_fused_kernel_mask_documents_too():
    def compare():
        block_attention.kernel_for = lambda *_: "plain"
        config, documents = replace(DENSE, **LLAMA), documents_of(0)
        tokens, targets = batch(0)
        for method in "ring", "ulysses":
            whole, model = start(config), start(config)
            each_alone(whole, tokens, targets, documents).backward()
            apply_context_parallel(model, method=method)
            own_tokens, own_targets, own = cut_batch(tokens, targets)
            token_loss(model(own_tokens, own, documents), own_targets).backward()
            for param, expected in zip(model.parameters(), whole.parameters()):
                torch.distributed.all_reduce(param.grad)
                torch.testing.assert_close(param.grad, expected.grad, rtol=1e-6, atol=1e-6)
            with pytest.raises(InputError, match="full sequence"):
                model(own_tokens, own, documents[:, own])

    refereed(compare, ranks=2)


def test_a_model_that_cannot_mask_documents_is_refused():
    def refuse():
        trainer = Trainer(DENSE, Layout(), CPU, batch=BATCH, seq=SEQ, model=Stranger)
        with pytest.raises(InputError, match="SideBySide.forward needs an argument `documents`"):
            trainer.step(*batch(0), 0.1, documents_of(0))

    refereed(refuse, ranks=1)


@pytest.mark.extended
def test_a_llamas_checkpoint_changes_layout(tmp_path):
    def train():
        config, history = replace(DENSE, **LLAMA), []
        layouts = Layout(tp=4, sp=True), Layout(dp=4, zero=3, shard_size=2), Layout(pp=2, cp=2)
        unbroken = Trainer(config, Layout(dp=4), CPU, batch=BATCH, seq=SEQ)
        for step, layout in enumerate(layouts):
            trainer = Trainer(config, layout, CPU, batch=BATCH, seq=SEQ)
            if step:
                checkpoint.load(trainer, checkpoint.latest(tmp_path))
            for either in trainer, unbroken:
                rows = (t[either.mesh.dp.rank() :: either.layout.dp] for t in batch(step))
                history.append(either.step(*rows, 0.05))
            checkpoint.save(trainer, checkpoint.Progress(step + 1), tmp_path)
        return history

    history = torch.tensor(refereed(train, ranks=4).results[0])
    torch.testing.assert_close(history[::2], history[1::2], rtol=1e-4, atol=0)
