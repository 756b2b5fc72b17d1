import base64
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardlab.encoding import decode
from shardlab.errors import InputError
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_unicode_is_read_without_a_notice_with_or_without_a_byte_order_mark(encoding, mark):
    raw = f"{mark}id,Müller\n".encode(encoding)
    text, found = decode(raw, "a file", notify=pytest.fail)
    assert text == "id,Müller\n" == raw.decode(found.replace("utf-8", "utf-8-sig"))


def test_cp1252_gets_a_notice_and_any_other_code_page_is_refused():
    notices = []
    assert decode("café".encode("cp1252"), "a file", notify=notices.append) == ("café", "cp1252")
    assert "'café'" in notices[0] and decode(b"", "a file").text == ""
    with pytest.raises(InputError, match="--encoding"):
        decode("Kraków ť".encode("cp1250"), "a file")
