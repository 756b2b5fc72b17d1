"""Lesson 02: the five parts of DistributedDataParallel."""

import math
import random
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardgrade.criteria import Check
from shardgrade.exercises.common import SUBGROUP, THREE, TWO, Answer, diagnose, mark
from shardgrade.expect import expect, expect_close
from shardgrade.trial import Own, RankGroup, Trial
from shardlab.model import IGNORE, token_loss
from shardlab.ranks import Run
from shardlab.trace import span

LESSON = "02_data_parallel"
TORCH_VERSIONS = [
    "torch.nn.parallel.DistributedDataParallel",
    "torch.distributed.utils._sync_module_states",
]


def _expect_one_all_reduce(run: Run, nbytes: int, advice: str) -> None:
    ranks = len(run.results)
    allowed, sent = 2 * (ranks - 1) / ranks * nbytes, sum(run.trace.bytes_sent) / ranks
    expect(
        sent <= 1.05 * allowed + 64,
        f"{ranks} ranks: a rank sent {sent:,.0f} bytes. One all-reduce of the gradients needs "
        f"{allowed:,.0f}.\n{advice}",
    )


sampler = Check(
    name="epoch_shard",
    lesson=LESSON,
    forbid=["torch.utils.data.distributed.DistributedSampler"],
    calls=[],
)


def _shards(answer: Answer, cases: list[tuple[int, int, int]]) -> list[list[Any]]:
    def as_rank(size: int, epoch: int, rank: int, ranks: int) -> Any:
        torch.manual_seed(1000 + rank)
        random.seed(1000 + rank)
        return answer(size, epoch, rank, ranks)

    return [[as_rank(size, epoch, r, ranks) for r in range(ranks)] for size, epoch, ranks in cases]


def _epochs(trial: Trial) -> list[tuple[tuple[int, int, int], list[list[int]]]]:
    size = trial.vary(50, 47, 62)
    cases = [(12, 0, 2), (12, 0, 3), (trial.vary(10, 9, 13), 1, 4), (2, 0, 3), (5, 0, 1)]
    cases += [(size, epoch, 3) for epoch in range(3)]
    return list(zip(cases, trial.launch(_shards, cases, ranks=1).results[0]))


def _cover_hint(size: int, shards: list[list[int]]) -> str:
    seen, ranks = sum(shards, []), len(shards)
    distinct = set(seen)
    if not distinct <= set(range(size)):
        return f"The examples are numbered from 0 to {size - 1}."
    if ranks > 1 and all(shard == shards[0] for shard in shards):
        return "Every rank reads the same list."
    if len(distinct) == len(seen) == size - size % ranks:
        return "Some examples are missing. Do you drop the remainder?"
    if len(distinct) == size and len(seen) == ranks * math.ceil(size / ranks):
        return "Some examples are repeated. Do not pad the shards to equal length."
    if len(distinct) < len(seen) == size:
        return "The ranks must all shuffle in the same way, and take shards that do not overlap."
    return ""


@sampler.criterion("every example is read once, in nearly equal shards", points=2)
def covers(trial: Trial) -> None:
    for (size, _, ranks), shards in _epochs(trial):
        case = f"{size} examples on {ranks} ranks"
        plain = all(isinstance(s, list) and all(type(i) is int for i in s) for s in shards)
        expect(plain, f"{case}: return a list of ints, not {repr(shards[0])[:60]}.")
        seen, lengths = sorted(sum(shards, [])), [len(shard) for shard in shards]
        hint = _cover_hint(size, shards)
        expect(seen == list(range(size)), f"{case}: together they read {seen}.\n{hint}".strip())
        message = f"{case}: the lengths {lengths} differ by more than one."
        expect(max(lengths) - min(lengths) <= 1, message)


