import json
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardlab
from shardlab.errors import InputError
from shardlab.model import GPT, IGNORE, Config, token_loss
from shardlab.parallel.paced import paced_step
from shardlab.parallel.partition import cut, even_balance
from shardlab.parallel.pipeline import Pipeline
from shardlab.schedule import GENERATORS, Costs, Schedule, generate, simulate
from shardlab.trace import span
from tests.architectures import LLAMA
from tests.schedule.random_schedules import random_schedule
from tests.support import refereed, shared

CONFIG = Config(vocab=13, positions=5, layers=6, width=8, heads=2)


def batch(rows, step):
    generator = torch.Generator().manual_seed(step)
    tokens, targets = torch.randint(13, (2, rows, 5), generator=generator)
    padding = torch.arange(5) >= torch.randint(1, 6, (rows, 1), generator=generator)
    return tokens, targets.masked_fill(padding, IGNORE)


def build(schedule, config=CONFIG, group=None, recompute=False):
    stages = cut(GPT(config).double(), even_balance(config.layers, schedule.stages), recompute)
    held = schedule.placement[dist.get_rank(group)]
    return Pipeline(schedule, {stage: stages[stage] for stage in held}, group)


def run_step(pipeline, tokens, targets, **options):
    real = (targets != IGNORE).sum()
    return pipeline.step(
        tokens, targets, token_loss, tokens=real, boundary=(5, 8), dtype=torch.float64, **options
    )


def compare(schedule, config=CONFIG, group=None, recompute=False, steps=2):
    """Accumulate steps of uneven, padded microbatches, and hold them against one process."""
    pipeline, whole = build(schedule, config, group, recompute), GPT(config).double()
    for step in range(steps):
        tokens, targets = batch(schedule.microbatches + 2, step)
        loss = run_step(pipeline, tokens, targets).sum()
        dist.all_reduce(loss, group=group)
        expected = token_loss(whole(tokens), targets) / (targets != IGNORE).sum()
        expected.backward()
        torch.testing.assert_close(loss, expected.detach(), msg=f"{schedule.name}: loss")
    for stage in pipeline.stages.values():
        for name, param in stage.named_parameters():
            wanted = whole.get_parameter(name).grad
            torch.testing.assert_close(param.grad, wanted, msg=f"{schedule.name}: {name}")


def compare_all(schedules, **options):
    for schedule in schedules:
        compare(schedule, **options)


def every_generator(p, m):
    return [generate(name, p, m) for name in GENERATORS if name != "dualpipe" or p % 2 == 0]


@pytest.mark.quick_cases("2-4")
@pytest.mark.parametrize(("p", "m"), [(1, 2), (2, 4), pytest.param(4, 8, marks=pytest.mark.slow)])
def test_every_generator_gives_the_gradients_of_one_process(p, m):
    refereed(compare_all, every_generator(p, m), ranks=p)


@pytest.mark.extended
def test_fewer_microbatches_than_ranks_and_short_groups_run():
    shapes = [("1f1b", 1), ("zb1p", 1), ("zbv", 2), ("interleaved-overlap", 4), ("gpipe", 2)]
    refereed(compare_all, [generate(name, 3, m) for name, m in shapes], ranks=3)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("p", "count"), [(2, 6), (3, 6), pytest.param(4, 40, marks=pytest.mark.slow)]
)
def test_random_valid_schedules_give_the_gradients_of_one_process(p, count):
    refereed(compare_all, [random_schedule(seed, p) for seed in range(count)], ranks=p)


def test_torchs_interleaved_zero_bubble_runs():
    cases = json.loads(shared("schedules.json").read_text())
    case = next(c for c in cases if c["name"] == "interleaved-zb" and c["ranks"] == 2)
    refereed(compare, Schedule.parse(case["order"]), ranks=2)


