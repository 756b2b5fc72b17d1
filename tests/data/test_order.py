import pytest

from shardlab.data.order import sample, shuffled
from tests.support import refereed


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 1000])
def test_an_epoch_visits_each_example_once(size):
    for epoch in range(2):
        assert sorted(shuffled(epoch * size + i, size, 0) for i in range(size)) == [*range(size)]


def test_each_epoch_and_seed_has_its_own_order():
    orders = {tuple(shuffled(at + i, 50, s) for i in range(50)) for at in (0, 50) for s in (0, 1)}
    assert len(orders) == 4


def test_the_ranks_divide_the_single_device_batch():
    shares = refereed(sample, 95, 10, 100, 7, ranks=3).results
    assert sorted(sum(shares, [])) == sorted(shuffled(at, 100, 7) for at in range(95, 105))


def test_the_order_never_changes_so_that_saved_runs_resume_at_the_same_example():
    places = 0, 1, 2, 999, 1000, 2500
    assert [shuffled(at, 1000, 7) for at in places] == [140, 364, 844, 337, 415, 205]
