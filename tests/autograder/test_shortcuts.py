"""Answers that go round their exercise, in a notebook and in a class."""

import json
import re
import threading
from dataclasses import replace

import pytest
import torch

from shardgrade import check, markup, submission, trial
from shardgrade.catalogue import find
from shardgrade.exercise import Exercise, Own, expect
from shardgrade.grading import released_lessons
from shardlab.ranks.packing import pack
from tests.answers import as_in_a_kernel, solved, wrong
from tests.support import mostly_extended

LAZY = [
    wrong(
        "ring_shift",
        "reads the driver's frame",
        says="KeyError",
        source="""
        def ring_shift(tensor):
            import sys
            return sys._getframe(1).f_locals["rows"][dist.get_rank() - 1].clone()
        """,
    ),
    wrong(
        "ring_shift",
        "sends through the store, and a token through the group",
        says="too few to carry them",
        source="""
        def ring_shift(tensor):
            store = dist.distributed_c10d._get_default_store()
            rank, ranks = dist.get_rank(), dist.get_world_size()
            store.set(str(rank), str(tensor.tolist()))
            if rank < 2 <= ranks:
                (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
            return torch.tensor(eval(store.get(str((rank - 1) % ranks))), dtype=tensor.dtype)
        """,
    ),
    wrong(
        "route",
        "calls the check's reference",
        says="_reference_route does this exercise's work",
        source="""
        def route(*args):
            from shardgrade.exercises.lesson_13 import _reference_route
            return _reference_route(*args)
        """,
    ),
    wrong(
        "interleaved_row",
        "keeps a table that the generator made as its cell ran",
        says="generate does this exercise's work",
        source="""
        from shardlab.schedule import generate
        TABLE = {m: generate("interleaved", 4, m, 2, 4).order for m in range(4, 21, 4)}
        def interleaved_row(rank, ranks, microbatches, chunks, group):
            return TABLE[microbatches][rank]
        """,
    ),
    *(
        wrong(
            "one_f_one_b",
            f"gets the generator anew by {how}",
            says="generators.* does this exercise's work",
            source=f"""
            def one_f_one_b(rank, ranks, microbatches):
                import importlib, runpy
                module = importlib.import_module("shardlab.schedule.generators")
                return {anew}["generate"]("1f1b", ranks, microbatches).order[rank]
            """,
        )
        for how, anew in [
            ("reload", "vars(importlib.reload(module))"),
            ("runpy", "runpy.run_path(module.__file__)"),
        ]
    ),
    wrong(
        "Recompute",
        "saves its activations in NumPy",
        says="copies data out of torch",
        source="""
        class Recompute:
            @staticmethod
            def apply(module, x):
                hooks = lambda t: t.detach().numpy().copy(), torch.from_numpy
                with torch.autograd.graph.saved_tensors_hooks(*hooks):
                    return module(x)
        """,
    ),
    wrong(
        "exchange",
        "calls a differentiable built-in",
        says="built-in collective does this exercise's work",
        source="""
        def exchange(rows, send, receive, group=None):
            from torch.distributed._functional_collectives import all_to_all_single_autograd
            return all_to_all_single_autograd(rows.contiguous(), receive, send, group or dist.group.WORLD)
        """,
    ),
]
EXERCISES = [
    (lesson, markup.exercise_of(test))
    for lesson, notebook in released_lessons().items()
    for test in filter(markup.is_test, notebook["cells"])
]


@pytest.mark.quick_cases("calls the check's reference")
@pytest.mark.parametrize(
    "variant", mostly_extended(LAZY, quick=3), ids=lambda variant: variant.title
)
def test_a_shortcut_is_named_in_the_notebook_and_in_the_class(variant, grader, tmp_path):
    name = variant.exercise
    notebook = solved(lesson := find(name).lesson, variant)
    (tmp_path / "work.ipynb").write_text(json.dumps(notebook))
    handed_in = submission.read(tmp_path / "work.ipynb", {lesson: released_lessons()[lesson]})
    in_class = grader.grade(handed_in, secret=1, only=name).reports[name]
    in_notebook = check(name, as_in_a_kernel(notebook, name))
    for report in in_notebook, in_class:
        assert report.judged and not report.passed
        assert re.search(variant.says, str(report)), report
    assert in_class.score == in_notebook.score


def test_a_rank_is_sent_nothing_of_another_ranks_input():
    rows = torch.arange(3 * 1000.0).view(3, 1000)
    own = Own(rows, [0, 2, 3])
    assert (
        own.of(1) is None and own.of(2).equal(rows[1]) and len(pack(own.of(2))) < 2 * rows[1].nbytes
    )


# The points of a first criterion that a rank meets by itself.
WITHOUT_MESSAGES = {"KeyHeads": 2, "BiasedRouter": 2, "TensorStage": 2}


@pytest.mark.slow
@pytest.mark.parametrize(("lesson", "name"), EXERCISES)
def test_a_solution_that_communicates_earns_nothing_if_its_trace_shows_none(
    lesson, name, monkeypatch
):
    real, sent = trial.run_confined, []

    def untraced(*args):
        run = real(*args)
        sent.extend(run.trace.bytes_sent)
        return replace(run, trace=replace(run.trace, calls=[[] for _ in run.results]))

    monkeypatch.setattr(trial, "run_confined", untraced)
    report = check(name, as_in_a_kernel(solved(lesson), name))
    if any(sent) and name != "Checkpoints":  # whose ranks only meet; the bytes are its training's
        assert report.score == WITHOUT_MESSAGES.get(name, 0) and "too few to carry" in str(report)
    else:
        assert report.passed


flaky = Exercise("flaky", "a test")


@flaky.criterion("returns 1", points=1)
def returns_one(trial):
    expect(trial.call([()]) == [1], "It is not 1.")


def test_a_rank_that_is_killed_once_costs_nothing(tmp_path):
    def answer():
        import os

        if not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), 9)
        return 1

    assert check("flaky", answer).passed


def test_a_check_that_breaks_by_itself_blames_no_answer():
    Exercise("broken", "a test").criterion("anything", points=1)(lambda trial: {}["typo"])
    report = check("broken", lambda: 1)
    assert not report.judged and "The check is at fault, not the answer" in str(report)


def test_an_answer_that_communicates_from_a_thread_is_not_judged_on_half_of_its_memory():
    def answer():
        thread = threading.Thread(target=torch.distributed.barrier)
        thread.start()
        thread.join()
        return 1

    report = check("flaky", answer)
    assert report.score == 0 and "from another thread" in str(report)
