"""Lesson 05: GPipe's schedule, its simulation and its step, and GPT-2's layers for torchgpipe."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor, nn

from shardgrade.criteria import Check
from shardgrade.exercises.common import Answer, diagnose
from shardgrade.exercises.pipelines import (
    STEP_CALLS,
    TORCH_PIPELINING,
    RankStep,
    Step,
    brief,
    expect_boundary_bytes,
    expect_steps,
    one_stage_per_rank,
)
from shardgrade.expect import expect, expect_close
from shardgrade.trial import Trial
from shardlab.model import GPT, Config, save_gpt2
from shardlab.schedule import Costs, Deadlock, Schedule, Simulation, generate, simulate

LESSON = "05_gpipe"

row = Check(name="gpipe_row", lesson=LESSON)


def _gpipes(trial: Trial) -> Iterator[tuple[str, Simulation]]:
    return one_stage_per_rank(trial, [(2, 3), (4, trial.vary(12, 11, 13)), (3, 1), (1, 2), (5, 2)])


@row.criterion("the schedule is valid", points=1)
def valid(trial: Trial) -> None:
    list(_gpipes(trial))


@row.criterion("all forward passes come first, with GPipe's makespan", points=1, after=valid)
def fills_then_drains(trial: Trial) -> None:
    for case, result in _gpipes(trial):
        p, m = result.schedule.ranks, result.schedule.microbatches
        for rank in range(p):
            kinds = "".join(action.kind for action in result.schedule.actions(rank))
            message = f"{case}: rank {rank} runs {kinds}. Every F must come first."
            expect(kinds == "F" * m + "B" * m, message)
        expect(
            result.makespan == 3 * (m + p - 1),
            f"{case}: the step takes {result.makespan}, not {3 * (m + p - 1)}.\n"
            "Do all ranks take the microbatches in the same order?",
        )


times = Check(name="finish_times", lesson=LESSON, forbid=["shardlab.schedule.simulator"], seconds=6)


def _expect_times(trial: Trial, schedules: list[Schedule], uneven: bool, case: str = "") -> None:
    def costs(p: int, even: int) -> list[int]:
        return [trial.rng.randint(1, 9) if uneven else even for _ in range(p)]

    cases = [(s.order, costs(s.ranks, 1), costs(s.ranks, 2)) for s in schedules]
    for schedule, (rows, F, B), got in zip(schedules, cases, trial.call(cases, case)):
        try:
            result = simulate(schedule, Costs(F=F, B=B))
        except Deadlock as deadlock:
            result = deadlock.so_far
        what = f"schedule {brief(rows)}, forward {F}, backward {B}"
        expect(isinstance(got, dict), f"{what}: it returned {brief(got)}, not a dict.")
        named = all(isinstance(key, str) for key in got)
        expect(named, f'{what}: its keys are {brief(list(got))}, not strings such as "0F0".')
        expected = {a: end for own, ends in zip(rows, result.ends) for a, end in zip(own, ends)}
        for action in sorted(expected, key=expected.__getitem__):
            needs_a_later_rank = "B" in action and action not in rows[-1]
            hint = " Do you come back to a rank that had to wait?" if needs_a_later_rank else ""
            expect(action in got, f"{what}: {action} is missing.{hint}")
            source = "F on the previous stage" if "F" in action else "B on the next stage"
            advice = (
                f"Everything that ends earlier is right. {action} starts once its rank is free and "
                f"the same microbatch's {source}, if there is one, has ended. It takes its own "
                f"stage's time, from `{'forward' if 'F' in action else 'backward'}`."
            )
            expect_close(got[action], expected[action], f"{what}: the end of {action}", advice)
        extra = [action for action in got if action not in expected]
        expect(not extra, f"{what}: {brief(extra)} can never run, and must be left out.")


@times.criterion("the times of GPipe and the naive schedule are right", points=2)
def times_gpipe(trial: Trial) -> None:
    shapes = [("gpipe", 2, 2), ("naive", 3, 2), ("gpipe", 4, trial.vary(12, 11)), ("gpipe", 1, 2)]
    _expect_times(trial, [generate(*shape) for shape in shapes], uneven=False)


@times.criterion("unequal stages and other orders work", points=1, after=times_gpipe)
def times_anything(trial: Trial) -> None:
    schedules = [generate(name, p, 4) for name in ("gpipe", "1f1b") for p in (2, 3, 5)]
    _expect_times(trial, [*schedules, generate("looped-bfs", 3, 3, 1)], uneven=True)


@times.criterion("the simulation stops at a deadlock", points=1, after=times_gpipe)
def times_deadlock(trial: Trial) -> None:
    stuck = Schedule.parse(["0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1"])
    _expect_times(trial, [stuck], uneven=False, case="a schedule that deadlocks")


step = Check(name="gpipe_step", lesson=LESSON, forbid=TORCH_PIPELINING, calls=STEP_CALLS)


def _stepped(trial: Trial) -> list[RankStep]:
    m = trial.vary(3, 4, 5)
    on_two = expect_steps(trial, ranks=2, steps=[Step(2 * m, m)])
    return on_two + expect_steps(trial, ranks=3, steps=[Step(4, 2)])


@step.criterion("the loss and gradients match the single-device baseline", points=3)
def steps(trial: Trial) -> None:
    _stepped(trial)


@step.criterion(
    "unequal microbatches, padding, existing gradients and a single rank work",
    points=2,
    after=steps,
)
def steps_anything(trial: Trial) -> None:
    batch = trial.vary(8, 7, 10)
    uneven = [Step(batch, 3), Step(6, 4), Step(6, 3, padded=True), Step(2, 1)]
    expect_steps(trial, ranks=3, steps=uneven)
    expect_steps(trial, ranks=1, steps=[Step(4, 2), Step(4, 2, accumulates=True)])


@step.criterion("the order is GPipe's, with one message per microbatch", points=1, after=steps)
def step_order(trial: Trial) -> None:
    outcomes = _stepped(trial)
    expect_boundary_bytes(outcomes)
    for case, (_, m, _, _), rank, ranks, order, sent, _, events, _ in outcomes:
        assert m is not None
        wanted = "F" * m + "B" * m
        expect(order == wanted, f"{case}: rank {rank} ran {order}, and GPipe runs {wanted}.")
        expect(
            len(sent) == m * ((rank > 0) + (rank < ranks - 1)),
            f"{case}: rank {rank} sent {len(sent)} messages. Send each result when it is ready.",
        )
        for letter, what in ("s", "sends"), ("r", "waits for"):
            expect(
                letter * m not in events,
                f"{case}: rank {rank} {what} {m} messages with no pass between them, so the ranks "
                "take turns.\nReceive, compute and send a microbatch before the next one.",
            )


step.safe_on_nccl(points=1, after=steps)

layers = Check(name="gpt2_layers", lesson=LESSON, seconds=60)


def _try_layers(answer: Answer, weights: dict, blocks: int, tokens: Tensor) -> dict:
    from transformers import GPT2Config, GPT2LMHeadModel

    report: dict[str, Any] = {}
    for attention in "sdpa", "eager":
        sizes = {"vocab_size": 11, "n_positions": 9, "n_embd": 8, "n_head": 4, "n_layer": blocks}
        config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, attn_implementation=attention)
        config.embd_pdrop = 0.5
        model = GPT2LMHeadModel(config).eval()
        model.load_state_dict(weights, strict=False)  # the tied head is not among them
        values = sum(p.numel() for p in model.parameters())
        result = answer(model)
        if not isinstance(result, nn.Sequential):
            return {"type": type(result).__name__}
        x, shapes = tokens, []
        for layer in result.eval():
            x = layer(x)
            shapes.append(tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__)
            if shapes[-1] not in [(*tokens.shape, 8), (*tokens.shape, 11)]:
                break
        params = [p for layer in result for p in layer.parameters() if p.requires_grad]
        report[attention] = {
            "layers": len(result),
            "shapes": shapes,
            "logits": x.detach() if isinstance(x, Tensor) else None,
            "shared": len(params) - len({p.data_ptr() for p in params}),
            "missing": values + 11 * 8 - sum(p.numel() for p in params),
            "drops": shapes[:1] == [(*tokens.shape, 8)] and not result.train()[0](tokens).all(),
        }
    return report


def _layered(trial: Trial, attention: str) -> dict:
    blocks, tokens = trial.vary(2, 3), torch.randint(11, (3, 5), generator=trial.generator)
    model = GPT(Config(vocab=11, positions=9, layers=blocks, width=8, heads=4))
    model.requires_grad_(False)
    for param in model.parameters():
        param.copy_(trial.randn(*param.shape) / 2)
    with TemporaryDirectory() as folder:  # the same weights under Hugging Face's names
        save_gpt2(model.config, model.get_parameter, folder)
        weights = dict(sorted(load(Path(folder, "model.safetensors").read_bytes()).items()))
    report = trial.launch(_try_layers, weights, blocks, tokens, ranks=1).results[0]
    expect("type" not in report, f"It returned a {report.get('type')}, not an nn.Sequential.")
    own = report[attention]
    expect(
        own["layers"] == blocks + 2,
        f"{blocks} blocks gave {own['layers']} layers, not {blocks + 2}: the embedding, one for "
        "each block, and the head.",
    )
    for number, (got, wanted) in enumerate(zip(own["shapes"], [8] * (blocks + 1) + [11])):
        indexed = 1 <= number <= blocks and got == (5, wanted)
        hint = (
            "\nA GPT2Block returns a tensor, so output[0] drops the batch axis." if indexed else ""
        )
        message = f"Layer {number} returned {got}, not a tensor of shape {(3, 5, wanted)}.{hint}"
        expect(got == (3, 5, wanted), message)
    body = nn.Sequential(*model.blocks)
    mistakes = {
        "That leaves out the position embedding.": model.head(body(model.embed.tokens(tokens))),
        "That leaves out the final norm.": model.head.out(body(model.embed(tokens))),
    }
    return own | {"expected": model(tokens), "mistakes": mistakes}


@layers.criterion("the logits match the model's", points=2)
def same_logits(trial: Trial) -> None:
    own = _layered(trial, "sdpa")
    advice = diagnose(own["mistakes"])
    expect_close(own["logits"], own["expected"], "The logit", advice, atol=1e-4)


@layers.criterion("the layers are also causal with eager attention", points=1, after=same_logits)
def causal(trial: Trial) -> None:
    own = _layered(trial, "eager")
    advice = "With sdpa the logits are right. An eager block is not causal without a mask."
    expect_close(own["logits"], own["expected"], "The logit", advice, atol=1e-4)


@layers.criterion(
    "the layers train like the model, and share no weights", points=1, after=same_logits
)
def unshared(trial: Trial) -> None:
    own = _layered(trial, "sdpa")
    message = "Two layers share a weight, which torchgpipe refuses: untie the head."
    expect(not own["shared"], message)
    expect(
        own["missing"] <= 0,
        f"{own['missing']} weights are not trainable parameters of any layer. A module must be an "
        "attribute of its layer to move and train with it.",
    )
    expect(own["drops"], "In training mode the first layer zeroes nothing. Is `drop` applied?")