@pytest.mark.extended
def test_recomputation_and_untied_weights_keep_the_gradients():
    def cases():
        for name in "1f1b", "zb1p", "dualpipe":
            compare(generate(name, 2, 4), recompute=True, steps=1)
        compare(generate("dualpipe", 2, 4), replace(CONFIG, tied=False), steps=1)

    refereed(cases, ranks=2)


@pytest.mark.extended
def test_a_pipeline_runs_in_a_subgroup():
    def two_pipelines():
        groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        compare(generate("dualpipe", 2, 4), group=groups[dist.get_rank() % 2], steps=1)

    refereed(two_pipelines, ranks=4)


def test_bytes_sent_are_one_boundary_a_microbatch_each_way():
    def measured():
        pipeline = build(generate("interleaved", 2, 4, 3), replace(CONFIG, tied=False))
        pipeline.connect(torch.device("cpu"))
        with span("step"):
            run_step(pipeline, *batch(8, 0))

    trace = refereed(measured, ranks=2).trace.within("step")
    assert trace.messages_sent == [4 * 5] * 2  # each of the 5 cuts is crossed in both directions
    assert trace.bytes_sent == [4 * 5 * (2 * 5 * 8 * 8)] * 2


class Watched(nn.Module):
    """Notes the storage of an activation that only autograd, or a deferred W, keeps alive."""

    def __init__(self, storages):
        super().__init__()
        self.up, self.down, self.storages = nn.Linear(4, 4), nn.Linear(4, 4), storages

    def forward(self, x):
        hidden = self.up(x).tanh()
        self.storages.append(weakref.ref(hidden.untyped_storage()))
        return self.down(hidden)


def live_peaks(schedules):
    def peak(schedule):
        storages, counts = [], []
        stages = {stage: Watched(storages) for stage in schedule.placement[dist.get_rank()]}
        x = torch.ones(schedule.microbatches, 4)

        def count(_action):
            counts.append(sum(storage() is not None for storage in storages))

        Pipeline(schedule, stages).step(
            x, x, lambda y, _: y.sum(), tokens=1, boundary=[4], after=count
        )
        assert counts[-1] == 0
        return max(counts)

    return [peak(schedule) for schedule in schedules]


@pytest.mark.extended
def test_live_activations_equal_the_simulators():
    schedules = every_generator(4, 8) + [random_schedule(seed, 4) for seed in range(5)]
    measured = zip(*refereed(live_peaks, schedules, ranks=4).results)
    assert [list(peaks) for peaks in measured] == [simulate(s).peak_in_flight for s in schedules]


def test_hooks_see_every_action_and_which_completes_each_stage():
    def seen():
        pipeline, calls = build(generate("zbv", 1, 2)), []
        run_step(pipeline, *batch(2, 0), before=calls.append, after=calls.append)
        return list(map(str, calls)), sorted(map(str, pipeline.last_backwards))

    calls, last = refereed(seen, ranks=1).results[0]
    assert calls[::2] == calls[1::2] == generate("zbv", 1, 2).order[0]
    assert last == ["0W1", "1W1"]


def test_positions_reach_the_first_stage():
    def losses():
        tokens, targets = batch(3, 0)
        for positions in torch.arange(5).flip(0), tokens % 5:
            loss = run_step(build(generate("zbv", 1, 2)), tokens, targets, positions=positions)
            expected = token_loss(GPT(CONFIG).double()(tokens, positions), targets)
            torch.testing.assert_close(loss.sum(), expected / (targets != IGNORE).sum())

    refereed(losses, ranks=1)


def test_a_frozen_first_stage_is_skipped_in_backward():
    def trained():
        pipeline = build(generate("zbv", 1, 2), replace(CONFIG, tied=False))
        pipeline.stages[0].requires_grad_(False)
        run_step(pipeline, *batch(2, 0))
        return [{p.grad is not None for p in s.parameters()} for s in pipeline.stages.values()]

    assert refereed(trained, ranks=1).results == [[{False}, {True}]]


