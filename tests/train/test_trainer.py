"""Every layout against a plain loop in one process, in float64 so that any slip shows."""

from dataclasses import replace
from functools import cache
from itertools import combinations

import pytest
import torch
import torch.distributed as dist

import shardlab
from shardlab.errors import InputError
from shardlab.model import GPT, IGNORE, PRESETS, Config, set_balance_weight, token_loss
from shardlab.parallel.engine import transport
from shardlab.parallel.shards import piece_of
from shardlab.schedule import GENERATORS
from shardlab.trace import live_bytes, span
from shardlab.train import Layout, Trainer
from shardlab.train.layout import Mesh
from tests.architectures import LLAMA, Stranger
from tests.support import refereed

DENSE = Config(vocab=19, positions=9, layers=2, width=6, heads=2)
MOE = replace(DENSE, experts=4)
BATCH, SEQ, STEPS, LR, CLIP, DECAY = 8, 8, 2, 0.05, 0.5, 0.1
CPU = torch.device("cpu")


def batch(step):
    generator = torch.Generator().manual_seed(step)
    tokens, targets = torch.randint(19, (2, BATCH, SEQ), generator=generator)
    lengths = torch.randint(SEQ + 1, (BATCH, 1), generator=generator)
    return tokens, targets.masked_fill(torch.arange(SEQ) >= lengths, IGNORE)


def start(config, architecture=GPT):
    model, generator = architecture(config).double(), torch.Generator().manual_seed(0)
    for param in model.parameters():  # no zero biases, no identical norms
        param.detach().add_(0.2 * torch.randn(param.shape, generator=generator))
    return model


@cache
def one_process(config, architecture=GPT):
    model = start(config, architecture)
    weights = {name: param.detach().clone() for name, param in model.named_parameters()}
    set_balance_weight(model, 0.01 / BATCH)
    groups = [{"params": [p], "weight_decay": DECAY * (p.ndim > 1)} for p in model.parameters()]
    optimizer, history, grads = torch.optim.AdamW(groups, LR), [], None
    for step in range(STEPS):
        tokens, targets = batch(step)
        loss = token_loss(model(tokens), targets) / (targets != IGNORE).sum()
        loss.backward()
        grads = {name: param.grad.clone() for name, param in model.named_parameters()}
        history += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()]
        optimizer.step()
        optimizer.zero_grad()
    return weights, history, grads


def follow(config, layout, weights, grads, architecture=GPT):
    transport.DIRECT_BYTES = 800  # so that the experts take this path, and the rest do not
    trainer = Trainer(
        config,
        layout,
        CPU,
        batch=BATCH,
        seq=SEQ,
        weights=lambda name: weights[name],
        dtype=torch.float64,
        weight_decay=DECAY,
        clip=CLIP,
        model=architecture,
    )
    update, history = trainer.optimizer.step, []

    def compare_then_update(factor):
        for name, piece in trainer.shards.items():
            expected = piece_of(grads[trainer.canonical[name]], piece)
            assert torch.allclose(piece.grad, expected, rtol=1e-6, atol=1e-9), name
        update(factor)

    for step in range(STEPS):
        if step == STEPS - 1:
            trainer.optimizer.step = compare_then_update
        rows = slice(trainer.mesh.dp.rank(), None, layout.dp)
        history += trainer.step(*(tensor[rows] for tensor in batch(step)), LR)
    return history


def follow_each(layout, models, starts):
    return [
        follow(config, layout, weights, grads, architecture)
        for (config, architecture), (weights, _, grads) in zip(models, starts)
    ]


def assert_matches(layout, config=None):
    """For GPT-2's family, for Llama's, and for an architecture that the package has never seen."""
    config = config or (MOE if layout.ep > 1 else DENSE)
    models = [(config, GPT), (replace(config, **LLAMA), GPT), (config, Stranger)]
    starts = [one_process(*model) for model in models]
    for found in refereed(follow_each, layout, models, starts, ranks=layout.ranks).results:
        for history, (_, expected, _) in zip(found, starts, strict=True):
            assert history == pytest.approx(expected, rel=1e-7)


SCHEMES = {
    "pp": {"pp": 2, "microbatches": 3},
    "dp": {"dp": 2},
    "zero1": {"dp": 2, "zero": 1},
    "zero2": {"dp": 2, "zero": 2},
    "zero3": {"dp": 2, "zero": 3},
    "kept": {"dp": 2, "zero": 3, "keep_gathered": True, "microbatches": 2},
    "tp": {"tp": 2},
    "sp": {"tp": 2, "sp": True},
    "cp": {"cp": 2},
    "ep": {"dp": 2, "ep": 2},
    "recompute": {"recompute": True},
}
ALTERNATIVES = [{"dp", "zero1", "zero2", "zero3", "kept"}, {"tp", "sp"}]
PAIRS = [p for p in combinations(SCHEMES, 2) if not any(set(p) <= same for same in ALTERNATIVES)]


@pytest.mark.quick_cases("pp", "zero3", "sp", "cp", "ep")
@pytest.mark.parametrize("name", SCHEMES)
def test_each_scheme_matches_one_process(name):
    assert_matches(Layout(**SCHEMES[name]))


@pytest.mark.slow
@pytest.mark.parametrize("first, second", PAIRS)
def test_every_pair_of_schemes_matches_one_process(first, second):
    options = SCHEMES[first] | SCHEMES[second]
    if second == "ep" and "dp" in SCHEMES[first]:
        options["dp"] = 4  # so that an expert has replicas too
    assert_matches(Layout(**options), MOE)


