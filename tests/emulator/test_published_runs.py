import pytest

from benchmarks.emulator import error
from shardlab.planner import published


@pytest.mark.extended
def test_the_emulated_step_of_a_published_run_is_within_a_tenth_of_its_time():
    assert abs(error(published.megatron_2021()[0])) < 0.1
