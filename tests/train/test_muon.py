"""The trainer with Muon, against one process with `torch.optim.Muon` and `torch.optim.AdamW`.

torch's Newton–Schulz rounds to bf16, which moves an update by a few parts in a hundred. So each
layout is compared twice: loosely with torch as it is, and tightly with torch's Muon given the same
polynomial in float64, by way of the singular values.
"""

import json
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from shardlab.cli import main
from shardlab.cli import training as command
from shardlab.emulator.training import emulate_training
from shardlab.errors import InputError
from shardlab.hardware import Cluster
from shardlab.model import GPT, IGNORE, PRESETS, set_balance_weight, token_loss
from shardlab.parallel import muon
from shardlab.parallel.shards import piece_of
from shardlab.trace import span
from shardlab.train import Layout, Trainer, checkpoint
from shardlab.train.export import export
from tests.architectures import LLAMA, Stranger
from tests.support import refereed
from tests.train.test_checkpoint import JOB, curve, run
from tests.train.test_checkpoint import model as model
from tests.train.test_trainer import BATCH, CLIP, CPU, DECAY, DENSE, MOE, SEQ, batch, start

STEPS, LR = 3, 0.01
# Of the distance that the reference's weights move.
TIGHT, LOOSE = 1e-9, 0.05
slow = pytest.mark.slow


def by_singular_values(matrix, coefficients, steps, eps):
    u, s, vh = torch.linalg.svd(matrix / matrix.norm().clamp(min=eps), full_matrices=False)
    a, b, c = coefficients
    for _ in range(steps):
        s = a * s + b * s**3 + c * s**5
    return u * s @ vh