@pytest.mark.extended
@pytest.mark.parametrize("schedule", GENERATORS)
def test_every_schedule_matches_one_process(schedule):
    assert_matches(Layout(pp=2, schedule=schedule, microbatches=4), replace(DENSE, layers=3))


@pytest.mark.slow
@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize("schedule", ["interleaved-overlap", "zb1p", "zbv", "dualpipe"])
def test_zero_works_with_chunks_split_backwards_and_copies(schedule, zero):
    layout = Layout(pp=2, dp=2, zero=zero, schedule=schedule, microbatches=4, recompute=zero == 3)
    assert_matches(layout, MOE)


@pytest.mark.quick_cases("one rank")
@pytest.mark.parametrize(
    "layout",
    [
        Layout(),
        Layout(cp=2, zero=3),
        Layout(dp=2, zero=3, schedule="zb1p", microbatches=2),
        Layout(dp=2, zero=1, schedule="interleaved", microbatches=2),
        Layout(pp=3, balance=(1, 2, 1)),
        Layout(pp=2, dp=2, zero=2, ep=2, schedule="dualpipe"),
    ],
    ids=str,
)
def test_unusual_layouts_match_one_process(layout):
    assert_matches(layout, MOE)


@pytest.mark.extended
def test_an_untied_head_matches_one_process():
    assert_matches(Layout(pp=2, dp=2, zero=3), replace(DENSE, tied=False))


@pytest.mark.slow
@pytest.mark.parametrize("zero, schedule, sp", [(1, "1f1b", False), (3, "dualpipev", True)])
def test_all_schemes_on_16_ranks_match_one_process(zero, schedule, sp):
    assert_matches(Layout(pp=2, dp=2, cp=2, tp=2, ep=2, sp=sp, zero=zero, schedule=schedule))


@pytest.mark.extended
@pytest.mark.parametrize("layout", [Layout(pp=4), Layout(tp=4), Layout(dp=4, zero=3)], ids=str)
def test_no_rank_builds_the_whole_model(layout):
    config = Config(vocab=32, positions=8, layers=4, width=64, heads=4)

    def build():
        with span("build"):
            trainer = Trainer(config, layout, CPU, batch=4, seq=8)
        return live_bytes(), trainer.state_bytes()

    run, whole = shardlab.launch(build, ranks=4, backend="gloo"), 4 * config.parameters
    for (live, reported), peak in zip(run.results, run.trace.within("build").peak_memory):
        assert live == pytest.approx(whole / 4, rel=0.1) and peak < whole / 2
        assert reported == pytest.approx(live, rel=0.01)


def losses(layout, dtype, scale=None):
    trainer = Trainer(MOE, layout, CPU, batch=BATCH, seq=SEQ, dtype=dtype)
    if scale:
        trainer.scale.value = scale
    rows = [tensor[trainer.mesh.dp.rank() :: layout.dp] for tensor in batch(0)]
    return [number for _ in range(4) for number in trainer.step(*rows, 0.01)], trainer.scale


@pytest.mark.extended
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "layout",
    [
        Layout(dp=2, zero=1),
        Layout(dp=2, ep=2, zero=3, microbatches=2),
        pytest.param(Layout(pp=2, tp=2, sp=True, schedule="zb1p"), marks=pytest.mark.slow),
        pytest.param(Layout(cp=2, dp=2, microbatches=2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_16_bits_follow_fp32(layout, dtype):
    expected, _ = refereed(losses, Layout(), torch.float32, ranks=1).results[0]
    found, _ = refereed(losses, layout, dtype, ranks=layout.ranks).results[0]
    assert expected[-2] < expected[0] - 0.1
    assert found[::2] == pytest.approx(expected[::2], rel=3e-3)
    assert found[1::2] == pytest.approx(expected[1::2], rel=3e-2)


@pytest.mark.extended
def test_an_overflow_costs_no_batch():
    calm, _ = refereed(losses, Layout(), torch.float16, 2.0**10, ranks=1).results[0]
    for found, scale in refereed(losses, Layout(pp=2), torch.float16, 2.0**20, ranks=2).results:
        assert scale.value < 2**20 and found == pytest.approx(calm, rel=1e-2)


@pytest.mark.parametrize(
    "options, says",
    [
        ({"tp": 5}, "1, 2, 3, 4, 6, 12 ranks"),
        ({"sp": True}, "add --tp"),
        ({"dp": 2, "ep": 2}, "has none"),
        ({"dp": 3}, "8 sequences"),
        ({"cp": 3}, "60 or 66"),
        ({"tp": 3, "sp": True}, "63 or 66"),
        ({"pp": 11}, "10 or fewer"),
        ({"pp": 2, "balance": (4, 4)}, "try 5,5"),
        ({"pp": 3, "schedule": "dualpipe"}, "even ranks"),
        ({"dp": 2, "microbatches": 5}, "--batch 10"),
        ({"pp": 0}, "--pp must be 1 or more"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_with_what_would(options, says):
    with pytest.raises(InputError, match=says):
        Layout(**options).fit(PRESETS["tiny"], 8, 64)


def test_the_axes_of_size_one_share_a_group_because_each_takes_gpu_memory():
    def group_sizes():
        groups = {group for group in vars(Mesh.of(Layout(tp=2), CPU)).values() if group}
        return sorted(map(dist.get_world_size, groups))

    assert refereed(group_sizes, ranks=2).results == [[1, 2]] * 2