@sampler.criterion("a new shuffle in each epoch", points=1, after=covers)
def reshuffles(trial: Trial) -> None:
    shares = [shards[0] for _, shards in _epochs(trial)[-3:]]
    message = "Rank 0 reads the same list in two epochs. Does the shuffle depend on the epoch?"
    expect(shares[0] != shares[1] != shares[2], message)
    expect(
        set(shares[0]) != set(shares[1]),
        "Rank 0 always gets the same examples. Shuffle first, and then take this rank's shard.",
    )
    strides = {after - before for before, after in zip(shares[1], shares[1][1:])}
    expect(len(strides) > 2, f"Rank 0 reads {shares[1]}. These are evenly spaced, not shuffled.")


start = Check(name="broadcast_model", lesson=LESSON, forbid=TORCH_VERSIONS)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def _unique_model(seed: int) -> nn.Module:
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))
    model[2].requires_grad_(False)
    model.register_buffer("table", torch.empty(3), persistent=False)
    generator = torch.Generator().manual_seed(seed)  # the judge's threads share the global one
    for tensor in filter(torch.is_floating_point, _tensors(model).values()):
        tensor.detach().uniform_(generator=generator)
    return model


def _broadcast(answer: Answer, group: Any, seed: int) -> dict[str, Tensor]:
    model = _unique_model(seed)
    tensors = _tensors(model)  # taken before the call, since the answer must work in place
    answer(model, group)
    return {name: tensor.detach() for name, tensor in tensors.items()}


def _expect_broadcast(trial: Trial, hints: dict[str, str], *, group: RankGroup) -> None:
    seeds = random.Random(trial.seed).sample(range(2**31), 3)
    with torch.random.fork_rng(devices=[]):
        first = _tensors(_unique_model(seeds[group.members[0]]))
    travels = (group.size - 1) * first["0.weight"].nbytes
    run = trial.launch_group(_broadcast, Own(seeds), group=group, travels=travels)
    for rank in group.members:
        for name, hint in hints.items():
            what = f"{group}: rank {rank}'s {name}"
            expect_close(run.results[rank][name], first[name].detach(), what, hint)


_TRAINABLE = dict.fromkeys(["0.weight", "0.bias"], "Overwrite it in place with group rank 0's.")


@start.criterion("copies the first rank's parameters", points=1)
def copies(trial: Trial) -> None:
    _expect_broadcast(trial, _TRAINABLE, group=THREE)


@start.criterion("copies frozen parameters and buffers", points=1, after=copies)
def copies_everything(trial: Trial) -> None:
    hints = {"2.weight": "This parameter is frozen.", "1.running_mean": "This tensor is a buffer."}
    hints["table"] = "This buffer is not persistent, so state_dict() leaves it out."
    _expect_broadcast(trial, hints, group=THREE)


@start.criterion("works in a group without rank 0", points=1, after=copies)
def copies_in_a_group(trial: Trial) -> None:
    _expect_broadcast(trial, _TRAINABLE, group=SUBGROUP)


