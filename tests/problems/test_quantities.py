"""An answer is read as a person meant it, or refused with a reason."""

from dataclasses import replace

import pytest

from shardgrade.judge import PackedAnswer
from shardgrade.problems.marking import letter_of, mark_stated
from shardgrade.problems.problem import calculation
from shardgrade.problems.quantities import NotAQuantity, read, shown


@pytest.mark.parametrize(
    ("measure", "value", "texts"),
    [
        ("bytes", 1.5e9, ["1.5 GB", "1.5GB", "1500 MB", "1,500 mb", "1.5e9", "1 500 000 kB"]),
        ("bytes", 1.5e9, ["1.5 gigabytes", "12 Gb", "12 Gbit", "3/2 GB", "1_500_000_000 B"]),
        ("bytes", 1.5e9, ["1 GB + 500 MB", "(1 + 0.5) GB", "0.75 billion × 2 bytes", "~1.5 GB."]),
        ("bytes", 1.5e9, ["3 x 0.5 GB", "3 * 0.5 = 1.5 GB", "≈ 1.5 GB", "1.5 * 10^9 bytes"]),
        (
            "bytes",
            1.5e9,
            ["about 1.5 gigs", "1.5 GB per rank", "1.5 GB/GPU", "math.ceil(1.2) * .75 GB"],
        ),
        ("bytes", 2**30, ["1 GiB", "1024 MiB", "2**30", "2^30 B", "1 gibibyte", "1024³ bytes"]),
        ("seconds", 0.28, ["280 ms", "0.28", "0.28 seconds", "280,000 µs", "14 GB / 50 GB/s"]),
        ("seconds", 0.28, ["14 GB / 400 Gb/s", "max(0.1 s, 280 ms)", "280e12 / 1000 TFLOP/s"]),
        ("seconds", 5400, ["1.5 h", "90 min", "90 mins", "3/2 hours", "sqrt(2 h * 67.5 min)"]),
        ("share", 0.25, ["25%", "25 %", "0.25", "1/4", "1 - 75%", "100 * 1/4 %", "25 percent"]),
        ("count", 3, ["3", "3 GPUs", "ceil(2.1)", "ceil(0.3 / 0.1)", "log2(8)", "6 GB / 2 GB"]),
        ("number", -4, ["-2^2", "−4", "2 * -2", "-8 * 2^-1"]),
    ],
)
def test_the_ways_of_writing_one_quantity_agree(measure, value, texts):
    assert [read(text, measure) for text in texts] == pytest.approx([value] * len(texts))
    assert read(shown(value, measure), measure) == pytest.approx(value, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("1,5 GB", "decimals with a point"),
        ("0,125 GB", "decimals with a point"),
        ("3 + 4 GB", "different units"),
        ("12 ms", "it is a time, and a size is asked for"),
        ("7B * 2 bytes", 'write "billion" out'),
        ("12 furlongs", "'furlongs' does not fit"),
        ("2(3 - 1) GB", r"write \* before a bracket"),
        ("(12 GB", "ends too early"),
        ("1 / 0", "no value"),
        ("9^9^9^9", "no value"),
        ("(-1)^0.5", "no value"),
        ("(" * 400, "no value"),
        ("1" * 501, "over 500 characters"),
        ("__import__('os')", "does not fit"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(text, says):
    with pytest.raises(NotAQuantity, match=says):
        read(text, "bytes")


@pytest.mark.parametrize(
    "text", ["B", "b", " (b) ", "B.", "B) ZB-V", "B (1F1B)", "option B", "B - ZB-V"]
)
def test_a_letter_may_be_written_in_any_usual_way(text):
    assert letter_of(text, 5) == "B"


@pytest.mark.parametrize(
    "text", ["F", "AB", "A or B", "A, B", "(A) or (B)", "A-B", "2", "A ring all-reduce"]
)
def test_anything_but_one_letter_is_refused(text):
    with pytest.raises(NotAQuantity, match="one letter, from A to E"):
        letter_of(text, 5)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("20.1 GB", "2 of 2"),
        ("20.5 GB", "20.5 GB is not right. It is close"),
        ("20 GiB", "one for the other"),
        ("18.63 GB", "one for the other"),
        ("20 Gb", "That is in bits"),
        (20, "With no unit, a number is in bytes"),
        ("", "not attempted"),
        ([20], "neither text nor a number"),
    ],
)
def test_a_slip_of_the_unit_is_recognised(text, says):
    problem = calculation("?", measure="bytes", why="", working="20 GB", mistakes={})
    problem = replace(problem, points=2)
    assert says in str(mark_stated("answer", problem, PackedAnswer.of("answer", text)))
