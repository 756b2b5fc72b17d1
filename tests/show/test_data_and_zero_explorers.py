import pytest

from shardlab.show.buckets import all_reduce_times, bucket_explorer
from shardlab.show.formats import format_explorer
from shardlab.show.zero import zero_explorer


def test_a_network_that_keeps_up_leaves_one_bucket_and_one_that_does_not_is_always_busy():
    for buckets, expected in (8, 100 + 1 + 60 / 8), (200, 0.5 + 200 + 60):
        _, end = all_reduce_times(buckets, transfer_ms=60, latency_ms=1)[-1]
        assert end == pytest.approx(expected)


@pytest.mark.parametrize(
    "build, control, value, before, after",
    [
        (bucket_explorer, "buckets", 1, "8.5 ms", "61.0 ms"),
        (format_explorer, "name", "FP4 E2M1", "becomes 1.00136e-05", "becomes 0."),
        (zero_explorer, "ranks", 4, "stage 1 31.4 GB", "stage 1 52.5 GB"),
    ],
)
def test_a_control_redraws_the_picture(build, control, value, before, after):
    box = build()
    assert before in box.view.value
    box.controls[control].value = value
    assert after in box.view.value
