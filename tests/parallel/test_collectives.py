import math

import pytest
import torch
import torch.distributed as dist

from shardlab.parallel import collectives
from shardlab.trace import span
from tests.support import refereed

LENGTH = 60  # divides among 1 to 5 ranks


def each_against_torch(members):
    group = dist.new_group(members)
    if dist.get_rank() not in members:
        return
    for length in LENGTH, 7, 2:
        x = torch.randn(length, dtype=torch.float64)
        total, root = x.clone(), x.clone()
        dist.all_reduce(total, group=group)
        dist.broadcast(root, members[-1], group)
        for name, args, expected in [
            ("ring_all_reduce", (), total),
            ("tree_all_reduce", (), total),
            ("tree_broadcast", (members[-1],), root),
        ]:
            with span(f"{name} {length}"):
                getattr(collectives, name)(ours := x.clone(), *args, group)
            torch.testing.assert_close(ours, expected)
    rows = torch.randn(LENGTH, dtype=torch.float64).view(len(members), -1)
    dist.all_to_all_single(expected := torch.empty_like(rows), rows, group=group)
    with span(f"all_to_all {LENGTH}"):
        assert torch.equal(collectives.all_to_all(rows, group), expected)


@pytest.mark.quick_cases("[0]")
@pytest.mark.parametrize(
    "members", [[0], [0, 1], [0, 2, 3], [0, 1, 2, 3], [1, 2, 3, 4, 5]], ids=str
)
def test_values_equal_torchs_and_costs_equal_the_table(members):
    trace = refereed(each_against_torch, members, ranks=members[-1] + 1).trace
    p, n = len(members), 8 * LENGTH
    depth = math.ceil(math.log2(p))
    for name, rounds, nbytes in [
        ("ring_all_reduce", 2 * (p - 1), 2 * n * (p - 1) // p),
        ("tree_broadcast", depth, n * depth),
        ("all_to_all", p - 1, n * (p - 1) // p),
    ]:
        part = trace.within(f"{name} {LENGTH}")
        assert (part.rounds, max(part.bytes_sent)) == (rounds, nbytes), name
    tree = trace.within(f"tree_all_reduce {LENGTH}")
    assert tree.rounds <= 2 * depth and max(tree.bytes_sent) == n * depth
