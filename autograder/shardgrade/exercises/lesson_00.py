"""Lesson 00: point-to-point messages, and the two ways in which they deadlock."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardgrade.criteria import Check
from shardgrade.exercises.common import MESSAGES, Answer, diagnose, is_sequence
from shardgrade.expect import expect, expect_close
from shardgrade.trial import Own, Trial

LESSON = "00_ranks"


def _apply(answer: Answer, mine: Tensor) -> tuple[Any, Tensor]:
    return answer(mine), mine


def _apply_and_clear(answer: Answer, mine: Tensor) -> tuple[Any, Tensor]:
    return answer(mine), mine.zero_()


def _expect_bytes(trial: Trial, enough: Callable[[Tensor, int, int], int], advice: str) -> None:
    """`enough(tensor, rank, ranks)` is the most bytes that a rank may send, given its tensor."""
    for case, run in trial.runs:
        for rank, (sent, (_, mine)) in enumerate(zip(run.trace.bytes_sent, run.results)):
            allowed = enough(mine, rank, len(run.results))
            message = f"{case}: rank {rank} sent {sent} bytes, not {allowed}.\n{advice}"
            expect(sent <= allowed, message)


shift = Check(name="ring_shift", lesson=LESSON, calls=MESSAGES)


def _expect_shifted(trial: Trial, rows: Tensor, case: str) -> None:
    run = trial.launch(_apply, Own(rows), ranks=len(rows), case=case, travels=rows.nbytes)

    direction = "A rank sends to rank + 1 and receives from rank - 1."
    hint = diagnose(
        {f"That is rank {rank}'s tensor. {direction}": row for rank, row in enumerate(rows)},
        "That is no rank's tensor. Do you return the buffer that you received into?",
    )
    for rank, (result, mine) in enumerate(run.results):
        changed = f"{case}: rank {rank}'s own tensor was changed. Receive into a new buffer."
        expect(torch.equal(mine, rows[rank]), changed)
        expect_close(result, rows[rank - 1], f"{case}: rank {rank}'s result", hint)
        message = f"{case}: the result is {result.dtype}, not {rows.dtype}."
        expect(result.dtype == rows.dtype, message)


@shift.criterion("shifts a vector on 2, 3 and 4 ranks", points=2)
def shifts(trial: Trial) -> None:
    for ranks in 2, 3, 4:
        _expect_shifted(trial, trial.randn(ranks, trial.vary(4, 5, 7)), f"{ranks} ranks")


@shift.criterion("any shape and dtype, and a ring of one rank", points=1, after=shifts)
def shifts_anything(trial: Trial) -> None:
    matrices = (100 * trial.randn(3, 2, trial.vary(3, 4, 5))).long()
    _expect_shifted(trial, matrices, "a matrix of integers on 3 ranks")
    alone = trial.randn(1, 4)
    _expect_shifted(trial, alone, "1 rank")
    result, _ = trial.launch(_apply_and_clear, Own(alone), ranks=1, case="1 rank").results[0]
    expect(result.any(), "1 rank: changing `tensor` afterwards changes the result. Return a copy.")


@shift.criterion("each rank sends its tensor once", points=1, after=shifts)
def shift_bytes(trial: Trial) -> None:
    _expect_bytes(trial, lambda mine, *_: mine.nbytes, "One message, to the next rank, is enough.")


shift.safe_on_nccl(points=1, after=shifts)

total = Check(name="running_total", lesson=LESSON, calls=MESSAGES)


@total.criterion("finishes with the right totals on 1 to 4 ranks", points=2)
def totals(trial: Trial) -> None:
    for ranks in 3, 4, 2, 1:
        rows, case = trial.randn(ranks, trial.vary(3, 5, 6)), f"{ranks} ranks"
        if ranks == 2:
            rows, case = rows.double(), "float64 on 2 ranks"
        run = trial.launch(_apply, Own(rows), ranks=ranks, case=case, travels=rows[1:].nbytes)
        for rank, (result, mine) in enumerate(run.results):
            changed = f"{case}: rank {rank}'s own tensor was changed. Add into a new one."
            expect(torch.equal(mine, rows[rank]), changed)
            hint = "Does each rank send the total so far, or only its own tensor?"
            if rank == 0:
                hint = "Nothing comes before rank 0: its total is its own tensor."
            expect_close(result, rows[: rank + 1].sum(0), f"{case}: rank {rank}'s total", hint)


@total.criterion("the last rank sends nothing, and the others one message", points=1, after=totals)
def total_bytes(trial: Trial) -> None:
    advice = "Each rank sends one message, except for the last rank: no rank needs its total."
    _expect_bytes(trial, lambda mine, rank, ranks: (rank < ranks - 1) * mine.nbytes, advice)


total.safe_on_nccl(points=1, after=totals)

neighbors = Check(name="swap_edges", lesson=LESSON, calls=MESSAGES)


@neighbors.criterion("gets both neighbors' edges on 1 to 4 ranks", points=1)
def edges(trial: Trial) -> None:
    for ranks in 3, 4, 2, 1:
        rows, case = trial.randn(ranks, trial.vary(5, 4, 6), 3), f"{ranks} ranks"
        if ranks == 2:
            rows, case = rows[:, :1].clone(), "blocks of one row on 2 ranks"
        travels = 2 * rows[1:, 0].nbytes
        run = trial.launch(_apply, Own(rows), ranks=ranks, case=case, travels=travels)
        for rank, (result, _) in enumerate(run.results):
            is_pair = is_sequence(result, 2)
            expect(is_pair, f"{case}: rank {rank} must return the pair (before, after).")
            before = rows[rank - 1, -1] if rank > 0 else torch.zeros(3)
            after = rows[rank + 1, 0] if rank < ranks - 1 else torch.zeros(3)
            hint = "It is the {} row of the {} rank's block, or zeros where there is no such rank."
            what = f"{case}: rank {rank}'s"
            expect_close(result[0], before, f"{what} `before`", hint.format("last", "previous"))
            expect_close(result[1], after, f"{what} `after`", hint.format("first", "next"))


@neighbors.criterion("sends only the edges", points=1, after=edges)
def edge_bytes(trial: Trial) -> None:
    def enough(block: Tensor, rank: int, ranks: int) -> int:
        return ((rank > 0) + (rank < ranks - 1)) * block[0].nbytes

    _expect_bytes(trial, enough, "Each neighbor needs one row, not the block.")


neighbors.safe_on_nccl(points=3, after=edges)
