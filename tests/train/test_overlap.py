"""What the trainer overlaps on GPUs, by the order of events in an emulated step."""

from dataclasses import replace

import pytest
import torch

import shardlab
from shardlab.model import PRESETS
from shardlab.parallel.engine import buckets, zero3
from shardlab.parallel.zero import Zero1
from shardlab.trace import span
from shardlab.train import Layout, Trainer
from tests.support import refereed
from tests.train.test_trainer import MOE, follow, one_process

SIZES = {"vocab": 8192, "positions": 8192, "width": 2048, "heads": 16, "inner": 8192}
CONFIG = replace(PRESETS["tiny-llama"], **SIZES, layers=4, tied=False)


def steps(layout, config, overlap=True):
    rows, device = layout.microbatches or 1, shardlab.init()
    trainer = Trainer(
        config, layout, device, batch=rows * layout.dp, seq=8192, dtype=torch.bfloat16
    )
    tokens = torch.zeros(rows, 8192, dtype=torch.int64)
    for name in "warm-up", "step":
        with span(name):
            trainer.step(tokens, tokens, 1e-4, overlap=overlap)


def emulate(layout, config=CONFIG):
    return shardlab.emulate(steps, layout, config, cluster=f"h100:{layout.ranks}", uniform=True)


def calls(trace, kind, rank=0):
    return [call for call in trace.calls[rank] if call.kind == kind]


@pytest.mark.extended
def test_the_updated_weights_are_gathered_during_the_next_forward():
    run = emulate(Layout(dp=64, zero=2))
    gathers, step = calls(run.trace.within("warm-up"), "all_gather"), run.window
    assert len(gathers) > 4 and all(step[0] <= call.waited < step[1] for call in gathers)
    blocked = sum(call.end - call.waited for call in gathers)
    assert blocked < sum(call.finished - call.transfer_start for call in gathers) / 2
    count = calls(run.step, "all_reduce")[0]  # of the tokens
    assert count.group != gathers[0].group


@pytest.mark.extended
def test_by_default_a_step_returns_with_its_weights_gathered():
    run = shardlab.emulate(
        steps, Layout(dp=8, zero=1), CONFIG, False, cluster="h100:8", uniform=True
    )
    gathers = calls(run.trace.within("warm-up"), "all_gather")
    assert gathers and all(call.finished <= run.window[0] for call in gathers)


@pytest.mark.extended
def test_no_backward_in_a_cool_down_waits_for_a_reduce_scatter():
    step = emulate(Layout(pp=2, dp=8, zero=1, microbatches=2)).step
    backwards = [s for s in step.spans[0] if "B" in s.name]
    first = calls(step, "reduce_scatter")
    assert sum(call.start < backwards[-1].end for call in first) > len(first) / 2
    assert min(call.waited for call in first) >= backwards[-1].end
    # The second stage first sends the gradient that the first stage is waiting for.
    assert calls(step, "send", 8)[-1].start < calls(step, "reduce_scatter", 8)[0].start


@pytest.mark.extended
def test_zero3_joins_small_layers_on_many_ranks_and_prefetches_the_head():
    config = replace(CONFIG, layers=40, width=512, heads=4, inner=2048)
    step = emulate(Layout(dp=64, zero=3), config).step
    assert len(calls(step, "reduce_scatter")) < 0.6 * config.layers
    gathers = calls(step, "all_gather")
    assert sum(call.nbytes for call in gathers) == 2 * 2 * config.parameters
    for_backward = gathers[len(gathers) // 2]
    assert for_backward.finished < for_backward.waited


@pytest.mark.extended
def test_a_norm_shares_the_message_of_a_large_padded_head():
    step = emulate(Layout(dp=64, zero=3), replace(CONFIG, vocab=32001, layers=1)).step
    assert min(call.nbytes for call in calls(step, "all_gather")) > 2**20


@pytest.mark.extended
@pytest.mark.parametrize(
    "layout",
    [
        Layout(dp=2, zero=3, recompute=True, microbatches=2),
        Layout(pp=2, dp=2, zero=1, ep=2, schedule="interleaved", microbatches=2),
    ],
    ids=str,
)
def test_what_only_large_gpu_runs_do_matches_one_process(layout):
    config = replace(MOE, layers=5)
    weights, expected, grads = one_process(config)

    def as_on_many_gpus():
        buckets.MIN_BUCKETS, zero3._MANY_RANKS = 2, 2  # so that two blocks share a bucket
        publish = Zero1.publish
        started = []

        def overlapped(self, overlap=False):
            publish(self, overlap=True)
            started.append(self)

        Zero1.publish = overlapped
        history = follow(config, layout, weights, grads)
        for replicas in started:
            replicas.module.state_dict()  # gloo needs a wait for every call
        return history

    for history in refereed(as_on_many_gpus, ranks=layout.ranks).results:
        assert history == pytest.approx(expected, rel=1e-7)
