import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from matplotlib.text import Text
from pptx import Presentation

from images.draw.shapes import box, write_text
from shardlab.errors import InputError
from slides import legibility
from slides.build import build, lectures
from slides.figures import lecture_12, lecture_13
from slides.figures.drawing import board

each_lecture = pytest.mark.parametrize("lecture", lectures(), ids=lambda lecture: lecture.name)


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def slides_of(lecture):
    """The title, the body and the notes of each slide, without the title and section slides."""
    parts = re.split(r"(?m)^## ", lecture.text)[1:]
    return [re.match(r"(?s)(.*?)\n(.*?)(?:::: notes\n(.*?)\n:::|$)", p).groups("") for p in parts]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Build a lecture the first time that a test asks for it. Illegible figures raise an error."""
    folder = tmp_path_factory.mktemp("slides")

    def deck(lecture):
        if not (folder / f"{lecture.name}.pptx").exists():
            build(folder, [lecture.name])
        return folder / f"{lecture.name}.pptx"

    return deck


@each_lecture
def test_the_notes_time_every_slide_and_fill_about_75_minutes(lecture):
    times = {
        title: re.match(r"\*\*(\d+) min\.\*\* \S", notes) for title, _, notes in slides_of(lecture)
    }
    assert [title for title, time in times.items() if not time] == []
    assert len(times) == len(slides_of(lecture)), "two slides have the same title"
    assert 70 <= sum(int(time[1]) for time in times.values()) <= 77


@each_lecture
def test_a_lecture_is_mostly_figures_and_has_questions_a_problem_and_a_demo(lecture):
    titles, bodies, notes = zip(*slides_of(lecture))
    kinds = [title.partition(":")[0] for title in titles]
    assert kinds.count("Predict") >= 3
    assert kinds.count("Worked problem") >= 1
    assert kinds.count("Live demo") == 1
    assert lecture.demo.name in bodies[kinds.index("Live demo")]
    assert sum("![" in body for body in bodies) > len(bodies) / 2
    assert sum("**Misunderstanding:**" in text for text in notes) >= 5
    assert "![](" not in lecture.text, "a figure lacks its alt text"


@pytest.mark.extended
@needs("pandoc")
@each_lecture
def test_powerpoint_and_the_browser_have_the_same_slides_with_notes_and_alt_text(lecture, built):
    slides = Presentation(built(lecture)).slides
    # Where a slide has more than one layout holds, pandoc goes on to a slide without a title.
    expected = 1 + len(re.findall(r"(?m)^##? ", re.sub(r"(?s)```.*?```", "", lecture.text)))
    assert (
        len(slides) == built(lecture).with_suffix(".html").read_text().count("<section") == expected
    )
    with_notes = [
        s for s in slides if s.has_notes_slide and "min." in s.notes_slide.notes_text_frame.text
    ]
    assert len(with_notes) == len(slides_of(lecture))
    described = [text for slide in slides for text in slide._element.xpath(".//p:pic//@descr")]
    assert described == re.findall(r"!\[(.*)\]\(", lecture.text)


@pytest.mark.extended
@each_lecture
def test_the_demo_prints_what_the_slide_shows(lecture, tmp_path):
    run = [sys.executable, lecture.demo]
    printed = subprocess.run(run, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    shown = "".join(re.findall(r"(?s)```output\n(.*?)```", lecture.text))
    assert shown
    for line in shown.splitlines():  # a slide may wrap a long line
        assert " ".join(line.split()) in " ".join(printed.split())


@pytest.mark.extended
@pytest.mark.parametrize("draw", [lecture_12.plan_memory, lecture_12.plan_time, lecture_13.tuning])
def test_a_predicted_figure_has_the_numbers_that_its_alt_text_quotes(draw):
    (lecture,) = lectures([draw.__module__[-2:]])
    for step, figure in enumerate(draw(), 1):
        (alt_text,) = re.findall(rf"!\[(.*)\]\(figures/{draw.__name__}-{step}.png", lecture.text)
        labels = " ".join(text.get_text() for text in figure.findobj(Text))
        quoted, drawn = (
            set(re.findall(r"[\d.]+ (?:GB|ms|s\b|s(?=econds))", text))
            for text in (alt_text, labels)
        )
        assert quoted and quoted <= drawn


@pytest.mark.parametrize(
    ("draw", "fault"),
    [
        (lambda axes: write_text(axes, 5, 5, "tiny", size=9), "9.0 points"),
        (lambda axes: write_text(axes, 23.9, 5, "over the edge"), "cut off"),
        (lambda axes: box(axes, 5, 5, 1, 1, text="a long label"), "larger than its box"),
        (lambda axes: write_text(axes, 12.5, 1, "beside"), "covers"),
    ],
)
def test_illegible_text_in_a_figure_is_named(draw, fault):
    with board() as axes:
        write_text(axes, 12, 1, "legible")
        assert list(legibility.faults(axes.figure)) == []
        draw(axes)
    (found,) = legibility.faults(axes.figure)
    assert fault in found


def test_an_unknown_lecture_is_refused_before_anything_is_built(tmp_path):
    with pytest.raises(InputError, match="no lecture 99. Choose from .*05"):
        build(tmp_path, ["5", "99"])
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


OVERFLOWING = """[...document.querySelectorAll("section")].filter(slide =>
    [slide, ...slide.querySelectorAll("h2, p, pre, td")].some(part =>
        part.scrollHeight > part.clientHeight + 2 || part.scrollWidth > part.clientWidth + 1)
).map(slide => slide.firstElementChild.textContent)"""


@pytest.mark.slow
@needs("pandoc")
@needs("chromium")
@each_lecture
def test_nothing_overflows_in_the_browser(lecture, built, browser):
    page = browser.new_page()
    page.goto(built(lecture).with_suffix(".html").as_uri() + "?notes")
    assert page.evaluate(OVERFLOWING) == []
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")


@pytest.mark.slow
@needs("pandoc")
@needs("chromium")
def test_the_speakers_window_follows_the_slides_and_alone_shows_the_notes(built, browser):
    page = browser.new_page()
    page.goto(built(lectures()[0]).with_suffix(".html").as_uri())
    with page.expect_popup() as popup:
        page.keyboard.press("s")
    speaker = popup.value
    speaker.wait_for_load_state()
    page.keyboard.press("ArrowRight")
    speaker.wait_for_url("**#2")
    assert speaker.locator(".current .notes").is_visible()
    assert not page.locator(".current .notes").is_visible()
    title = page.locator("h2").nth(1).inner_text()
    speaker.get_by_text(f"min. Next: {title}").wait_for()
    speaker.keyboard.press("ArrowRight")
    page.wait_for_url("**#3")


@pytest.mark.slow
@needs("pandoc")
@needs("soffice")
@needs("pdftotext")
@each_lecture
def test_no_text_leaves_a_powerpoint_slide(lecture, built, tmp_path):
    office = ["soffice", f"-env:UserInstallation={tmp_path.as_uri()}", "--headless"]
    subprocess.run([*office, "--convert-to", "pdf", built(lecture)], cwd=tmp_path, check=True)
    subprocess.run(["pdftotext", "-bbox", f"{lecture.name}.pdf", "words"], cwd=tmp_path, check=True)
    for number, page in enumerate(ElementTree.parse(tmp_path / "words").findall(".//{*}page"), 1):
        words = [word for word in page if word.text != str(number)]
        assert max(float(word.get("yMax")) for word in words) < 400, f"slide {number}"
        assert max(float(word.get("xMax")) for word in words) < 710, f"slide {number}"
