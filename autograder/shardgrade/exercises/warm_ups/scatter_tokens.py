"""Lesson 11's warm-up: a reduce-scatter along the tokens."""

import torch

from shardgrade.criteria import Check
from shardgrade.exercises.common import call_answer, diagnose
from shardgrade.expect import expect_close
from shardgrade.trial import Own, Trial

CHECK = Check(name="scatter_tokens", lesson="11_sequence_parallel")


@CHECK.criterion("each rank gets its own tokens of the sum", points=0)
def matches(trial: Trial) -> None:
    for ranks in 2, 3:
        partial_sums = trial.randn(ranks, 2, 6, 4, dtype=torch.float64)
        total, case = partial_sums.sum(0), f"{ranks} ranks"
        run = trial.launch(call_answer, Own(list(partial_sums)), ranks=ranks, case=case)
        for rank, result in enumerate(run.results):
            unarranged = total.view(ranks, 2, -1, 4)[rank]
            mistakes = {
                "The collective splits dimension 0. Rearrange the tokens first.": unarranged
            }
            hint = diagnose(mistakes, "Compare your code with the three steps.")
            expect_close(result, total.chunk(ranks, 1)[rank], f"{case}: rank {rank}'s result", hint)
