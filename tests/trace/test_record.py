import json

import pytest
import torch
import torch.distributed as dist

from shardlab import RankError, launch
from shardlab.errors import InputError
from shardlab.show.trace import memory_plot, timeline
from shardlab.trace import live_bytes, referee, span
from shardlab.trace.memory import MAX_SAMPLES


def test_collectives_are_counted_by_the_ring_formula():
    def each():
        whole, part = torch.ones(12), torch.ones(4)
        dist.all_reduce(whole)
        dist.all_gather_single(whole, part)
        dist.reduce_scatter_single(part, whole)
        dist.all_to_all_single(torch.empty(12), whole)
        dist.broadcast(whole, 0)
        dist.reduce(whole, 0)
        dist.barrier()

    trace = launch(each, ranks=3, backend="gloo").trace
    assert [call.sent for call in trace.calls[0]] == [64, 32, 32, 32, 48, 0, 0]
    assert [call.sent for call in trace.calls[2]] == [64, 32, 32, 32, 0, 48, 0]
    assert trace.messages_sent == [5, 6, 5]


def test_memory_follows_tensors_views_saved_activations_and_resized_storage():
    def sizes():
        seen = []
        x = torch.ones(1000, requires_grad=True)
        seen.append(live_bytes())
        with span("forward"):
            loss = x.view(10, 100).exp().sum()  # autograd keeps the exponentials
        seen.append(live_bytes())
        del loss
        x.untyped_storage().resize_(0)
        return [*seen, live_bytes()]

    run = launch(sizes, ranks=1, backend="gloo")
    assert run.results == [[4000, 8004, 0]]
    (forward,) = run.trace.spans[0]
    assert (forward.memory_before, forward.peak_memory, run.trace.peak_memory) == (
        4000,
        8004,
        [8004],
    )


def test_meta_tensors_take_no_memory():
    def build():
        with torch.device("meta"):
            torch.nn.Sequential(torch.nn.Embedding(100, 100), torch.nn.Linear(100, 100))

    assert launch(build, ranks=1, backend="gloo").trace.peak_memory == [0]


def test_a_collectives_buffer_is_freed_the_moment_that_the_rank_lets_go():
    def reduce_many():
        return {(dist.all_reduce(torch.ones(1000)), live_bytes())[1] for _ in range(100)}

    assert launch(reduce_many, ranks=4, backend="gloo").results == [{0}] * 4


def chain():
    me = dist.get_rank()
    with span("work"):
        x = torch.ones(5)
    if me > 0:
        dist.recv(x, me - 1)
    if me < 2:
        dist.send(x, me + 1)


@pytest.mark.extended
def test_a_trace_is_drawn_with_an_arrow_a_message_and_exported(tmp_path):
    trace = launch(chain, ranks=3, backend="gloo").trace
    assert trace.rounds == 2
    arrows = [text for text in timeline(trace).figure.axes[0].texts if hasattr(text, "arrow_patch")]
    assert len(arrows) == 2
    assert len(memory_plot(trace).figure.axes[0].lines) == 3
    trace.to_perfetto(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    flows = {phase: {e["id"]: e["pid"] for e in events if e["ph"] == phase} for phase in "sf"}
    assert sorted((flows["s"][key], flows["f"][key]) for key in flows["s"]) == [(0, 1), (1, 2)]
    assert sum(event["name"] == "work" for event in events) == 3
    with pytest.raises(InputError, match="No rank marked a span 'play'"):
        trace.within("play")


def test_a_run_that_deadlocked_is_drawn():
    with pytest.raises(RankError) as caught:
        launch(lambda: dist.send(torch.ones(1), 1 - dist.get_rank()), ranks=2, backend="gloo")
    assert "2 ranks wait forever" in timeline(caught.value.trace).alt


@pytest.mark.extended
def test_a_rank_that_records_without_end_meets_the_limit(monkeypatch):
    def busy():
        for step in range(20_000):
            with span("step"):
                torch.empty(1000 if step == 12_345 else 1)

    monkeypatch.setattr(referee, "MAX_RECORDS", 500)
    run = launch(busy, ranks=1, backend="gloo")
    assert "limit of 500 calls and spans" in run.warnings[0]
    assert len(run.trace.spans[0]) == 500 and len(run.trace.memory[0]) <= MAX_SAMPLES
    assert max(live for _, live in run.trace.memory[0]) == run.trace.peak_memory[0] == 4000


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"amsgrad": True, "weight_decay": 0.1}])
def test_adams_update_has_the_same_memory_whether_it_is_measured_or_remembered(options):
    def steps():
        params = [torch.ones(size, requires_grad=True) for size in (100, 3000, 50)]
        optimizer = torch.optim.Adam(params, **options)
        for step in range(4):
            for param in params[: 1 if step == 3 else 3]:
                param.grad = torch.ones_like(param)
            with span("update"):
                optimizer.step()
            optimizer.zero_grad()

    spans = launch(steps, ranks=1, backend="gloo").trace.spans[0]
    scratch = [span.peak_memory - span.memory_after for span in spans]
    assert scratch[0] == scratch[1] == scratch[2] >= 12_000 > scratch[3] > 0


@pytest.mark.extended
def test_a_functional_collectives_result_is_freed_at_once_however_busy_gloos_threads_are():
    def gather_and_drop():
        from torch.distributed import _functional_collectives as functional

        x, left = torch.ones(64), []
        before = live_bytes()
        for _ in range(300):
            functional.all_gather_tensor(x, 0, dist.group.WORLD).wait()
            left.append(live_bytes() - before)
        return max(left)

    assert launch(gather_and_drop, ranks=3, backend="gloo").results == [0, 0, 0]