class _Branching(nn.Module):
    """Four layers of one shape. With `skip`, the third is unused."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        width = weights.shape[-1]
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in weights)
        for layer, weight in zip(self.layers, weights):
            layer.load_state_dict({"weight": weight[1:] / width**0.5, "bias": weight[0]})

    def forward(self, x: Tensor, skip: bool) -> Tensor:
        for number, layer in enumerate(self.layers):
            x = x if skip and number == 2 else layer(x).tanh()
            if number == 0 and x.requires_grad:
                x.register_hook(lambda _: mark("the first layer's backward"))
        return x.square().sum()


def _grads(model: nn.Module) -> dict[str, Tensor | None]:
    return {
        name: None if p.grad is None else p.grad.clone() for name, p in model.named_parameters()
    }


def _own_gradients(weights: Tensor, x: Tensor, skip: bool) -> dict[str, Tensor]:
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        model = _Branching(weights)
        model(x, skip).backward()
    return {
        n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in model.named_parameters()
    }


def _expect_mean(
    got: Any,
    own: list[dict[str, Tensor]],
    index: int,
    what: str,
    advice: str,
    frozen: tuple[str, ...] = (),
) -> None:
    ranks = len(own)
    totals = {name: torch.stack([grads[name] for grads in own]).sum(0) for name in own[0]}
    for name, total in totals.items():
        if name.startswith(frozen):
            expect(got[name] is None, f"{what}: {name} is frozen, but it has a gradient.")
            continue
        wrong_count = f"The sum is divided by the wrong number: this group has {ranks} ranks."
        too_early = f"It is all zeros. Was it sent before the backward pass computed it? {advice}"
        mistakes: dict[str, Any] = {
            "That is the sum. Divide it by the number of ranks.": total,
            wrong_count: [total / n for n in (2, 3, 4)],
            "That is still this rank's local gradient.": own[index][name],
            too_early.strip(): 0 * total,
        }
        for other in totals:
            swapped = f"That is the mean for {other}. Do you unpack it into the wrong parameter?"
            mistakes[swapped] = totals[other] / ranks
        expect(got[name] is not None, f"{what}: {name} has no gradient.\n{advice}".strip())
        hint = diagnose(mistakes, advice)
        expect_close(got[name], total / ranks, f"{what}: the gradient of {name}", hint)


def _problem(trial: Trial) -> tuple[Tensor, Tensor]:
    """Return weights, and inputs indexed by step and rank."""
    width = trial.vary(12, 11, 13)
    return trial.randn(4, width + 1, width), trial.randn(2, 4, 3, width)


mean = Check(name="average_gradients", lesson=LESSON, forbid=TORCH_VERSIONS)
_UNUSED = "Rank 1 does not use layers.2. A missing gradient counts as zeros, and is still sent."


def _average(answer: Answer, group: Any, weights: Tensor, x: Tensor, awkward: bool) -> Any:
    """If `awkward`, the first layer is frozen, and rank 1 does not use the third."""
    model = _Branching(weights)
    model.layers[0].requires_grad_(not awkward)
    model(x, skip=awkward and dist.get_rank() == 1).backward()
    answer(model, group)
    return _grads(model)


def _expect_averaged(trial: Trial, *, group: RankGroup, awkward: bool = False) -> Run:
    trial.rewind()
    weights, (x, _) = _problem(trial)
    case = f"{group}, with an unused and a frozen layer" if awkward else str(group)
    run = trial.launch_group(
        _average, weights, Own(x), awkward, group=group, case=case, travels=weights.nbytes
    )
    own = [_own_gradients(weights, x[rank], awkward and rank == 1) for rank in group.members]
    for index, rank in enumerate(group.members):
        advice, frozen = (_UNUSED, ("layers.0",)) if awkward else ("", ())
        _expect_mean(run.results[rank], own, index, f"{case}, rank {rank}", advice, frozen)
    return run


@mean.criterion("the mean on 2 and 3 ranks, and in a group", points=2)
def averages(trial: Trial) -> None:
    for group in TWO, THREE, RankGroup(ranks=4, members=(1, 3)):
        _expect_averaged(trial, group=group)


@mean.criterion("unused and frozen parameters", points=2, after=averages)
def averages_odd_ones(trial: Trial) -> None:
    _expect_averaged(trial, group=THREE, awkward=True)


@mean.criterion("sends each gradient only once", points=1, after=averages_odd_ones)
def average_bytes(trial: Trial) -> None:
    nbytes = _problem(trial)[0][1:].nbytes
    run = _expect_averaged(trial, group=THREE, awkward=True)
    _expect_one_all_reduce(run, nbytes, "All-reduce each gradient once. Skip frozen parameters.")


batch = Check(name="batch_gradients", lesson=LESSON, forbid=TORCH_VERSIONS)
_VOCAB = 11


def _language_model(weights: Tensor) -> Any:
    embedding = nn.Embedding(*weights.shape[1:])
    model = nn.Sequential(embedding, nn.Linear(weights.shape[2], _VOCAB, False))
    model.load_state_dict({"0.weight": weights[0], "1.weight": weights[1] / 4})
    return model


def _mark_passes(module: nn.Module, inputs: Any, output: Tensor) -> None:
    if output.requires_grad:
        mark("forward")
        output.register_hook(lambda _: mark("backward"))


def _accumulate(answer: Answer, group: Any, weights: Tensor, share: list[Any]) -> Any:
    model = _language_model(weights)
    model.register_forward_hook(_mark_passes)
    loss = answer(model, share, group)
    return loss, model[1].weight.grad


def _expect_batch(trial: Trial, lengths: list[list[int]], *, group: RankGroup, case: str) -> Run:
    """Check one global batch. `lengths[rank]` has the real tokens in each of its microbatches."""
    trial.rewind()
    weights = trial.randn(2, _VOCAB, 16)

    def microbatch(length: int) -> tuple[Tensor, Tensor]:
        tokens, targets = torch.randint(_VOCAB, (2, 2, 6), generator=trial.generator)
        return tokens, targets.masked_fill(torch.arange(12).view(2, 6) >= length, IGNORE)

    shares = [[microbatch(length) for length in row] for row in lengths]
    own, travels = Own(shares, group.members), weights[1].nbytes
    run = trial.launch_group(_accumulate, weights, own, group=group, case=case, travels=travels)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        model = _language_model(weights)
        sums: Any = [[token_loss(model(x), y) for x, y in share] for share in shares]
        loss: Any = sum(map(sum, sums)) / sum(map(sum, lengths))
        of_ranks: Any = sum(sum(s) / sum(n) for s, n in zip(sums, lengths)) / len(sums)
        of_parts: Any = sum(
            a / b / len(s) for s, n in zip(sums, lengths) for a, b in zip(s, n)
        ) / len(sums)
        right, *means = (
            torch.autograd.grad(value, model[1].weight, retain_graph=True)[0]
            for value in (loss, of_ranks, of_parts)
        )

    by_zero = "A microbatch of padding has 0 real tokens. Do you divide by that?"
    by_zero = by_zero if any(0 in row for row in lengths) else ""

    factor = f"It is off by the number of ranks, {group.size}. Do you need a sum or a mean?"
    mistakes = {
        factor: [right / group.size, right * group.size],
        "That is a mean of means. Divide every loss by the global count of real tokens.": means,
    }
    otherwise = "In every microbatch, count each real token once, and do not count padding."
    loss_hint = diagnose({by_zero: math.nan}, "Return the loss of the global batch on every rank.")

    def hint(got: Tensor) -> str:
        return by_zero if got.isnan().any() else diagnose(mistakes, otherwise)(got)

    for rank in group.members:
        got_loss, grad = run.results[rank]
        expect_close(grad, right, f"{case}: rank {rank}'s gradient", hint)
        expect_close(got_loss, loss.item(), f"{case}: rank {rank}'s loss", loss_hint)
    return run


def _equal_shares(trial: Trial) -> Run:
    case = "3 full microbatches on 2 ranks"
    return _expect_batch(trial, [[12, 12, 12]] * 2, group=TWO, case=case)


@batch.criterion("equal numbers of real tokens", points=1)
def equal_shares(trial: Trial) -> None:
    _equal_shares(trial)


@batch.criterion("unequal numbers of real tokens", points=2, after=equal_shares)
def uneven_shares(trial: Trial) -> None:
    short = trial.vary(1, 2, 3)
    case = "padded microbatches on 3 ranks"
    _expect_batch(trial, [[12, short], [3, 2], [9, 11]], group=THREE, case=case)
    case = "1 and 3 microbatches, one all padding, in the group [1, 2]"
    _expect_batch(trial, [[short], [7, 0, 12]], group=SUBGROUP, case=case)


@batch.criterion(
    "runs one microbatch at a time, and sends the gradients once", points=1, after=equal_shares
)
def sends_once(trial: Trial) -> None:
    spans = _equal_shares(trial).trace.spans[0]
    passes = [s.name for s in spans if s.name in ("forward", "backward")]
    expect(
        passes[:6] == ["forward", "backward"] * 3,
        f"For 3 microbatches, rank 0 ran {', '.join(passes)}.\nRun each backward pass before "
        "the next forward pass. Otherwise all the activations are in memory at once.",
    )
    advice = "Accumulate over all the microbatches first, and all-reduce after the last one."
    _expect_one_all_reduce(_equal_shares(trial), 2 * _VOCAB * 16 * 4, advice)


buckets = Check(name="Buckets", lesson=LESSON, forbid=TORCH_VERSIONS)


def _bucketed(answer: Answer, group: Any, weights: Tensor, x: Tensor, unused: bool) -> Any:
    """If `unused`, rank 1 does not use the third layer."""
    model = _Branching(weights)
    first, second, third, last = (list(layer.parameters()) for layer in model.layers)
    reducer, history = answer([last + third, second, first], group), []
    for step in range(2):
        model.zero_grad()
        with span(f"step {step}"):
            model(x[step], skip=unused and dist.get_rank() == 1).backward()
            reducer.finish()
        history.append(_grads(model))
    return history


def _expect_bucketed(trial: Trial, *, group: RankGroup, unused: bool = False) -> Run:
    trial.rewind()
    weights, x = _problem(trial)
    case = f"{group}, where rank 1's first bucket never fills" if unused else str(group)
    given = weights, Own(x.unbind(1)), unused
    run = trial.launch_group(_bucketed, *given, group=group, case=case, travels=weights.nbytes)
    advice = [
        _UNUSED if unused else "",
        "The first step was right. finish() must make the object ready for the next step.",
    ]
    for step in range(2):
        own = [
            _own_gradients(weights, x[step, rank], unused and rank == 1) for rank in group.members
        ]
        for index, rank in enumerate(group.members):
            what = f"{case}, step {step + 1}, rank {rank}"
            _expect_mean(run.results[rank][step], own, index, what, advice[step])
    return run


@buckets.criterion("the mean in two steps, on 3 ranks and in a group", points=2)
def bucket_values(trial: Trial) -> None:
    _expect_bucketed(trial, group=THREE)
    _expect_bucketed(trial, group=SUBGROUP)


@buckets.criterion("a parameter that one rank does not use", points=1, after=bucket_values)
def bucket_order(trial: Trial) -> None:
    _expect_bucketed(trial, group=TWO, unused=True)


@buckets.criterion("one all-reduce per bucket", points=1, after=bucket_values)
def bucket_messages(trial: Trial) -> None:
    run = _expect_bucketed(trial, group=THREE)
    sent = run.trace.within("step 1").messages_sent[0]
    expect(sent == 3, f"3 buckets took {sent} messages. Pack each bucket into one flat tensor.")
    advice = "Each gradient needs one all-reduce, in its own dtype."
    _expect_one_all_reduce(run, 2 * _problem(trial)[0].nbytes, advice)


@buckets.criterion("overlaps with the backward pass", points=2, after=bucket_values)
def overlaps(trial: Trial) -> None:
    trace = _expect_bucketed(trial, group=THREE).trace.within("step 1")
    moment = next(s.start for s in trace.spans[0] if s.name == "the first layer's backward")
    early = [call for call in trace.calls[0] if call.start < moment]
    expect(
        len(early) >= 2,
        f"At the first layer's backward pass, 2 buckets were full, and you had sent {len(early)}.\n"
        "Send from the hook, as soon as a bucket and all earlier buckets are full.",
    )
    expect(
        all(call.waited is None or call.waited > moment for call in early),
        "The backward pass waited for each all-reduce to finish, so nothing overlaps.\n"
        "Pass async_op=True, and wait only in finish().",
    )


buckets.safe_on_nccl(points=1, after=bucket_values)
