"""An answer is read as a person meant it, or refused with a reason."""

import math
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st

from shardgrade.judge import PackedAnswer
from shardgrade.problems.expressions import NotAQuantity
from shardgrade.problems.marking import letter_of, mark_stated
from shardgrade.problems.problem import calculation
from shardgrade.problems.quantities import Ambiguous, read, readings, shown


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
        ("count", 320, ["max(320,310)", "max(310;320)", "min(320,1000)", "max(10,320,31)"]),
        ("number", 20, ["10 / 50%", "10/50%", "10 / 50 %", "20x", "20 ×", "20 times"]),
        ("share", 0.4, ["0.2 / 50%", "20% / 50%", "200/5 %", "40,0 %"]),
        ("count", 2**23, ["2²³", "2^23", "2²⁴ * 2⁻¹"]),
        ("bytes", 1.875e9, ["15/16 billion * 2 bytes", "2 bytes * 15/16 billion", "15/8 GB"]),
        ("count", 15_000, ["30 billion / 2 million", "15 000", "15,000", "15'000"]),
        ("bytes", 149.2e9, ["37.3B * 4", "37.3B * 4 bytes", "4 B * 37.3b", "37,3 B params * 4"]),
        ("bytes", 163.2e9, ["163,2 GB", "163.200,0 MB", "16,32e10", "163.2 GB per step per GPU"]),
        ("bytes", 1.2e9, ["1.2 × 10⁹", "1.2x10^9", "1,2 · 10⁹ B", "2 bytes/param * 0.6 billion"]),
        ("seconds", 0.28, ["14 GB / 400 Gbps", "14 GB / 50 GBps", "14 GB / 50 GB per second"]),
        ("number", -4, ["-2^2", "−4", "2 * -2", "-8 * 2^-1"]),
    ],
)
def test_the_ways_of_writing_one_quantity_agree(measure, value, texts):
    assert [read(text, measure) for text in texts] == pytest.approx([value] * len(texts))
    assert read(shown(value, measure), measure) == pytest.approx(value, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("1,5,5 GB", "decimals with a point"),
        ("max(1 GB)", "two or more values"),
        ("400 Gbps", "it is a rate"),
        ("7B * 2", r"can mean 7 bytes \* 2 = 14 bytes, or 7 billion \* 2 = 14 GB"),
        ("15 / 16 billion", r"can mean 15 / \(16 billion\) .* or \(15 / 16\) billion"),
        ("max(1,500, 200)", "can mean .* 1.5 kB, or .* 500 bytes"),
        ("14e18 / 5 × 10^10", "can mean"),
        ("max(" + "1,100," * 60 + "1)", "too many ways"),
        ("3 + 4 GB", "different units"),
        ("12 ms", "it is a time, and a size is asked for"),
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
        ("20 GiB", "confuse them"),
        ("18.63 GB", "confuse them"),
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


def marked(text, working):
    problem = calculation("?", measure="bytes", why="", working=working, mistakes={})
    return mark_stated("answer", replace(problem, points=2), PackedAnswer.of("answer", text))


def test_a_report_shows_how_the_answer_was_read_whether_it_is_right_or_wrong():
    for working in "3.75 GB", "5 GB":
        assert "Read as (15 / 16) billion * 4 = 3.75 GB" in str(
            marked("15/16 billion * 4", working)
        )


def test_an_answer_that_is_right_only_in_its_less_usual_reading_is_not_judged():
    report = marked("1,125 GB", "1.125 GB")
    assert not report.judged and "1125 GB = 1.125 TB, or 1.125 GB" in report.doubt
    assert marked("1,125 GB", "1125 GB").passed
    assert marked("1,125 GB", "7 GB").judged


RAISED = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


@st.composite
def expressions(draw, decimal_mark, depth=2):
    """A positive value, and one of the ways in which a person might write it."""
    kinds = ["whole", "decimal", "scientific", "power", "fraction", "percent"]
    kind = draw(st.sampled_from(kinds + ["product", "quotient", "sum", "max"] * depth))
    a, b, n = draw(st.integers(1, 999)), draw(st.integers(1, 99)), draw(st.integers(1, 23))

    def one_of(*texts):
        return draw(st.sampled_from(texts))

    if kind == "whole":
        value = a * b * 100
        return value, f"{value:,}".replace(",", one_of("", " ", "_", "," * (decimal_mark == ".")))
    if kind == "decimal":
        return float(f"{a}.{b}"), f"{a}{decimal_mark}{b}"
    if kind == "scientific":
        power = one_of(f"e{n}", f" × 10{str(n).translate(RAISED)}", f"x10^{n}", f" * 10**{n}")
        return a * 10**n, f"{a}{power}"
    if kind == "power":
        return 2**n, "2" + one_of(f"^{n}", f"**{n}", str(n).translate(RAISED))
    if kind == "fraction":
        word, scale = one_of(("billion", 1e9), ("million", 1e6), ("k", 1e3))
        return a / b * scale, f"{a}/{b} {word}"
    if kind == "percent":
        return a / (b / 100), f"{a} / {b}%"
    (x, left), (y, right) = (draw(expressions(decimal_mark, depth - 1)) for _ in range(2))
    if kind == "max":
        return max(x, y), f"max({left}{one_of(',', ', ')}{right})"
    if kind == "product":
        return x * y, f"({left}){one_of('*', ' * ', ' × ', ' x ')}({right})"
    return (x + y, f"{left} + {right}") if kind == "sum" else (x / y, f"({left}) / ({right})")


@pytest.mark.extended
@seed(28)
@settings(max_examples=400, deadline=None, database=None)
@example((1000, "max(1.1,1_000)"))
@given(expressions(".") | expressions(","))
def test_what_a_person_meant_is_one_of_the_readings_or_they_are_asked(written):
    value, text = written
    try:
        found = readings(text, "number")
    except Ambiguous:
        assert "max" in text and "," in text.replace(", ", "")
        return
    assert any(math.isclose(reading.value, value) for reading in found)
    assert math.isclose(found[0].value, value) or "max" in text
    for reading in found:  # what the student is shown has the value that was used
        assert read(reading.expression, "number") == pytest.approx(reading.value)


PIECES = [*"0123456789.,,/*^()%-+ x²⁻B", "max(", "ceil(", "e", "GB", "s", "billion", "per step"]


@pytest.mark.extended
@seed(28)
@settings(max_examples=1000, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(PIECES)).map("".join) | st.text(), st.sampled_from(["bytes", "share"])
)
def test_any_text_has_a_finite_value_or_is_refused(text, measure):
    with suppress(NotAQuantity):
        assert math.isfinite(read(text, measure))
