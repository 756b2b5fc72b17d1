"""Lesson 03: memory use, activation recomputation, and low-precision formats."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from shardgrade.criteria import Check
from shardgrade.exercises.common import Answer, diagnose, is_sequence
from shardgrade.expect import Failure, expect, expect_close, expect_memory
from shardgrade.trial import Own, Trial
from shardlab.model import GPT, Config, token_loss
from shardlab.parallel.formats import FORMATS, Format, round_to
from shardlab.ranks import Run
from shardlab.trace import span

LESSON = "03_memory_and_precision"

memory = Check(name="step_memory", lesson=LESSON)
_GPT3 = Config(vocab=50257, positions=2048, layers=96, width=12288, heads=96)


def _estimate(answer: Answer, cases: list[tuple[int, ...]]) -> list[Any]:
    names = ("vocab", "positions", "layers", "width")
    return [answer(SimpleNamespace(**dict(zip(names, case))), *case[4:]) for case in cases]


@cache
def _saved_bytes(config: Config, batch: int, seq: int) -> int:
    """Measure the bytes that autograd saves for the backward pass, not counting the weights."""
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        model, tokens = GPT(config), torch.zeros(batch, seq, dtype=torch.long)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            token_loss(model(tokens), tokens)
    weights = {param.untyped_storage().data_ptr() for param in model.parameters()}
    return sum(size for address, size in saved.items() if address not in weights)


def _estimates(trial: Trial) -> list[tuple[Config, int, int, Any, str]]:
    cases = [
        (Config(64, 16, trial.vary(3, 2, 4), 64, 1), 2, 8),
        (Config(trial.vary(900, 700, 1100), 200, 1, 64, 1), trial.vary(3, 4, 5), 6),
        (_GPT3, 1, 2048),
    ]
    plain = [(c.vocab, c.positions, c.layers, c.width, batch, seq) for c, batch, seq in cases]
    pairs, found = trial.launch(_estimate, plain, ranks=1).results[0], []
    for case, numbers, pair in zip(cases, plain, pairs):
        numeric = is_sequence(pair, 2, of=(int, float))
        expect(numeric, f"Return two numbers, (state, activations), not {repr(pair)[:60]}.")
        label = "vocab {}, {} positions, {} blocks, h = {}, {} × {} tokens".format(*numbers)
        found.append((*case, pair, label))
    return found


def _expect_bytes(cases: list[tuple[str, float, float, Mapping[str, float]]], hint: str) -> None:
    """Each case is its name, the answer's bytes, the right ones, and those of known mistakes.

    A mistake is named only if it explains every case: in one, several come within 2%.
    """
    for what, got, right, mistakes in cases:
        if not abs(got / right - 1) <= 0.02:
            misses = {
                text: max(abs(said / sizes[text] - 1) for _, said, _, sizes in cases)
                for text in mistakes
            }
            nearest = min(misses, key=misses.__getitem__)
            hint = nearest if misses[nearest] < 0.02 else hint
            raise Failure(f"{what}: you predict {got:,.0f} bytes instead of {right:,.0f}.\n{hint}")


@memory.criterion("the model state, within 2%", points=2)
def state(trial: Trial) -> None:
    cases: list[Any] = []
    for config, _, _, (got, _), case in _estimates(trial):
        count, table = config.parameters, config.vocab * config.width
        mistakes = {
            "That is 12 bytes per parameter. Count weights, gradients and two moments.": 12 * count,
            "That counts only the weights.": 4 * count,
            "The output layer reuses the embedding matrix, so count it once.": 16 * (count + table),
        }
        cases.append((case, got, 16 * count, mistakes))
    _expect_bytes(cases, "Count the blocks and both embeddings, at 16 bytes per parameter.")


@memory.criterion("the activations, within 2% of a measurement", points=2)
def activations(trial: Trial) -> None:
    cases: list[Any] = []
    for config, batch, seq, (_, got), case in _estimates(trial)[:2]:
        right, tokens = _saved_bytes(config, batch, seq), batch * seq
        of_loss, of_head = 4 * tokens * config.vocab, 8 * tokens * config.width
        mistakes = {
            "That counts numbers, and each number takes 4 bytes.": right / 4,
            "The loss saves one number per vocabulary entry for each token.": right - of_loss,
            "The last norm and the output layer save their inputs.": right - of_head,
        }
        cases.append((case, got, right, mistakes))
    _expect_bytes(cases, "Add up the saved numbers per token, layer by layer.")


recompute = Check(name="Recompute", lesson=LESSON, forbid=["torch.utils.checkpoint"])
_WIDER = 32


def _mlps(weights: Tensor) -> list[nn.Module]:
    _, inner, width = weights.shape
    with torch.random.fork_rng(devices=[]):
        mlp = nn.Sequential(
            nn.Linear(width, inner, False), nn.Tanh(), nn.Linear(inner, width, False)
        )
    mlp.load_state_dict({"0.weight": weights[0] / 2, "2.weight": weights[1].T / 8})
    return [mlp, mlp]  # used twice, so its gradients must add up


def _through(answer: Any, weights: Tensor, x: Tensor) -> list[Tensor | None]:
    y, mlps = x.requires_grad_(), _mlps(weights)
    with span("forward"):
        for mlp in mlps:
            y = answer.apply(mlp, y)
    y.square().sum().backward()
    return [y.detach(), x.grad, *(param.grad for param in mlps[0].parameters())]


def _run_mlps(trial: Trial) -> tuple[Any, Tensor, Tensor]:
    weights, x = trial.randn(2, 4 * _WIDER, 4), trial.randn(trial.vary(512, 500, 600), 4)
    return trial.launch(_through, weights, x, ranks=1), weights, x


@recompute.criterion("the output and all gradients", points=2)
def recomputed_gradients(trial: Trial) -> None:
    run, weights, x = _run_mlps(trial)
    with torch.enable_grad():
        right = _through(SimpleNamespace(apply=lambda module, x: module(x)), weights, x)
    inner = "`backward` must run the module again, and backpropagate `grad` through it."
    parts = {"the output": "", "the gradient of x": inner}
    parts |= dict.fromkeys(
        ["the first weight's gradient", "the second weight's gradient"],
        inner + " Also add the parameters' gradients to .grad. The module is used twice.",
    )
    for (what, hint), got, expected in zip(parts.items(), run.results[0], right):
        expect_close(got, expected, what, hint, rtol=1e-3, atol=1e-3)


@recompute.criterion("keeps only the input", points=2, after=recomputed_gradients)
def keeps_the_input(trial: Trial) -> None:
    run, _, x = _run_mlps(trial)
    forward = next(s for s in run.trace.spans[0] if s.name == "forward")
    held = forward.memory_after - forward.memory_before
    expect_memory(
        held < _WIDER * x.nbytes / 2,
        f"After two calls, {held:,} bytes are held, for inputs of {x.nbytes:,}.\n"
        "Does forward keep a graph, or something from inside the module?",
    )


def _dropped(answer: Any, seed: int) -> list[tuple[Tensor, Tensor | None]]:
    torch.manual_seed(seed)
    dropout, history = nn.Dropout(0.5), []
    for _ in range(2):
        inputs = [torch.ones(64, requires_grad=True) for _ in range(2)]
        outputs = [answer.apply(dropout, x) for x in inputs]
        torch.stack(outputs).sum().backward()
        history += [(y.detach(), x.grad) for x, y in zip(inputs, outputs)]
    return history


@recompute.criterion(
    "dropout repeats its mask, and later calls get new masks", points=2, after=recomputed_gradients
)
def same_mask(trial: Trial) -> None:
    history = trial.launch(_dropped, trial.seed, ranks=1).results[0]

    def hint(grad: Tensor) -> str:
        is_a_mask = set(grad.tolist()) == {0, 2}
        advice = "The second forward pass drew another mask. Restore the saved random state."
        return advice if is_a_mask else ""

    for y, grad in history:  # for an input of ones, both are the mask
        expect_close(grad, y, "with dropout, the gradient of x", hint)
    masks = [tuple(y.tolist()) for y, _ in history]
    expect(masks[0] != masks[1], "Two calls in a row have the same mask. Each needs a new one.")
    expect(
        len(set(masks)) == len(masks),
        "A later call repeats an earlier call's mask. After recomputing, the random state "
        "must go back to what it was at the start of `backward`.",
    )


segments = Check(name="plan_segments", lesson=LESSON)


def _longest_last(blocks: int, cost: int, budget: int) -> int | None:
    """Return the longest possible last segment, by trying every number of segments."""
    for count in range(1, blocks + 1):
        rooms = [(budget - index) // cost for index in range(count)]
        if min(rooms) >= 1 and sum(rooms) >= blocks:
            return min(rooms[-1], blocks - count + 1)
    return None


def _equal_segments_fit(blocks: int, cost: int, budget: int) -> bool:
    counts = range(1, blocks + 1)
    return any(count - 1 + cost * math.ceil(blocks / count) <= budget for count in counts)


def _plans(trial: Trial) -> list[tuple[str, Any, tuple[int, int, int]]]:
    cases = [
        (5, 4, 13),
        (4, 16, 64),
        (3, 2, 100),
        (12, 16, 26),
        (12, 16, 27),
        (3, 16, 15),
        (10, 1, 4),
    ]
    for _ in range(40):
        blocks, cost = trial.rng.randint(2, 200), trial.rng.choice([1, 2, 4, 16])
        tightest = int((2 * blocks * cost) ** 0.5)
        cases.append((blocks, cost, trial.rng.randint(tightest, 3 * tightest)))
    return [(f"plan_segments{case}", plan, case) for case, plan in zip(cases, trial.call(cases))]


@segments.criterion("a plan that fits, whenever there is one", points=2)
def fits(trial: Trial) -> None:
    for call, plan, (blocks, cost, budget) in _plans(trial):
        if plan is None:
            hint = "\nSegments can have different lengths. Earlier segments have more room."
            hint = "" if _equal_segments_fit(blocks, cost, budget) else hint
            expect(_longest_last(blocks, cost, budget) is None, f"{call}: a plan exists.{hint}")
            continue
        lengths = isinstance(plan, (list, tuple)) and all(type(n) is int and n > 0 for n in plan)
        expect(lengths, f"{call} is {repr(plan)[:60]}, not a list of positive lengths.")
        expect(sum(plan) == blocks, f"{call} is {plan}, which has {sum(plan)} blocks.")
        peak = max(index + cost * length for index, length in enumerate(plan))
        hint = "\nThe earlier segments' inputs count too." if cost * max(plan) <= budget else ""
        expect(peak <= budget, f"{call} is {plan}, which peaks at {peak}.{hint}")


@segments.criterion("the least recomputation", points=2, after=fits)
def least(trial: Trial) -> None:
    for call, plan, case in _plans(trial):
        best = _longest_last(*case)
        if plan and best and plan[-1] < best:
            raise Failure(
                f"{call} recomputes {case[0] - plan[-1]} blocks, and {case[0] - best} are enough.\n"
                "Only the last segment is not recomputed. Is it as long as it can be?"
            )


rounding = Check(name="round_float", lesson=LESSON)


def _numbers(trial: Trial, of: Format) -> dict[str, Tensor]:
    def uniform(count: int) -> Tensor:
        return torch.rand(count, generator=trial.generator, dtype=torch.float64)

    low, high = of.smallest_normal, of.largest
    normal = low * (high / low) ** uniform(40)
    below = round_to(normal, of).clamp(max=high / 2).clamp(min=low)
    signs = torch.tensor([1.0, -1.0]).repeat(20)
    vanishing = torch.tensor([0, of.smallest / 2, 1e-300], dtype=torch.float64)
    return {
        "normal": normal * signs,
        "ties": (below + below.log2().floor().exp2() * of.epsilon / 2) * signs,
        "small": torch.cat([low * uniform(40) * signs, vanishing]),
        "large": high * (1 + 3 * uniform(40) ** 4) * signs,
    }


def _expect_rounded(trial: Trial, kind: str, hint: str) -> None:
    formats = {name: of for name, of in reversed(FORMATS.items()) if of.bits < 32}
    formats["a format of E3M4"] = Format(3, 4)
    inputs = [
        (name, of, *part) for name, of in formats.items() for part in _numbers(trial, of).items()
    ]
    results = trial.call([(x, of.exponent, of.mantissa, of.largest) for _, of, _, x in inputs])
    for (name, of, which, x), got in zip(inputs, results):
        shaped = isinstance(got, Tensor) and got.shape == x.shape
        expect(shaped, f"Return a tensor of x's shape, not {repr(got)[:60]}.")
        if which == kind:
            expected = round_to(x, of, saturate=True).tolist()
            for number, value, right in zip(x.tolist(), got.tolist(), expected):
                message = f"{name}: {number:.9g} became {value:.9g}, not {right:.9g}.\n{hint}"
                expect(value == right, message)


@rounding.criterion("ordinary numbers of either sign, in nine formats", points=2)
def ordinary(trial: Trial) -> None:
    _expect_rounded(trial, "normal", "Take the nearest multiple of the gap, which depends on |x|.")


@rounding.criterion("ties go to even", points=1, after=ordinary)
def ties(trial: Trial) -> None:
    _expect_rounded(trial, "ties", "This is a tie. Take the even multiple of the gap.")


@rounding.criterion("subnormals and zero", points=1, after=ordinary)
def subnormals(trial: Trial) -> None:
    _expect_rounded(trial, "small", "Below the lowest power, the gap stops shrinking.")


@rounding.criterion("stops at the largest value", points=1, after=ordinary)
def saturates(trial: Trial) -> None:
    _expect_rounded(trial, "large", "Beyond ±largest, the result is ±largest.")


mixed = Check(name="mixed_step", lesson=LESSON, forbid=["torch.amp.grad_scaler.GradScaler"])


def _mixed(answer: Answer, cases: list[tuple[Tensor, Tensor, bool, float, float]]) -> list[Any]:
    """Each loss is linear, so `slopes[step, microbatch]` is its gradient."""
    results = []
    for start, slopes, is_bf16, scale, lr in cases:
        masters = [row.clone().requires_grad_() for row in start]
        params: list[Tensor] = [
            nn.Parameter(row.to(torch.bfloat16 if is_bf16 else torch.float16)) for row in start
        ]
        optimizer, verdicts = torch.optim.SGD(masters, lr), []
        for microbatches in slopes:
            losses = ((torch.stack(params).float() * slope).sum() for slope in microbatches)
            verdicts.append(bool(answer(params, masters, optimizer, losses, scale)))
        results.append((torch.stack(masters).detach(), torch.stack(params).detach(), verdicts))
    return results


def _launch_mixed(trial: Trial, cases: list[Any], ranks: int, case: str) -> Run:
    own = [[(start, slopes[:, r], *rest) for start, slopes, *rest in cases] for r in range(ranks)]
    travels = sum(start.nbytes for start, *_ in cases) // 2  # once, in 16 bits
    return trial.launch(_mixed, Own(own), ranks=ranks, case=case, travels=travels)


def _outcome(trial: Trial, name: str) -> tuple[list[Any], Tensor, Tensor]:
    """Run the case `name`. Return each rank's result, the initial weights, and the true updates."""
    ranks, n = trial.vary(3, 2, 4), 5
    ones = torch.ones(2, n)

    def slopes(steps: int, microbatches: int) -> Tensor:
        shape = (steps, ranks, microbatches, 2, n)
        return torch.randint(8, 32, shape, generator=trial.generator) / 16  # exact in 16 bits

    cases = {
        "plain": (trial.randn(2, n).half().float(), slopes(2, 2), False, 8.0, 0.125),
        "tiny updates": (ones, slopes(8, 1), True, 1.0, 2.0**-12),
        "tiny gradients": (ones, slopes(1, 1) * 2.0**-28, False, 2.0**24, 2.0**26),
        "long sums": (ones, torch.cat([slopes(1, 1) * 1024, slopes(1, 8)], 2), True, 1.0, 2.0**-10),
    }
    run = _launch_mixed(trial, list(cases.values()), ranks, f"{ranks} ranks")
    start, slope, *_, lr = cases[name]
    index = list(cases).index(name)
    return [result[index] for result in run.results], start, -lr * slope.mean(1)