def test_a_layout_that_does_not_fit_is_refused():
    def refusals():
        with pytest.raises(InputError, match="is for 2 ranks"):
            Pipeline(generate("gpipe", 2, 2), {})
        with pytest.raises(InputError, match=r"runs stages \[0, 1\], not \[0\]"):
            Pipeline(generate("zbv", 1, 2), {0: nn.Identity()})
        with pytest.raises(InputError, match="batch of 2 cannot fill 3"):
            run_step(build(generate("gpipe", 1, 3)), *batch(2, 0))

    refereed(refusals, ranks=1)


def test_a_wrong_boundary_is_named_before_it_is_sent():
    def wrong():
        build(generate("gpipe", 2, 1)).step(*batch(2, 0), token_loss, tokens=1, boundary=(5, 9))

    with pytest.raises(shardlab.RankError, match="correct the boundary"):
        refereed(wrong, ranks=2)


def test_each_paced_action_takes_at_least_its_cost():
    schedule, costs = generate("zb1p", 2, 2), Costs(F=0.02, I=0.02, W=0.02)
    run = refereed(paced_step, schedule, costs, ranks=2)
    assert max(run.results) >= simulate(schedule, costs).busy[0]
    for spans in run.trace.spans:
        assert sum(s.end - s.start >= 0.02 for s in spans if s.name != "step") == 6


@pytest.mark.extended
def test_under_no_grad_only_the_forwards_run_and_training_goes_on_afterwards():
    def evaluate():
        tokens, targets = batch(6, 0)
        expected = token_loss(GPT(CONFIG).double()(tokens), targets) / (targets != IGNORE).sum()
        for schedule in every_generator(2, 4):
            for mode, rows in (
                (torch.no_grad, schedule),
                (torch.inference_mode, schedule),
                (torch.enable_grad, schedule.forwards()),
            ):
                pipeline, actions = build(rows), []
                with mode():
                    losses = run_step(pipeline, tokens, targets, before=actions.append)
                dist.all_reduce(loss := losses.sum().clone())
                torch.testing.assert_close(loss, expected.detach())
                stages = pipeline.stages.values()
                assert {action.kind for action in actions} == {"F"} and all(
                    p.grad is None for s in stages for p in s.parameters()
                )
        pipeline = build(schedule)
        with torch.no_grad():
            evaluated = run_step(pipeline, tokens, targets)
        torch.testing.assert_close(run_step(pipeline, tokens, targets), evaluated)

    refereed(evaluate, ranks=2)


@pytest.mark.extended
def test_every_stage_gets_the_positions_of_its_microbatch():
    config = replace(CONFIG, **LLAMA)

    def compare_gradients():
        tokens, targets = batch(5, 0)
        positions = torch.arange(25).view(5, 5).square() % 17
        whole = GPT(config).double()
        (token_loss(whole(tokens, positions), targets) / (targets != IGNORE).sum()).backward()
        pipeline = build(generate("zbv", 2, 3), config, recompute=True)
        run_step(pipeline, tokens, targets, positions=positions)
        for stage in pipeline.stages.values():
            for name, param in stage.named_parameters():
                wanted = whole.get_parameter(name).grad
                torch.testing.assert_close(param.grad, wanted, rtol=1e-9, atol=1e-13)

    refereed(compare_gradients, ranks=2)


class _Shift(nn.Module):
    def forward(self, x, documents):
        return x + documents


def test_a_stage_gets_the_context_that_it_asks_for_and_no_other():
    def shifted():
        stage = _Shift() if dist.get_rank() else nn.Identity()
        pipeline = Pipeline(generate("1f1b", 2, 2).forwards(), {dist.get_rank(): stage})
        x, documents = torch.zeros(3, 2), torch.arange(6.0).view(3, 2)
        step = partial(pipeline.step, x, x, lambda y, _: y.sum(), tokens=1, boundary=[2])
        with pytest.raises(InputError, match="documents has 2 rows and the batch 3"):
            step(context={"documents": documents[:2]})
        return step(context={"documents": documents}).tolist()

    assert refereed(shifted, ranks=2).results == [[0, 0], [6, 9]]
