"""A learner's first hour, in JupyterLab in a real Chromium."""

import json

import nbformat
import pytest

from shardgrade import markup
from shardlab.notebook import lessons
from tests.answers import solved
from tests.autograder import UNSAFE, cell, work
from tests.system import needs, wait_for
from tests.system.lab import served

pytestmark = [pytest.mark.slow, needs("chromium")]
LESSON = "06_1f1b"


def test_a_learner_sees_figures_moves_a_slider_is_graded_and_trains(tmp_path):
    from playwright.sync_api import expect

    lessons.copy_missing(tmp_path / "work")
    path = tmp_path / "work" / f"{LESSON}.ipynb"
    notebook = json.loads(path.read_text())
    for given, solution in zip(notebook["cells"], solved(LESSON)["cells"]):
        if markup.is_answer(given) and markup.grade_id(given) != "one_f_one_b":
            given["source"] = solution["source"]
        elif markup.is_answer(given):
            typed = markup.source(solution)
    path.write_text(json.dumps(notebook))
    with served(tmp_path / "work", tmp_path / "settings") as lab:
        page = lab.page
        lab.follow("06 · 1F1B", to=LESSON)
        lab.wait_until_idle()
        figures = lab.document.locator(".jp-RenderedMarkdown img")
        expect(figures).to_have_count(sum(len(c.get("attachments", ())) for c in notebook["cells"]))
        assert all(figures.evaluate_all("all => all.map(image => image.naturalWidth > 100)"))

        editor = page.locator(".jp-CodeCell .cm-content", has_text="def one_f_one_b(")
        editor.click()
        page.keyboard.press("Control+a")
        page.keyboard.insert_text(typed)
        lab.choose("Run", "runmenu:run-all")
        page.set_default_timeout(600_000)  # the lesson may download GPT-2
        report = page.locator(".shardgrade", has_text="one_f_one_b:")
        report.wait_for()
        assert "FAIL" not in report.inner_text() and "ok" in report.inner_text()
        page.locator(".jp-CodeCell", has_text="%%torchrun").last.get_by_text(
            "[rank"
        ).first.wait_for()
        lab.wait_until_idle()

        explorer = page.locator(".jp-OutputArea-output", has=page.locator(".noUi-handle")).first
        picture = explorer.locator("img")
        before = picture.get_attribute("src")
        explorer.locator(".noUi-handle").first.press("ArrowRight")
        expect(picture).not_to_have_attribute("src", before, timeout=120_000)
        assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0
        page.screenshot(path=tmp_path / "lab.png")


def test_a_learner_goes_from_the_start_page_to_the_right_total(tmp_path):
    from playwright.sync_api import expect

    expect.set_options(timeout=120_000)
    folder, the_check = tmp_path / "work", 'check("ring_shift"'
    wrong, right = (markup.source(cell(w, "ring_shift")) for w in (work(UNSAFE), work()))
    with served(folder, tmp_path / "settings") as lab:
        page = lab.page
        lab.shows("Your total is 0 of")
        expect(lab.document.get_by_alt_text("A map")).not_to_have_js_property("naturalWidth", 0)
        assert page.get_by_role("menuitem", name="Nbgrader").count() == 0
        page.screenshot(path=tmp_path / "start.png")

        lab.follow("00 · Ranks", to="00_ranks.ipynb")
        lab.wait_until_idle()
        assert lab.document.get_by_text("Validate").count() == 0
        lab.run("%load_ext shardlab")
        lab.run("def ring_shift(", typed=wrong)
        expect(lab.run(the_check)).to_contain_text("ring_shift: 4 of 5 points")
        lab.follow("Start page", to="START.md")
        lab.shows("at ring_shift. Your total is 4 of")

        lab.follow("00 · Ranks", to="00_ranks.ipynb")
        lab.run("def ring_shift(", typed=right)
        expect(lab.run(the_check)).to_contain_text("ring_shift: 5 of 5 points")
        for link, file, text in [
            ("Glossary", "glossary.md", "all-gather"),
            ("Cheat sheet", "formulas.md", "ring all-reduce"),
            ("src/shardlab/trace/matching.py", "matching.py", "import"),
            ("01 · Collectives", "01_collectives.ipynb", "You need"),
        ]:
            lab.follow(link, to=file)
            lab.shows(text)
            page.locator(".lm-DockPanel-tabBar").get_by_text("00_ranks.ipynb").click()

        lab.run("def introduce", typed="launch(time.sleep, 600, ranks=2)  # stop this")
        stopped = lab.cell("# stop this").locator(".jp-OutputArea")
        page.get_by_text("| Busy").wait_for()
        page.wait_for_timeout(1000)
        lab.choose("Kernel", "kernelmenu:interrupt")
        expect(stopped).to_have_text("KeyboardInterrupt: you stopped this cell.")
        lab.run("# stop this", typed="pass")

        lab.choose("Kernel", "kernelmenu:restart-and-clear")
        page.get_by_role("button", name="Confirm Kernel Restart").click()
        expect(lab.document.locator(".shardgrade")).to_have_count(0)
        lab.wait_until_idle()
        expect(lab.run(the_check)).to_contain_text("has not run the cell that defines `check`")
        page.screenshot(path=tmp_path / "fresh_kernel.png")
        page.locator(".lm-DockPanel-tabBar").get_by_text("START.md").click()
        lab.shows("at running_total. Your total is 5 of")

        lab.follow("00 · Ranks", to="00_ranks.ipynb")
        lab.cell(the_check).locator(".cm-content").click()
        lab.choose("Run", "notebook:run-all-above")
        expect(lab.run(the_check)).to_contain_text("ring_shift: 5 of 5 points")
        page.keyboard.press("Control+s")
        wait_for(lambda: "5 of 5 points" in (folder / "00_ranks.ipynb").read_text(), 60)

    # Another day, and the lesson has a newer release.
    notebook = json.loads((folder / "00_ranks.ipynb").read_text())
    notebook["metadata"]["shardlab"]["release"] = "an older one"
    (folder / "00_ranks.ipynb").write_text(old := json.dumps(notebook))
    with served(folder, tmp_path / "settings") as lab:
        lab.shows("Your total is 5 of")
        lab.page.screenshot(path=tmp_path / "another_day.png")
        lab.follow("get the newer release", to="00_ranks-2.ipynb")
        lab.shows("BEGIN SOLUTION")
        lab.follow("Start page", to="START.md")
        expect(lab.document.get_by_text("get the newer release")).to_have_count(0)
        lab.shows("Your total is 5 of")
    assert (folder / "00_ranks.ipynb").read_text() == old


