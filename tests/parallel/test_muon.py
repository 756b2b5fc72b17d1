"""`ShardedMuon` against `torch.optim.Muon`. Given the same gradients, even bf16 rounds alike."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from shardlab.errors import InputError
from shardlab.parallel import muon, precision
from shardlab.parallel.engine.matrix_owners import choose_owners, cost
from shardlab.parallel.engine.sharding import shard
from shardlab.parallel.muon import ShardedMuon, orthogonalize
from shardlab.parallel.precision import MasterWeights
from shardlab.parallel.shards import chunk_range, piece_of
from shardlab.trace import live_bytes, span
from tests.support import refereed

# Tall, wide and square; rows that do not divide; fewer rows than ranks.
SHAPES = [(12, 12), (25, 6), (7, 20), (2, 9), (12, 12), (1, 5), (10, 3)]
SETTINGS = {"lr": 0.1, "weight_decay": 0.2}
STEPS = 3


def drawn(seed, shapes=SHAPES):
    """Of values that bf16 holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).bfloat16().float() for shape in shapes]


def by_torch():
    params = [nn.Parameter(weight) for weight in drawn(0)]
    optimizer = torch.optim.Muon(params, **SETTINGS, adjust_lr_fn="match_rms_adamw")
    for step in range(1, STEPS + 1):
        for param, grad in zip(params, drawn(step)):
            param.grad = grad
        optimizer.step()
    return [param.detach() for param in params]


def assert_as_torch(pieces):
    for piece, expected in zip(pieces, by_torch(), strict=True):
        torch.testing.assert_close(piece.detach(), piece_of(expected, piece), rtol=0, atol=1e-6)


def step_shards(round_bytes):
    pieces, shapes_done = [shard(weight, 0) for weight in drawn(0)], []
    muon.orthogonalize = lambda matrix: shapes_done.append(matrix.shape) or orthogonalize(matrix)
    optimizer = ShardedMuon(pieces, **SETTINGS, round_bytes=round_bytes)
    for step in range(1, STEPS + 1):
        for piece, grad in zip(pieces, drawn(step)):
            piece.grad = piece_of(grad, piece)
        optimizer.step()
    assert_as_torch(pieces)
    return sum(rows <= columns for rows, columns in shapes_done)  # a tall one calls twice


@pytest.mark.parametrize(
    "ranks, round_bytes",
    [
        (3, 400),
        *(pytest.param(n, math.inf, marks=pytest.mark.slow) for n in (1, 2, 3)),
        pytest.param(4, 0, marks=pytest.mark.slow),
    ],
)
def test_shards_get_torchs_update_for_the_stated_work_and_bytes(ranks, round_bytes):
    run = refereed(step_shards, round_bytes, ranks=ranks)
    assert sum(run.results) == STEPS * len(SHAPES)  # each matrix is orthogonalised once

    rounds = choose_owners(SHAPES, ranks, round_bytes / 2)
    owners = {number: owner for each in rounds for number, owner in each.items()}
    for rank in range(ranks):
        elements = 0  # its shard of each matrix of another's; the others' shards of each of its own
        for number, (rows, columns) in enumerate(SHAPES):
            own = len(range(*chunk_range(rows, rank, ranks)))
            elements += columns * (rows - own if owners[number] == rank else own)
        assert run.trace.bytes_sent[rank] == STEPS * 2 * elements
        assert run.trace.messages_sent[rank] <= STEPS * 2 * len(rounds)


@pytest.mark.slow
def test_16_bit_shards_of_unequal_sizes_are_widened_in_the_same_rounds_on_every_rank():
    def step_masters():
        precision._ELEMENTS_ON_CPU = 70  # batches by size would end at different matrices
        wholes = [nn.Parameter(weight.bfloat16()) for weight in drawn(0)]
        pieces = {str(number): shard(whole, 0) for number, whole in enumerate(wholes)}
        optimizer = MasterWeights(
            pieces, lambda masters: ShardedMuon(masters.values(), **SETTINGS, round_bytes=400)
        )
        for step in range(1, STEPS + 1):
            for piece, grad in zip(pieces.values(), drawn(step)):
                piece.grad = 4 * piece_of(grad, piece).bfloat16()
            optimizer.step(1 / 4)
        assert_as_torch(optimizer.masters.values())

    refereed(step_masters, ranks=3)


@pytest.mark.slow
def test_a_stack_is_updated_expert_by_expert_and_an_idle_expert_only_decays():
    weight, grad = drawn(0, [(3, 8, 5)] * 2)
    grad[1] = 0
    stack, alone = nn.Parameter(weight.clone()), [nn.Parameter(each.clone()) for each in weight]
    for param, its_grad in zip([stack, *alone], [grad, *grad]):
        param.grad = its_grad
    ShardedMuon([stack], **SETTINGS).step()
    torch.optim.Muon(alone, **SETTINGS, adjust_lr_fn="match_rms_adamw").step()
    torch.testing.assert_close(stack, torch.stack(alone))
    torch.testing.assert_close(stack[1], 0.98 * weight[1])


def test_owners_share_the_work_and_hold_no_more_than_the_limit():
    shapes, ranks = [(96, 96)] * 32 + [(384, 96), (96, 384)] * 8, 4
    for limit in 0, 100_000, math.inf:
        rounds = choose_owners(shapes, ranks, limit)
        assert sorted(number for each in rounds for number in each) == list(range(len(shapes)))
        longest = 0
        for each in rounds:
            owned = [[shapes[n] for n in each if each[n] == rank] for rank in range(ranks)]
            assert all(len(own) < 2 or sum(map(math.prod, own)) <= limit for own in owned)
            longest += max(sum(map(cost, own)) for own in owned)
        assert longest == sum(map(cost, shapes)) / ranks
    assert choose_owners([(4, 4), (9, 9), (4, 4), (2, 40)], 2, math.inf) == [
        {1: 0, 3: 1, 0: 1, 2: 1}
    ]


@pytest.mark.slow
def test_a_step_takes_the_memory_of_a_round_however_many_matrices_there_are():
    matrix = 4 * 32 * 32  # bytes

    def step(count):
        pieces = [shard(weight, 0) for weight in drawn(0, [(32, 32)] * count)]
        for piece in pieces:
            piece.grad = torch.ones_like(piece)
        before = live_bytes()
        optimizer = ShardedMuon(pieces, dtype=torch.float32, round_bytes=2 * matrix)
        assert live_bytes() - before == count * matrix / dist.get_world_size()  # the momentum
        with span(f"{count} matrices"):
            optimizer.step()
        return live_bytes()

    run = refereed(lambda: [step(4), step(24)], ranks=2)
    for rank, (few, many) in enumerate(run.results):
        extra = run.trace.within("24 matrices").peak_memory[rank] - many
        assert extra == run.trace.within("4 matrices").peak_memory[rank] - few
        assert 0 < extra <= 3 * (2 * matrix) + 6 * matrix


@pytest.mark.slow
def test_vectors_and_tensor_parallel_slices_are_refused():
    def build():
        weight = torch.ones(4, 4)
        for piece in shard(weight, 1), shard(shard(weight, 0), 0):
            with pytest.raises(InputError, match="leave tensor parallelism out"):
                ShardedMuon([piece])
        with pytest.raises(InputError, match="give biases and norms to AdamW"):
            ShardedMuon([nn.Parameter(weight[0])])

    refereed(build, ranks=1)
