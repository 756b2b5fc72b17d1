"""Each fault is named with its ranks, lines and fix: in the world, a subgroup and backward."""

import time

import pytest
import torch
import torch.distributed as dist

from shardlab import RankError, launch

# A fault is written for two ranks, `a` and `b`. In a subgroup they are ranks 1 and 2 of three.


def both_send(me, a, b, group):
    dist.send(torch.ones(2), a + b - me, group)


def both_receive(me, a, b, group):
    dist.recv(torch.ones(2), a + b - me, group)


def skips_a_collective(me, a, b, group):
    if me == a:
        dist.all_reduce(torch.ones(2), group=group)


def skips_the_first_of_two_alike(me, a, b, group):
    for _ in range(2 if me == a else 1):
        dist.all_reduce(torch.ones(2), group=group)


def collective_against_receive(me, a, b, group):
    dist.all_reduce(torch.ones(2), group=group) if me == a else dist.recv(torch.ones(2), a, group)


def kinds_differ(me, a, b, group):
    dist.all_reduce(torch.ones(2), group=group) if me == a else dist.barrier(group)


def roots_differ(me, a, b, group):
    dist.broadcast(torch.ones(2), me, group)


def sizes_differ(me, a, b, group):
    dist.all_reduce(torch.ones(2 if me == a else 4), group=group)


def dtypes_differ(me, a, b, group):
    dist.all_reduce(torch.ones(2, dtype=torch.int32 if me == a else torch.float32), group=group)


def reductions_differ(me, a, b, group):
    dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if me == a else dist.ReduceOp.SUM, group)


def splits_differ(me, a, b, group):
    dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 2], [1, 2], group)


def message_too_long(me, a, b, group):
    dist.send(torch.ones(9), b, group) if me == a else dist.recv(torch.ones(2), a, group)


def message_too_short(me, a, b, group):
    dist.send(torch.ones(2), b, group) if me == a else dist.recv(torch.ones(9), a, group)


def message_of_another_dtype(me, a, b, group):
    dist.send(torch.ones(2).int(), b, group) if me == a else dist.recv(torch.ones(2), a, group)


def tags_differ(me, a, b, group):
    dist.send(torch.ones(2), b, group, 7) if me == a else dist.recv(torch.ones(2), a, group)


def never_received(me, a, b, group):
    if me == a:
        dist.send(torch.ones(2), b, group)


def never_sent(me, a, b, group):
    if me == b:
        dist.recv(torch.ones(2), a, group)


def reads_early(me, a, b, group):
    handle = dist.all_reduce(x := torch.ones(4), group=group, async_op=True)
    x[1:].sum()
    handle.wait()


def lists_early(me, a, b, group):
    handle = (
        dist.isend(torch.ones(2), b, group) if me == a else dist.irecv(x := torch.ones(2), a, group)
    )
    if me == b:
        x.tolist()
    handle.wait()


def changes_early(me, a, b, group):
    if me == b:
        return dist.recv(torch.ones(2), a, group)
    handle = dist.isend(x := torch.ones(2), b, group)
    x.add_(1)
    handle.wait()


def drops_a_handle(me, a, b, group):
    if me == b:
        return dist.recv(torch.ones(2), a, group)
    dist.isend(torch.ones(2), b, group)


def keeps_a_handle_unwaited(me, a, b, group):
    torch.kept = dist.all_reduce(torch.ones(2), group=group, async_op=True)


def waits_twice(me, a, b, group):
    if me == b:
        return dist.recv(torch.ones(2), a, group)
    handle = dist.isend(torch.ones(2), b, group)
    handle.wait()
    handle.wait()


def reduces_a_column(me, a, b, group):
    dist.all_reduce(torch.ones(3, 3)[:, 0], group=group)


def sends_a_transpose(me, a, b, group):
    dist.send(torch.ones(2, 3).T, b, group) if me == a else dist.recv(torch.ones(3, 2), a, group)


FAULTS = [
    (both_send, "Deadlock: ranks {a} → {b} → {a} each wait for the next to receive", "batch_isend"),
    (both_receive, "Deadlock: ranks {a} → {b} → {a} each wait for the next to send", "batch_isend"),
    (skips_a_collective, "rank {b} skipped it and has already returned", "Every rank of the group"),
    (skips_the_first_of_two_alike, "rank {b} skipped it", "Every rank of the group"),
    (collective_against_receive, "Rank {a} is in its all_reduce.*rank {b} is in its rec", "order"),
    (kinds_differ, "rank {a}'s all_reduce.* and rank {b}'s barrier", "skip a call"),
    (roots_differ, "The roots differ: rank {a}'s broadcast from rank {a}", "same root"),
    (sizes_differ, "rank {a}'s all_reduce.* has 2 elements, but rank {b}'s .* has 4", "Pad"),
    (dtypes_differ, "rank {a}'s all_reduce.* has int32, but .* has float32", "same dtype"),
    (reductions_differ, "is a MAX, but .* is a SUM", "same op"),
    (splits_differ, "The split sizes differ", "Exchange counts"),
    (message_too_long, "send to rank {b}.* has 9 elements, but rank {b}'s rec.* has 2", "buffer"),
    (message_too_short, "has 2 elements, but .* has 9", "buffer"),
    (message_of_another_dtype, "send to rank {b}.* has int32", "same dtype"),
    (tags_differ, "Deadlock.*with tag 7", "the tag"),
    (never_received, "Rank {a}'s send to rank {b}.* is never received", "needs one receive"),
    (never_sent, "Rank {b}'s receive from rank {a}.* gets no message", "needs one send"),
    (reads_early, r"read the buffer of its all_reduce.* before wait.*x\[1:\].sum", "Call wait"),
    (lists_early, "Rank {b} read the buffer of its receive.*x.tolist", "Call wait"),
    (changes_early, "Rank {a} changed the buffer of its send.*x.add_", "Call wait"),
    (drops_a_handle, "Rank {a} dropped the handle of its send", "Keep every handle"),
    (keeps_a_handle_unwaited, "returned without calling wait", "Keep every handle"),
    (waits_twice, r"Rank {a} called wait\(\) twice", "each handle only once"),
    (reduces_a_column, "gave its all_reduce.* a tensor that is not contiguous", "contiguous"),
    (sends_a_transpose, "Rank {a} gave its send.* not contiguous", "contiguous"),
]