def by_torch(config, architecture):
    """The last weights. torch's Muon takes no stacks, so it gets a view of each expert."""
    model = start(config, architecture)
    set_balance_weight(model, 0.01 / BATCH)
    chosen = {p for p in model.blocks.parameters() if p.ndim > 1}
    views = {p: list(p.detach().view(-1, *p.shape[-2:])) for p in chosen}
    rest = [p for p in model.parameters() if p not in chosen]
    matrices = [view for each in views.values() for view in each]
    optimizers = [
        torch.optim.Muon(matrices, LR, DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(
            [{"params": [p], "weight_decay": DECAY * (p.ndim > 1)} for p in rest], LR
        ),
    ]
    for step in range(STEPS):
        tokens, targets = batch(step)
        (token_loss(model(tokens), targets) / (targets != IGNORE).sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        for param, each in views.items():
            for view, grad in zip(each, param.grad.view(-1, *param.shape[-2:])):
                view.grad = grad
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    return {name: param.detach() for name, param in model.named_parameters()}


@cache
def references(config, architecture=GPT):
    """The first weights; the last in float64 throughout; the last by torch as it is."""
    first = {name: p.detach() for name, p in start(config, architecture).named_parameters()}
    with patch("torch.optim._muon._zeropower_via_newtonschulz", by_singular_values):
        exact = by_torch(config, architecture)
    return first, exact, by_torch(config, architecture)


def build(config, layout, **options):
    options = {"weight_decay": DECAY, "clip": CLIP, "optimizer": "muon"} | options
    return Trainer(config, layout, CPU, batch=BATCH, seq=SEQ, **options)


def take_step(trainer, step):
    rows = slice(trainer.mesh.dp.rank(), None, trainer.layout.dp)
    return trainer.step(*(tensor[rows] for tensor in batch(step)), LR)


def errors(config, layout, weights, architecture=GPT, dtype=torch.float64, mistake=None):
    """The distance from each reference, as a share of the distance that it moved."""
    first, *lasts = weights
    trainer = build(config, layout, weights=first.get, dtype=dtype, model=architecture)
    if mistake:
        mistake(trainer)
    for step in range(STEPS):
        take_step(trainer, step)
    squares = torch.zeros(len(lasts), 2, dtype=torch.float64)
    for name, master in trainer.optimizer.masters.items():
        name = trainer.canonical[name]
        for row, last in zip(squares, lasts):
            expected = piece_of(last[name], master)
            row[0] += (master.detach() - expected).square().sum()
            row[1] += (piece_of(first[name], master) - expected).square().sum()
    dist.all_reduce(squares)
    return (squares[:, 0] / squares[:, 1]).sqrt().tolist()


def assert_matches(layout, *models):
    cases = [(config, layout, references(config, kind), kind) for config, kind in models]
    found = refereed(lambda: [errors(*case) for case in cases], ranks=layout.ranks).results[0]
    for (config, _), (exact, as_it_is) in zip(models, found, strict=True):
        assert exact < TIGHT
        # With experts, the two references are themselves further apart than that.
        assert as_it_is < LOOSE or config.experts


def test_zero_matches_one_process():
    assert_matches(Layout(dp=2, zero=3), (DENSE, GPT))


@slow
@pytest.mark.parametrize(
    "layout",
    [
        Layout(),
        Layout(dp=2),
        Layout(dp=2, zero=1),
        Layout(dp=4, zero=2, microbatches=2),  # the last rank's shards are empty
        Layout(dp=2, zero=3, keep_gathered=True, microbatches=2, recompute=True),
        Layout(dp=4, zero=3, shard_size=2),
        Layout(dp=2, zero=3, shard_size=1),
        Layout(cp=2, zero=1),
        Layout(pp=3, balance=(1, 2, 1)),  # two ranks have no block
        Layout(pp=2, dp=2, zero=3, schedule="zbv", microbatches=4),
        Layout(pp=2, dp=2, zero=1, schedule="dualpipe"),
    ],
    ids=str,
)
def test_every_layout_matches_one_process(layout):
    assert_matches(layout, (MOE, GPT), (replace(DENSE, **LLAMA), GPT), (DENSE, Stranger))


@slow
@pytest.mark.parametrize("layout", [Layout(dp=2, ep=2), Layout(dp=4, ep=2, zero=3)], ids=str)
def test_expert_parallelism_matches_one_process(layout):
    assert_matches(layout, (MOE, GPT))


def orthogonalize_shards(trainer):
    muon.apply_at_owners = lambda _, pieces, *__: [muon.orthogonalize(p) for p in pieces]


def orthogonalize_before_summing(trainer):
    """Each rank's momentum follows its own gradient, and the ranks' updates are averaged."""
    own, optimizer = {}, trainer.optimizer.optimizer.muon
    for name in trainer.muon_matrices:
        param = trainer.shards[name]
        param.register_hook(lambda grad, param=param: own.update({param: grad.clone()}))

    def step(step_with_summed_gradients=optimizer.step):
        for param in optimizer.param_groups[0]["params"]:
            param.grad = own[param]
        step_with_summed_gradients()
        for param in optimizer.param_groups[0]["params"]:
            dist.all_reduce(param.detach(), dist.ReduceOp.AVG)

    optimizer.step = step


@slow
@pytest.mark.parametrize(
    "mistake, zero", [(orthogonalize_shards, 1), (orthogonalize_before_summing, 0)]
)
def test_the_two_usual_mistakes_fail_even_the_loose_comparison(mistake, zero):
    case = DENSE, Layout(dp=2, zero=zero), references(DENSE), GPT, torch.float64, mistake
    found = refereed(errors, *case, ranks=2).results[0]
    assert min(found) > 3 * LOOSE


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "layout", [Layout(dp=2, zero=1), Layout(dp=2, zero=3, microbatches=2)], ids=str
)
def test_16_bits_follow_fp32(layout, dtype):
    def losses(dtype):
        trainer = build(DENSE, layout, dtype=dtype)
        return [take_step(trainer, 0)[0] for _ in range(4)]

    found, expected = refereed(lambda: (losses(dtype), losses(torch.float32)), ranks=2).results[0]
    assert expected[-1] < expected[0] - 0.05 and found == pytest.approx(expected, rel=3e-3)


@slow
@pytest.mark.parametrize(
    "zero, dtype, sent_as",
    [
        (1, torch.float32, 4),
        (0, torch.float32, 0),
        (2, torch.float16, 4),
        (3, torch.bfloat16, 2),
    ],
)
def test_bytes_sent_and_optimizer_state_follow_the_formulas(zero, dtype, sent_as):
    config, ranks = replace(DENSE, vocab=20, positions=8), 2
    matrices = config.layers * 12 * config.width**2

    def state_bytes(optimizer):
        trainer = build(config, Layout(dp=ranks, zero=zero), dtype=dtype, optimizer=optimizer)
        if trainer.scale:
            trainer.scale.value = 2.0**8  # so that no step is run twice
        with span(optimizer):
            take_step(trainer, 0)
        states = trainer.optimizer.optimizer.state.values()
        return sum(t.nbytes for state in states for key, t in state.items() if key != "step")

    both = refereed(lambda: (state_bytes("adamw"), state_bytes("muon")), ranks=ranks)
    shards = ranks if zero else 1
    for of_adamw, of_muon in both.results:
        assert of_adamw == 8 * config.parameters / shards
        assert of_muon == (4 * matrices + 8 * (config.parameters - matrices)) / shards
    adamw, with_muon = (both.trace.within(name) for name in ("adamw", "muon"))
    extra = sum(with_muon.bytes_sent) - sum(adamw.bytes_sent)
    assert extra == 2 * sent_as * matrices * (ranks - 1) / ranks
    assert with_muon.messages_sent[0] - adamw.messages_sent[0] == (2 if zero else 0)


@pytest.mark.extended
def test_a_checkpoint_resumes_to_the_bit_or_in_another_layout_but_not_with_adamw(tmp_path):
    def resume():
        sharded = Layout(dp=2, zero=3)
        first, same, other = (build(DENSE, layout) for layout in (sharded, sharded, Layout(pp=2)))
        take_step(first, 0)
        path = checkpoint.save(first, checkpoint.Progress(step=1), tmp_path)
        for trainer in same, other:
            checkpoint.load(trainer, path)
        for step in 1, 2:
            expected = take_step(first, step)
            assert take_step(same, step) == expected
            assert take_step(other, step) == pytest.approx(expected, rel=1e-5)
        assert all(torch.equal(piece, same.shards[name]) for name, piece in first.shards.items())
        with pytest.raises(InputError, match=r"resume with --optimizer muon$"):
            checkpoint.load(build(DENSE, sharded, optimizer="adamw"), path)

    refereed(resume, ranks=2)


@slow
def test_a_run_recalls_its_optimizer_keeps_its_curve_through_layouts_and_exports(tmp_path, model):
    job, out = {"model": model, "optimizer": "muon", **JOB}, tmp_path / "run"
    run(tmp_path / "unbroken", Layout(), steps=8, **job)
    run(out, Layout(dp=4, zero=3), steps=2, **job)
    run(out, Layout(pp=2, schedule="dualpipe"), resume=True, steps=4)
    run(out, Layout(dp=2, ep=2, zero=1), resume=True, steps=6)
    run(out, Layout(), resume=True, steps=8)
    assert curve(out) == pytest.approx(curve(tmp_path / "unbroken"), rel=1e-4)
    saved = export(out, tmp_path / "exported")
    keys = torch.distributed.checkpoint.FileSystemReader(saved).read_metadata().state_dict_metadata
    assert {"muon.momentum.blocks.0.attention.q.weight", "adam.exp_avg.head.norm.bias"} <= {*keys}
    assert "adam.exp_avg.blocks.0.attention.q.weight" not in keys


@slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_resume_to_the_bit(tmp_path, model, precision):
    layout = Layout(dp=2, zero=2)
    job = {"model": model, "optimizer": "muon", "precision": precision, **JOB}
    run(tmp_path / "a", layout, steps=4, **job)
    run(tmp_path / "b", layout, steps=2, **job)
    run(tmp_path / "b", layout, resume=True, steps=4)
    assert curve(tmp_path / "a") == curve(tmp_path / "b")


@pytest.mark.parametrize(
    "earlier, flags, says",
    [
        (None, "--optimizer muon --tp 2", "in place of --tp"),
        (None, "--optimizer muon --tp 2 --emulate h100:8", "in place of --tp"),
        (None, "--optimizer lion", "must be adamw or muon"),
        ({"optimizer": "muon"}, "--resume --tp 2", "in place of --tp"),
        ({"optimizer": "muon"}, "--resume --optimizer adamw", "trained with --optimizer muon"),
        ({}, "--resume --optimizer muon", "trained with --optimizer adamw"),  # as first released
    ],
)
def test_what_is_not_served_gets_one_line_and_starts_nothing(
    tmp_path, monkeypatch, capsys, earlier, flags, says
):
    for starter in "torchrun", "train":
        monkeypatch.setattr(command, starter, pytest.fail)
    if earlier is not None:
        (tmp_path / "run.json").write_text(json.dumps({"settings": earlier, "tokens": "t.bin"}))
    assert main(["train", "--out", str(tmp_path), *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert says in line and not list(tmp_path.glob("tokens*"))


@slow
def test_the_emulator_sends_muons_bytes_and_holds_its_state(capsys):
    config, ranks = replace(PRESETS["tiny"], layers=2), 4
    layout, cluster = Layout(dp=ranks, zero=1), Cluster.of("h100", ranks)
    adamw, with_muon = (
        emulate_training(config, layout, cluster, batch=ranks, seq=64, optimizer=name)
        for name in ("adamw", "muon")
    )
    matrices = config.layers * 12 * config.width**2
    extra = with_muon.step.bytes_sent[0] - adamw.step.bytes_sent[0]
    assert ranks * extra == 2 * 2 * matrices * (ranks - 1) / ranks
    assert adamw.peak_bytes - with_muon.peak_bytes == pytest.approx(4 * matrices / ranks, rel=0.01)
    assert with_muon.seconds > adamw.seconds

    flags = "--emulate h100:64 --batch 64 --zero 3 --optimizer muon"
    assert main(["train", *flags.split()]) == 0
    said = capsys.readouterr().out
    assert "with Muon" in said and "Left out" not in said
