"""Lesson 10's warm-up: the forward pass of a tensor-parallel MLP."""

import torch
import torch.nn.functional as F

from shardgrade.criteria import Check
from shardgrade.exercises.common import call_answer, diagnose
from shardgrade.expect import expect_close
from shardgrade.trial import Own, Trial

CHECK = Check(name="mlp_forward", lesson="10_tensor_parallel")


@CHECK.criterion("the output matches the unsharded MLP", points=0)
def matches(trial: Trial) -> None:
    x, up, down = (trial.randn(*shape, dtype=torch.float64) for shape in [(3, 4), (4, 6), (6, 4)])
    for ranks in 2, 3:
        ups, downs = up.chunk(ranks, 1), down.chunk(ranks)
        run = trial.launch(call_answer, x, Own(ups), Own(downs), ranks=ranks, case=f"{ranks} ranks")
        for rank, result in enumerate(run.results):
            partial_sum = F.gelu(x @ ups[rank]) @ downs[rank]
            mistakes = {
                "That is only this rank's partial sum. All-reduce it.": partial_sum,
                "GELU is missing between the two matmuls.": x @ up @ down,
            }
            hint = diagnose(mistakes, "Compare your code with the four steps of the forward pass.")
            what = f"{ranks} ranks: rank {rank}'s output"
            expect_close(result, F.gelu(x @ up) @ down, what, hint)