def test_a_learner_practises_twice_and_brings_an_answer_to_the_capstone(tmp_path):
    from playwright.sync_api import expect

    expect.set_options(timeout=120_000)
    folder = tmp_path / "work"
    lessons.copy_missing(folder)
    (folder / "15_all_together.ipynb").write_text(json.dumps(solved("15_all_together")))
    with served(folder, tmp_path / "settings") as lab:
        page = lab.page
        for number in 1, 2:
            page.locator(".lm-DockPanel-tabBar").get_by_text("START.md").click()
            lab.document.get_by_role("link", name="06", exact=True).click()
            page.locator(".jp-mod-current", has_text=f"practice-06-{number}.ipynb").wait_for()
            lab.shows("Problem 3")
        lab.wait_until_idle()
        lab.choose("Run", "runmenu:run-all")
        lab.shows("Try it first")
        expect(lab.document.locator(".shardgrade").last).to_contain_text("0 of 4 points")
        lab.run("practice_1 = ", typed='practice_1 = "3 kB"')
        expect(lab.run('check("practice_1"')).to_contain_text("3 kB is not right")
        expect(lab.run("solutions()")).to_contain_text("warm-up forward passes")
        page.set_viewport_size({"width": 1300, "height": 2600})
        page.screenshot(path=tmp_path / "practice.png")

        page.locator(".lm-DockPanel-tabBar").get_by_text("START.md").click()
        page.screenshot(path=tmp_path / "start.png")
        lab.follow("21 · Capstone", to="21_capstone.ipynb")

        def has_begun():  # Lab drops a run that comes while the kernel is starting
            lab.run("%load_ext shardlab")
            page.wait_for_timeout(1000)
            return "[ ]" not in lab.cell("%load_ext").locator(".jp-InputPrompt").inner_text()

        wait_for(has_begun, 60)
        lab.run('bring("parallel')
        expect(lab.cell('# bring("parallel')).to_contain_text("def mesh_groups")
        lab.shows("No saved answer to parallel_attention, vocab_cross_entropy")
        page.screenshot(path=tmp_path / "brought.png")


def test_a_link_to_a_section_opens_at_that_section(tmp_path):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    (folder := tmp_path / "work").mkdir()
    filler = [nbformat.v4.new_markdown_cell(f"Paragraph {number}.") for number in range(60)]
    links = "[manual](reference/docs/gpus.md#what-has-run), [below](#the-last-section)"
    first, last = map(nbformat.v4.new_markdown_cell, [links, "## The last section"])
    nbformat.write(nbformat.v4.new_notebook(cells=[first, *filler, last]), folder / "mine.ipynb")
    with served(folder, tmp_path / "settings") as lab:
        lab.shows("Your total is 0 of")
        lab.page.locator(".jp-DirListing-item", has_text="mine.ipynb").dblclick()
        lab.page.locator(".jp-Dialog button.jp-mod-accept").click()  # it names no kernel
        lab.follow("manual", to="gpus.md")
        expect(lab.document.get_by_role("heading", name="What has run")).to_be_in_viewport()
        lab.page.locator(".lm-DockPanel-tabBar").get_by_text("mine.ipynb").click()
        heading = lab.document.get_by_role("heading", name="The last section")
        expect(heading).not_to_be_in_viewport()
        lab.document.get_by_role("link", name="below").click()
        expect(heading).to_be_in_viewport()