def _expect_masters(results: list[Any], right: Tensor, hint: str | Callable[[Tensor], str]) -> None:
    for rank, (masters, _, _) in enumerate(results):
        expect_close(masters, right, f"rank {rank}'s master weight", hint, rtol=1e-5)


@mixed.criterion("two steps of two microbatches", points=2)
def steps(trial: Trial) -> None:
    hint = (
        "The gradient is the sum over this step's microbatches, averaged over the ranks and "
        "divided by the scale. Count each microbatch once, and clear the old gradients."
    )
    results, start, updates = _outcome(trial, "plain")
    _expect_masters(results, start + updates.sum((0, 1)), hint)
    for masters, params, verdicts in results:
        expect_close(params, masters.half(), "a 16-bit weight", "Copy its master weight into it.")
        expect(all(verdicts), "Nothing overflowed, so return True.")


@mixed.criterion("tiny updates add up", points=1, after=steps)
def tiny_updates(trial: Trial) -> None:
    results, start, updates = _outcome(trial, "tiny updates")
    text = "Each update is less than half of bf16's gap. Do you round the master weight?"
    kept = start, start + updates[-1].sum(0)  # none of the updates, or only the last
    hint = diagnose({text: kept}, rtol=1e-5)
    _expect_masters(results, start + updates.sum((0, 1)), hint)


