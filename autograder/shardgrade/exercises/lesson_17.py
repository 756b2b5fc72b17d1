"""Lesson 17: FSDP for a full model, its options, and hybrid sharding across nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from shardgrade.criteria import Check
from shardgrade.exercises.common import Answer, diagnose, mark
from shardgrade.exercises.traffic import bytes_between_nodes, exposed
from shardgrade.expect import expect, expect_close, expect_memory
from shardgrade.trial import Own, RankGroup, Trial
from shardlab.ranks import Run
from shardlab.trace import Trace, live_bytes, span

LESSON = "17_fsdp"
TORCH_VERSIONS = ["torch.distributed.fsdp", "torch.nn.parallel.DistributedDataParallel"]
RATE = 0.5  # of the plain SGD between two steps
_OWN_LOSS = "It is the mean over this rank's own microbatches."
MAX_LAYERS = 6  # full buffers of weights and gradients, at the peak
Keep = tuple[bool, bool]  # keep_weights, keep_gradients


class _MarkingLayer(nn.Module):
    """A layer that records in the trace when it computes. The first layer is an embedding."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.clone())

    def forward(self, x: Tensor) -> Tensor:
        mark("computes")
        hidden = x @ self.weight if x.is_floating_point() else F.embedding(x, self.weight)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: mark("computes"))
        return hidden.tanh()


def _loss(out: Tensor, target: Tensor) -> Tensor:
    return (out * target).sum()


def _weights(trial: Trial, layers: int, width: int) -> Tensor:
    noise = trial.randn(layers, width, width, dtype=torch.float64)
    return torch.eye(width) + 0.5 * noise / width**0.5


def _held(model: Any) -> dict[str, Any]:
    units = model.units
    return {
        "grads": [None if u.shard.grad is None else u.shard.grad.clone() for u in units],
        "whole": [i for i, unit in enumerate(units) if unit.whole.untyped_storage().nbytes()],
        "switched": any(unit.hold_weights or unit.hold_gradients for unit in units),
    }


def _two_steps(model: Any, data: Any, keep: Keep | None) -> list[dict[str, Any]]:
    """Train with the model's `step` and these options, or with a plain loop if `keep` is None."""
    found = []
    for number, (tokens, targets) in enumerate(zip(*data)):
        microbatches, before = list(zip(tokens, targets)), live_bytes()
        with span(f"{keep} step {number}"):
            if keep is None:
                losses = []
                for x, target in microbatches:
                    losses.append(_loss(model(x), target) / len(microbatches))
                    losses[-1].backward()
                    model.finish()
                loss = sum(each.detach() for each in losses)
            else:
                loss = model.step(microbatches, _loss, *keep)
        has_graph = getattr(loss, "requires_grad", False)
        found.append(_held(model) | {"loss": loss, "has_graph": has_graph, "before": before})
        for unit in model.units:
            if unit.shard.grad is not None:
                unit.shard.data -= RATE * unit.shard.grad
                unit.shard.grad = None
    return found


def _train(answer: Answer, group: Any, weights: Tensor, data: Any, keeps: list[Any]) -> list[Any]:
    """Train once for each entry of `keeps`. For HSDP, `group` is the number of ranks in a node."""
    return [_two_steps(answer([*map(_MarkingLayer, weights)], group), data, keep) for keep in keeps]


