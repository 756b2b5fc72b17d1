"""Programs that finish on gloo: those that break NCCL's rules get a warning, and no others."""

import random
import re

import pytest
import torch
import torch.distributed as dist

from shardlab import RankError, launch


def wait(handles):
    for handle in handles:
        handle.wait()


def batch(*calls, group=None):
    ops = [dist.P2POp(call, torch.ones(2), peer, group) for call, peer in calls]
    return dist.batch_isend_irecv(ops)


def isend_then_irecv(me):
    wait([dist.isend(torch.ones(2), 1 - me), dist.irecv(torch.ones(2), 1 - me)])


def irecv_then_isend(me):
    wait([dist.irecv(torch.ones(2), 1 - me), dist.isend(torch.ones(2), 1 - me)])


def batched_send_to_plain_receive(me):
    dist.recv(torch.ones(2), 0) if me else wait(batch((dist.isend, 1)))


def two_groups_in_opposite_orders(me):
    groups = [dist.new_group(), dist.new_group()][:: -1 if me else 1]
    wait([dist.all_reduce(torch.ones(2), group=group, async_op=True) for group in groups])


def message_crosses_a_collective(me):
    handles = [] if me else [dist.isend(torch.ones(2), 1)]
    dist.barrier()
    dist.recv(torch.ones(2), 0) if me else wait(handles)


def swapped_tags(me):
    call, tags = (dist.irecv, (2, 1)) if me else (dist.isend, (1, 2))
    wait([call(torch.ones(2), 1 - me, tag=tag) for tag in tags])


def any_source(me):
    dist.recv(torch.ones(2)) if me else dist.send(torch.ones(2), 1)


def prefetching_pipeline(me):
    if me == 0:
        ahead = dist.irecv(torch.ones(2), 1)
        dist.send(torch.ones(2), 1)
        ahead.wait()
    else:
        dist.recv(torch.ones(2), 0)
        dist.send(torch.ones(2), 0)


def unpacks_a_batch(me):
    sent, received = batch((dist.isend, 1 - me), (dist.irecv, 1 - me))
    wait([sent, received])


def first_batch_without_every_rank(me):
    if me < 2:
        wait(batch((dist.isend, 1 - me), (dist.irecv, 1 - me)))


def group_made_by_some(me):
    if me < 2:
        dist.barrier(dist.new_group([0, 1]))


@pytest.mark.quick_cases("irecv_then_isend--", "batched_send_to_plain_receive--")
@pytest.mark.parametrize(
    ("program", "ranks", "why"),
    [
        (isend_then_irecv, 2, "may hang on NCCL. Rank 0 is in its send.*one after another"),
        (irecv_then_isend, 2, "may hang on NCCL. Rank 0 is in its receive"),
        (batched_send_to_plain_receive, 2, "same form at both ends"),
        (two_groups_in_opposite_orders, 2, "in one consistent order"),
        (message_crosses_a_collective, 2, "Rank 0 is in its send to rank 1; rank 1 is in its barr"),
        (swapped_tags, 2, "NCCL ignores tags"),
        (any_source, 2, "cannot receive from any source"),
        (prefetching_pipeline, 2, "may hang on NCCL.*ahead = dist.irecv"),
        (unpacks_a_batch, 2, "one handle for a whole batch"),
        (first_batch_without_every_rank, 3, "every rank of the group must take part"),
        (group_made_by_some, 3, "Every rank must create every group"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_broken_rule_gets_one_warning_that_says_why(program, ranks, why):
    (warning,) = launch(lambda: program(dist.get_rank()), ranks=ranks, backend="gloo").warnings
    assert re.search(why, warning, re.DOTALL)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_safe_idioms_get_none(ranks):
    def idioms():
        me = dist.get_rank()
        right, left = (me + 1) % ranks, (me - 1) % ranks
        wait(batch((dist.isend, right), (dist.irecv, left)))
        calls = [(dist.send, right), (dist.recv, left)]
        for call, peer in reversed(calls) if me % 2 else calls:
            call(torch.ones(2), peer)

    run = launch(idioms, ranks=ranks, backend="gloo")
    assert run.warnings == []
    assert run.trace.bytes_sent == [16] * ranks


RANKS, GROUPS = 4, [(0, 1, 2, 3), (0, 1), (1, 2, 3)]


def seeds(count, quick):
    return [pytest.param(n, marks=[] if n < quick else pytest.mark.extended) for n in range(count)]


def right_program(rng):
    """Each rank's part of one global sequence of steps, which is safe by construction."""
    rows = [[("all_reduce", g, 0, 1) for g in GROUPS if rank in g] for rank in range(RANKS)]
    for size in range(2, 14):  # no two steps have one size, so none can stand in for another
        group, kind = rng.choice(GROUPS), rng.choice(["message", "ring", "all_reduce", "broadcast"])
        a, b = rng.sample(group, 2)
        if kind == "message":
            rows[a].append(("send", group, b, size))
            rows[b].append(("recv", group, a, size))
        else:
            for rank in group:
                rows[rank].append((kind, group, a, size))
    return rows


def perform(rows):
    me, groups = dist.get_rank(), {members: dist.new_group(members) for members in GROUPS}
    for kind, members, peer, size in rows[me]:
        x, y, group = torch.ones(size), torch.ones(size), groups[members]
        place = members.index(me)
        right, left = members[(place + 1) % len(members)], members[place - 1]
        if kind == "ring":
            ops = [dist.P2POp(dist.isend, x, right, group), dist.P2POp(dist.irecv, y, left, group)]
            wait(dist.batch_isend_irecv(ops))
        elif kind == "bare ring":
            wait([dist.isend(x, right, group), dist.irecv(y, left, group)])
        elif kind == "all_reduce":
            dist.all_reduce(x, group=group)
        else:
            getattr(dist, kind)(x, peer, group)


@pytest.mark.parametrize("seed", seeds(12, quick=2))
def test_a_random_right_program_passes(seed):
    rows = right_program(random.Random(seed))
    run = launch(perform, rows, ranks=RANKS, backend="gloo")
    assert run.warnings == []
    sends = [sum(4 * size for kind, _, _, size in row if kind in ("send", "ring")) for row in rows]
    assert [sum(c.sent for c in calls if c.kind == "send") for calls in run.trace.calls] == sends


@pytest.mark.parametrize("seed", seeds(24, quick=3))
def test_a_random_program_with_one_fault_is_diagnosed(seed):
    rng = random.Random(seed)
    rows = right_program(rng)
    row = rng.choice(rows)
    at = rng.randrange(len(row))
    dropped, repeated, resized = [], [row[at]] * 2, [(*row[at][:3], 99)]
    row[at : at + 1] = [dropped, repeated, resized][seed % 3]
    with pytest.raises(RankError, match="Deadlock|differ|already returned"):
        launch(perform, rows, ranks=RANKS, backend="gloo", timeout=60)


@pytest.mark.parametrize("seed", seeds(6, quick=1))
def test_a_random_program_with_one_unbatched_ring_is_warned_of(seed):
    rng = random.Random(seed)
    rows = right_program(rng)
    chosen = rng.choice([step for step in rows[1] if step[0] == "ring"])
    rows = [[("bare ring", *s[1:]) if s == chosen else s for s in row] for row in rows]
    (warning,) = launch(perform, rows, ranks=RANKS, backend="gloo").warnings
    assert "may hang on NCCL" in warning