def in_world(fault):
    fault(dist.get_rank(), 0, 1, None)


def in_subgroup(fault):
    group = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        fault(dist.get_rank(), 1, 2, group)


def in_backward(fault):
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda grad: (in_world(fault), None)[1])
    (2 * x).backward()


def diagnosis(fn, *args, ranks=2, timeout=60):
    with pytest.raises(RankError) as caught:
        launch(fn, *args, ranks=ranks, backend="gloo", timeout=timeout)
    return caught.value


@pytest.mark.quick_cases("both_send-in_world", "collective_against_receive-in_world")
@pytest.mark.parametrize(
    "setting",
    [in_world, *(pytest.param(s, marks=pytest.mark.extended) for s in (in_subgroup, in_backward))],
)
@pytest.mark.parametrize(("fault", "what", "fix"), FAULTS, ids=[f[0].__name__ for f in FAULTS])
def test_a_fault_is_named_with_its_line_and_a_fix(fault, what, fix, setting):
    a = int(setting is in_subgroup)
    with pytest.raises(RankError, match="(?s)" + what.format(a=a, b=a + 1)) as caught:
        launch(setting, fault, ranks=a + 2, backend="gloo", timeout=60)
    text = str(caught.value)
    assert "test_diagnoses.py, line" in text and "dist." in text
    assert fix in text.splitlines()[-1] or fix in text.splitlines()[-2]


@pytest.mark.parametrize("members", [[2, 3], [1, 3]], ids=["not a member", "itself"])
def test_a_group_rank_given_as_a_global_one_is_named(members):
    def exchange():
        group = dist.new_group(members)
        if dist.get_rank() == members[0]:
            dist.send(torch.ones(1), dst=1, group=group)
        elif dist.get_rank() == members[1]:
            dist.recv(torch.ones(1), src=members[0], group=group)

    assert "src and dst are global ranks" in str(diagnosis(exchange, ranks=4))


def test_a_group_rank_that_reaches_the_wrong_peer_is_named():
    def exchange():
        group = dist.new_group([2, 3])
        if dist.get_rank() == 2:
            dist.send(torch.ones(1), dst=dist.get_rank(group) + 1)

    assert "Did rank 2 mean rank 3" in str(diagnosis(exchange, ranks=4))


def test_groups_made_by_their_members_alone_are_named():
    error = diagnosis(lambda: dist.new_group([0, 1] if dist.get_rank() < 2 else [2, 3]), ranks=4)
    assert "Every rank must create every group" in str(error)


@pytest.mark.extended
def test_a_deadlock_is_found_while_another_rank_still_works():
    def two_of_three():
        time.sleep(600) if dist.get_rank() == 2 else in_world(both_send)

    assert str(diagnosis(two_of_three, ranks=3)).startswith("Deadlock: ranks 0 → 1 → 0")


@pytest.mark.extended
def test_a_slow_rank_is_not_called_deadlocked():
    def slow():
        time.sleep(2.5 * (dist.get_rank() == 1))
        dist.all_reduce(x := torch.ones(1))
        return x.item()

    assert launch(slow, ranks=3, backend="gloo").results == [3, 3, 3]


@pytest.mark.extended
def test_an_endless_loop_ends_at_the_time_limit_with_each_line():
    def endless():
        dist.barrier()
        while dist.get_rank() == 0:
            time.sleep(0.2)  # endless
        dist.barrier()  # patient

    text = str(diagnosis(endless, timeout=4))
    assert "time limit of 4 s" in text and "# endless" in text and "# patient" in text


def test_an_exception_is_not_blamed_on_the_handles_that_it_drops():
    def fails():
        return [dist.irecv(torch.ones(1), 1 - dist.get_rank()), 1 / 0]

    assert "raised ZeroDivisionError" in str(diagnosis(fails))


def test_other_parts_of_a_tensor_and_a_buffer_being_sent_may_be_read():
    def careful():
        x, other = torch.ones(3, 4), 1 - dist.get_rank()
        ops = [dist.P2POp(dist.isend, x[0], other), dist.P2POp(dist.irecv, x[1], other)]
        handles = dist.batch_isend_irecv(ops)
        x[2] += x[::2].sum() + torch.zeros_like(x).sum()
        for handle in handles:
            handle.wait()
        return x[2, 0].item()

    assert launch(careful, ranks=2, backend="gloo").results == [9, 9]