@dataclass
class _TwoSteps:
    """Two steps of an answer under each of `keeps`, to compare with the single-device baseline."""

    where: str
    run: Run
    ranks: Sequence[int]
    shards: int
    keeps: list[Any]
    weights: Tensor
    tokens: Tensor  # (rank, step, microbatch, token)
    targets: Tensor

    @property
    def microbatches(self) -> int:
        return self.tokens.size(2)

    def name(self, keep: Keep | None) -> str:
        options = [n for n, is_on in zip(("keep_weights", "keep_gradients"), keep or ()) if is_on]
        return ", ".join([self.where, f"m = {self.microbatches}", *options])

    def first_step(self, keep: Keep | None) -> Trace:
        return self.run.trace.within(f"{keep} step 0")

    def _by_rank(self, weights: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """Return each rank's local mean loss and its gradient."""
        weights, losses = weights.clone().requires_grad_(), []
        for tokens, targets in zip(self.tokens[:, step], self.targets[:, step]):
            x = weights[0][tokens].tanh()
            for weight in weights[1:]:
                x = (x @ weight).tanh()
            losses.append(_loss(x, targets) / self.microbatches)
        grads = [torch.autograd.grad(loss, weights)[0] for loss in losses]
        return torch.stack(losses).detach(), torch.stack(grads)

    def _shard(self, full: Tensor, index: int) -> Tensor:
        padded = F.pad(full.flatten(), (0, -full.numel() % self.shards))
        return padded.chunk(self.shards)[index % self.shards]

    def expect_baseline(self) -> None:
        weights = self.weights
        for step in range(2):
            with torch.enable_grad():
                losses, grads = self._by_rank(weights, step)
            cases = product(enumerate(self.keeps), enumerate(self.ranks))
            for (number, keep), (index, rank) in cases:
                where = f"{self.name(keep)}, step {step + 1}, rank {rank}"
                found = self.run.results[rank][number][step]
                self._expect_gradients(found["grads"], grads, index, where)
                expect_close(found["loss"], losses[index], f"{where}: the loss", _OWN_LOSS)
                expect(not found["has_graph"], f"{where}: the loss still has its graph.")
                message = f"{where}: hold_weights or hold_gradients is still true afterwards."
                expect(not found["switched"], message)
                expect(
                    not found["whole"],
                    f"{where}: units {found['whole']} still have their full weights, so the next "
                    "step would use their old weights.",
                )
            weights = weights - RATE * grads.mean(0)

    def _expect_gradients(self, got: list[Any], grads: Tensor, index: int, where: str) -> None:
        mean, first = grads.mean(0), index - index % self.shards
        of_node = grads[first : first + self.shards].mean(0)
        mistakes = {
            "That is the sum over the microbatches.": mean * self.microbatches,
            "That is the mean of this node's ranks alone.": of_node,
            "That is the sum over the nodes.": mean * len(self.ranks) / self.shards,
        }
        message = f"{where}: there are {len(got)} units for {len(mean)} layers."
        expect(len(got) == len(mean), message)
        for i, grad in enumerate(got):
            message = f"{where}: unit {i}'s gradient was never reduced and collected."
            expect(grad is not None, message)
            expected = self._shard(mean[i], index)
            message = f"{where}: unit {i} is not sharded over {self.shards} ranks."
            expect(grad.shape == expected.shape, message)
            hint = diagnose({why: self._shard(each[i], index) for why, each in mistakes.items()})
            expect_close(grad, expected, f"{where}: the gradient of unit {i}'s shard", hint)

    def expect_transfers(self, keep: Keep | None, most: int) -> None:
        one_pass = sum(self._shard(w, 0).nbytes for w in self.weights) * (self.shards - 1)
        passes = max(self.first_step(keep).bytes_sent) / one_pass
        expect(
            passes <= most + 1e-3,
            f"{self.name(keep)}: a step makes {passes:.3g} model transfers. The limit is {most}.",
        )

    def expect_low_peak(self, keep: Keep | None) -> None:
        rank, layer = self.ranks[0], self.weights[0].nbytes
        before = self.run.results[rank][self.keeps.index(keep)][0]["before"]
        gained = self.first_step(keep).peak_memory[rank] - before
        layers = (gained - self.weights.nbytes / self.shards) / layer
        expect_memory(
            layers < MAX_LAYERS + 1,  # one for the activations
            f"{self.name(keep)}: at its peak a rank holds {layers:.0f} full buffers besides its "
            f"shards, and {MAX_LAYERS} are allowed.\nFull weights stay until `free`, and full "
            "gradients stay until `reduce` and `collect`.",
        )

    def expect_overlapped(self, keep: Keep | None, kind: str, allowed: int) -> None:
        trace = self.first_step(keep)
        for rank in self.ranks:
            calls = [call for call in trace.calls[rank] if call.kind == kind]
            late = exposed(calls, (s for s in trace.spans[rank] if s.name == "computes"))
            expect(
                len(late) <= allowed,
                f"{self.name(keep)}, rank {rank}: no layer computed during {len(late)} of "
                f"{len(calls)} {kind.replace('_', '-')}s. Only {allowed} may be exposed.",
            )


def _data(trial: Trial, ranks: int, microbatches: int, width: int) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(width, (ranks, 2, microbatches, 2), generator=trial.generator)
    return tokens, trial.randn(*tokens.shape, width, dtype=torch.float64)


def _training(
    trial: Trial, group: RankGroup, layers: int, width: int, m: int, keeps: list[Any]
) -> _TwoSteps:
    trial.rewind()
    weights, data = _weights(trial, layers, width), _data(trial, group.size, m, width)
    own = Own(list(zip(*data)), group.members)
    run = trial.launch_group(_train, weights, own, keeps, group=group, travels=weights.nbytes)
    where = f"{layers} layer{'s' * (layers > 1)} on {group}"
    return _TwoSteps(where, run, group.members, group.size, keeps, weights, *data)


def _deep(trial: Trial, keep: Keep | None) -> _TwoSteps:
    """Train a model whose weights are far larger than its activations."""
    return _training(trial, RankGroup(ranks=3), trial.vary(14, 13, 15), 97, 2, [keep])


fsdp = Check(name="FSDP", lesson=LESSON, forbid=TORCH_VERSIONS)


@fsdp.criterion("gradients, over two steps of two microbatches", points=3)
def fsdp_values(trial: Trial) -> None:
    _deep(trial, None).expect_baseline()
    _training(trial, RankGroup(ranks=3, members=(0, 2)), 1, 5, 2, [None]).expect_baseline()


@fsdp.criterion("peak memory", points=2, after=fsdp_values)
def fsdp_peak(trial: Trial) -> None:
    _deep(trial, None).expect_low_peak(None)


@fsdp.criterion("all-gathers overlap with compute", points=2, after=fsdp_peak)
def fsdp_prefetches(trial: Trial) -> None:
    _deep(trial, None).expect_overlapped(None, "all_gather", allowed=4)


@fsdp.criterion("reduce-scatters overlap with compute", points=1, after=fsdp_peak)
def fsdp_hides_reductions(trial: Trial) -> None:
    _deep(trial, None).expect_overlapped(None, "reduce_scatter", allowed=2)


@fsdp.criterion("three model transfers per microbatch", points=1, after=fsdp_peak)
def fsdp_passes(trial: Trial) -> None:
    _deep(trial, None).expect_transfers(None, 6)


fsdp.safe_on_nccl(points=1, after=fsdp_values)

skipping = Check(name="SkippingFSDP", lesson=LESSON, forbid=TORCH_VERSIONS)


def _evaluate(
    answer: Answer, weights: Tensor, x: Tensor, wanted_units: list[list[bool]]
) -> list[Any]:
    model, found = answer([*map(_MarkingLayer, weights)]), []
    for number, wanted in enumerate(wanted_units):
        with span(f"case {number}"):
            out = model.evaluate(x.clone(), list(wanted))
        found.append((out, _held(model)["whole"]))
    return found


def _evaluations(trial: Trial) -> tuple[Run, Tensor, Tensor, list[list[list[bool]]]]:
    """Return the run, the weights, the inputs, and the wanted units by case and rank."""
    weights, x = _weights(trial, 9, 41), trial.randn(3, 1, 41, dtype=torch.float64)
    order = trial.rng.sample(range(9), 9)
    chosen = [[order[:2], order[2:4], order[4:6]], [order[1:], [], order[:1]]]
    wanted_units = [[[i in own for i in range(9)] for own in case] for case in chosen]
    own = Own(x), Own(list(zip(*wanted_units)))
    run = trial.launch(_evaluate, weights, *own, ranks=3, case="3 ranks", travels=weights[0].nbytes)
    return run, weights, x, wanted_units


@skipping.criterion("each rank runs its own layers", points=2)
def skips(trial: Trial) -> None:
    run, weights, inputs, wanted_units = _evaluations(trial)
    for (number, case), rank in product(enumerate(wanted_units), range(3)):
        x, wanted = inputs[rank], [i for i, is_wanted in enumerate(case[rank]) if is_wanted]
        for weight in weights[wanted]:
            x = (x @ weight).tanh()
        full = run.results[rank][number][1]
        expect(not full, f"Rank {rank} wants units {wanted}, and units {full} were not freed.")
        hint = "Does it run only those units? Do all ranks gather the same units in order?"
        what = f"Rank {rank} wants units {wanted}. Its result"
        expect_close(run.results[rank][number][0], x, what, hint)


@skipping.criterion("gathers only the units that some rank wants", points=2, after=skips)
def gathers_the_union(trial: Trial) -> None:
    run, _, _, wanted_units = _evaluations(trial)
    for number, case in enumerate(wanted_units):
        calls, needed = run.trace.within(f"case {number}").calls[0], sum(map(any, zip(*case)))
        expect(
            len(calls) <= needed + 1,
            f"{needed} of 9 units are wanted by some rank, and rank 0 makes {len(calls)} calls.",
        )


@skipping.criterion("frees each unit after it has run", points=1, after=skips)
def frees(trial: Trial) -> None:
    run, weights, _, _ = _evaluations(trial)
    for rank, spans in enumerate(run.trace.spans):
        held = max(s.peak_memory - s.memory_before for s in spans) / weights[0].nbytes
        expect_memory(held < 3.5, f"Rank {rank} holds {held:.0f} full units at one time.")


accumulating = Check(name="AccumulatingFSDP", lesson=LESSON, forbid=TORCH_VERSIONS)
KEEPS = [(False, False), (False, True), (True, False), (True, True)]


def _accumulations(trial: Trial) -> Iterator[_TwoSteps]:
    for m in trial.vary(3, 2, 4), 1:
        yield _training(trial, RankGroup(ranks=2), 4, 5, m, KEEPS)


@accumulating.criterion("losses and gradients, under all four settings", points=2)
def accumulates(trial: Trial) -> None:
    for training in _accumulations(trial):
        training.expect_baseline()


@accumulating.criterion("no more model transfers than the table shows", points=3, after=accumulates)
def makes_few_passes(trial: Trial) -> None:
    for training, keep in product(_accumulations(trial), KEEPS):
        m = training.microbatches
        training.expect_transfers(keep, (1 if keep[0] else 2 * m) + (1 if keep[1] else m))


@accumulating.criterion(
    "the last reduce-scatters overlap with compute", points=1, after=makes_few_passes
)
def hides_the_reduction(trial: Trial) -> None:
    for training in _accumulations(trial):
        training.expect_overlapped((True, True), "reduce_scatter", allowed=1)


@accumulating.criterion("peak memory with neither option", points=1, after=accumulates)
def keeps_nothing(trial: Trial) -> None:
    _deep(trial, KEEPS[0]).expect_low_peak(KEEPS[0])


hierarchical = Check(name="hierarchical_all_reduce", lesson=LESSON)
GRIDS = (2, 3), (3, 2)  # nodes, and the ranks in each


def _reduce_on_nodes(answer: Answer, per_node: int, tensors: list[Tensor]) -> list[Tensor]:
    node, index = divmod(dist.get_rank(), per_node)
    grid = torch.arange(dist.get_world_size()).view(-1, per_node)
    inside = [dist.new_group(row) for row in grid.tolist()][node]
    across = [dist.new_group(column) for column in grid.T.tolist()][index]
    for number, tensor in enumerate(tensors):
        with span(f"case {number}"):
            answer(tensor, inside, across)
    return tensors


def _reductions(
    trial: Trial, nodes: int, per_node: int, shapes: list[tuple[int, ...]]
) -> tuple[str, Run, list[Tensor]]:
    trial.rewind()
    ranks, where = nodes * per_node, f"{nodes} node{'s' * (nodes > 1)} of {per_node}"
    terms = [trial.randn(ranks, *shape) for shape in shapes]
    own = Own([[each[rank] for each in terms] for rank in range(ranks)])
    travels = sum(each[0].nbytes for each in terms)
    run = trial.launch(_reduce_on_nodes, per_node, own, ranks=ranks, case=where, travels=travels)
    return where, run, terms


def _expect_sums(trial: Trial, nodes: int, per_node: int, shapes: list[tuple[int, ...]]) -> None:
    where, run, terms = _reductions(trial, nodes, per_node, shapes)
    for (number, each), rank in product(enumerate(terms), range(nodes * per_node)):
        mistakes = {
            "The tensor is unchanged: the sum must be written into it.": each[rank],
            "That is the sum of this node alone.": each.split(per_node)[rank // per_node].sum(0),
        }
        what = f"{where}, shape {tuple(each.shape[1:])}: rank {rank}'s tensor"
        expect_close(run.results[rank][number], each.sum(0), what, diagnose(mistakes))


def _even_shapes(trial: Trial) -> list[tuple[int, ...]]:
    return [(trial.vary(240, 180, 300),)]


def _odd_shapes(trial: Trial) -> list[tuple[int, ...]]:
    return [(trial.vary(31, 25, 37),), (5, 7), (1,), (), (0,)]


@hierarchical.criterion("sums a tensor that needs no padding", points=1)
def sums(trial: Trial) -> None:
    for grid in GRIDS:
        _expect_sums(trial, *grid, _even_shapes(trial))


@hierarchical.criterion("any shape, and any number of nodes", points=1, after=sums)
def sums_any_shape(trial: Trial) -> None:
    for grid in *GRIDS, (1, 2), (2, 1):
        _expect_sums(trial, *grid, _odd_shapes(trial))


@hierarchical.criterion("bytes sent between nodes", points=4, after=sums)
def crosses_little(trial: Trial) -> None:
    for nodes, per_node in GRIDS:
        where, run, (terms,) = _reductions(trial, nodes, per_node, _even_shapes(trial))
        sent = sum(bytes_between_nodes(run.trace.within("case 0"), per_node)) // nodes
        budget = 2 * terms[0].nbytes * (nodes - 1) // nodes
        is_whole = sent > 0.95 * per_node * budget
        expect(
            sent <= 1.05 * budget,
            f"{where}, {terms[0].numel()} elements: a node sends {sent:,} bytes to the others, and "
            f"{budget:,} are enough." + "\nEvery rank sends the full tensor." * is_whole,
        )


hierarchical.safe_on_nccl(points=1, after=crosses_little)

hsdp = Check(name="HSDP", lesson=LESSON, forbid=TORCH_VERSIONS)


def _on_nodes(trial: Trial) -> Iterator[_TwoSteps]:
    for nodes, per_node in (2, 2), (2, 3):
        trial.rewind()
        ranks, keeps = nodes * per_node, [(False, False), (True, False), (False, True)]
        weights, data = _weights(trial, 3, 7), _data(trial, ranks, trial.vary(3, 4, 5), 7)
        where, own = f"{nodes} nodes of {per_node}", Own(list(zip(*data)))
        run = trial.launch(
            _train, per_node, weights, own, keeps, ranks=ranks, case=where, travels=weights.nbytes
        )
        yield _TwoSteps(where, run, range(ranks), per_node, keeps, weights, *data)


@hsdp.criterion("gradients of all the ranks, on 2 nodes of 2 or 3 ranks", points=2)
def hsdp_values(trial: Trial) -> None:
    for training in _on_nodes(trial):
        training.expect_baseline()


@hsdp.criterion("bytes sent between nodes", points=2, after=hsdp_values)
def hsdp_crosses_once(trial: Trial) -> None:
    for training in _on_nodes(trial):
        for keep in training.keeps:
            sent = max(bytes_between_nodes(training.first_step(keep), training.shards))
            expect(
                sent <= 1.1 * training.weights.nbytes,  # 2n(M - 1)/M for M = 2, and padding
                f"{training.name(keep)}: a node sends {sent / training.weights.nbytes:.1f} times "
                "the model's bytes to the other node in one step. The limit is 1.",
            )


@hsdp.criterion("takes the options of exercise 3", points=1, after=hsdp_crosses_once)
def hsdp_keeps(trial: Trial) -> None:
    for training in _on_nodes(trial):
        plain, *others = (training.first_step(keep).bytes_sent[0] for keep in training.keeps)
        for keep, sent in zip(training.keeps[1:], others):
            expect(sent < plain, f"{training.name(keep)}: it sends as much as without that option.")


hsdp.safe_on_nccl(points=1, after=hsdp_values)


# Warm-up: FSDP that waits for every collective at once.
warm_up = Check(name="BlockingFSDP", lesson=LESSON, forbid=TORCH_VERSIONS)
_values = warm_up.criterion(fsdp_values.title, points=0)(fsdp_values.test)
warm_up.criterion(fsdp_peak.title, points=0, after=_values)(fsdp_peak.test)
