import base64
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from shardlab.encoding import decode
from shardlab.notebook import lessons

FORMULAS = st.text("0123456789 ()=/,.abpv·×−→≈αβΨ²⌈⌉é’", min_size=1)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(FORMULAS, st.integers(0, 3000))
def test_utf_8_is_never_taken_for_cp1252_however_unlike_prose_it_is(formula, figure_bytes):
    figure = base64.b64encode(random.Random(0).randbytes(figure_bytes)).decode()
    text = f'"{formula}", "{figure}", "{formula}"'
    assert decode(text.encode(), "a file").text == text


def test_every_lesson_is_read_as_it_was_written():
    for name in lessons.shipped():
        raw = lessons.as_file(lessons.for_a_learner(name))
        assert decode(raw, name).text == raw.decode(), name