@mixed.criterion("tiny gradients survive in fp16", points=1, after=steps)
def tiny_gradients(trial: Trial) -> None:
    results, start, updates = _outcome(trial, "tiny gradients")
    text = "Gradients of about 4e-9 became 0. Scale the loss, and divide by the scale in fp32."
    _expect_masters(results, start + updates.sum((0, 1)), diagnose({text: start}))


@mixed.criterion("long sums keep their small values", points=1, after=steps)
def long_sums(trial: Trial) -> None:
    results, start, updates = _outcome(trial, "long sums")
    text = "Small gradients after a large one were lost. Are the microbatches summed in 16 bits?"
    both = "The sums over microbatches and over ranks must both be made in fp32."
    hint = diagnose({text: start + updates[0, 0]}, both)
    _expect_masters(results, start + updates.sum((0, 1)), hint)


@mixed.criterion("all ranks skip the update if one overflows", points=2, after=steps)
def overflow(trial: Trial) -> None:
    start, slopes = torch.ones(2, 3), torch.ones(2, 3, 2, 2, 3)
    slopes[0, trial.vary(1, 0, 2), 0, 1, 2] = 1e4
    both_ways = slopes.clone()
    both_ways[0, :, 1] = 2 - slopes[0, :, 0]
    case = "3 ranks, of which one overflows in the first of two steps"
    cases = [(start, these, False, 64.0, 0.125) for these in (slopes, both_ways)]
    run = _launch_mixed(trial, cases, 3, case)
    if_it_stepped = [
        "An infinite or NaN gradient on one rank must stop every rank's update.",
        "One microbatch gave +inf and the next -inf. What is their sum, and is it finite?",
    ]
    if_it_skipped_twice = "Nothing overflows in the second step. Is a gradient left from the first?"
    for index, reason in enumerate(if_it_stepped):
        for rank, results in enumerate(run.results):
            masters, _, verdicts = results[index]
            advice = reason if verdicts[0] else if_it_skipped_twice
            message = f"{case}: rank {rank} returned {verdicts}, not [False, True].\n{advice}"
            expect(verdicts == [False, True], message)
            hint = "Only the second step should have changed it."
            expect_close(masters, start - 0.25, f"{case}: rank {rank}'s master weight", hint)
