"""A class on a real JupyterHub, in Chromium.

The Hub runs in mount and process namespaces of its own, over a copy of /etc and an empty /home,
so the accounts that it makes vanish with it.
"""

import csv
import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
import pytest

from shardgrade import markup
from shardgrade.classroom import exams
from shardgrade.classroom.opening import open_course
from tests.autograder import FULL, LESSON, UNSAFE, cell, work
from tests.autograder.classroom import WRITTEN
from tests.support import ROOT
from tests.system import chromium, free_port, listens, needs, new_page, running, wait_for
from tests.system.lab import Lab
from tests.system.slurm import needs_slurm

pytestmark = [
    pytest.mark.slow,
    needs("chromium", "configurable-http-proxy", "bwrap", "unshare", "nsenter", root=True),
]
HUB_PAGE = ROOT / "docs" / "hub.md"


def private_machine(home):
    """Shell lines that also let other users reach a Python, or a checkout, under root's home."""
    lines = [
        f"cp -a /etc {home}/etc",
        f"mount --bind {home}/etc /etc",
        "mount -t tmpfs none /var/log",
    ]
    needed = {Path(sys.base_prefix), Path(sys.prefix), ROOT}
    closed = {p for path in needed for p in path.parents if not p.stat().st_mode & 0o001}
    covered = closed | {Path("/home")}
    hidden = [path for path in sorted(needed) if covered & set(path.parents)]
    for number, path in enumerate(hidden):
        lines += [
            f"mkdir {home}/{number}",
            f"mount --bind {shlex.quote(str(path))} {home}/{number}",
        ]
    lines += [
        f"mount -t tmpfs -o mode=755 none {shlex.quote(str(p))}"
        for p in sorted(covered)
        if not covered & set(p.parents)
    ]
    for number, path in enumerate(map(shlex.quote, map(str, hidden))):
        lines += [f"mkdir -p {path}", f"mount --bind {home}/{number} {path}"]
    return lines


@contextmanager
def starting(port, slurm_config=None):
    """With `slurm_config`, the Hub has that as its local_config.py, and a Slurm beside it."""
    home = Path(tempfile.mkdtemp(dir="/tmp"))
    home.chmod(0o755)
    (home / "roster.csv").write_text("id,name\nada,Ada A\n")
    late = f"--late-penalty 10 --due 00={datetime.now(UTC) - timedelta(hours=1):%Y-%m-%dT%H:%M}"
    serve = f"shardgrade hub --course {home}/course --instructor prof -- --port {port}"
    if slurm_config:
        (home / "course-hub/private").mkdir(parents=True)
        (home / "course-hub/private/local_config.py").write_text(slurm_config)
        serve = f"cd {shlex.quote(str(ROOT))} && python -m tests.system.slurm {home} {serve}"
    stage = f"shardgrade init {home}/course --lessons 00 --roster {home}/roster.csv {late}"
    unshare = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
    try:
        with running(*unshare, "sh", "-ec", "\n".join([*private_machine(home), stage, serve])) as p:
            yield home, p
    finally:
        shutil.rmtree(home)


def serving(home, port, process):
    wait_for(lambda: listens(port) or process.poll() is not None)
    assert process.poll() is None
    return home, f"http://127.0.0.1:{port}", psutil.Process(process.pid).children()[0].pid


@pytest.fixture
def hub():
    with starting(port := free_port()) as (home, process):
        yield serving(home, port, process)


class Class:
    """The Hub, as its people use it."""

    def __init__(self, hub, browser):
        (self.home, self.url, self.pid), self.browser = hub, browser

    def shell(self, user, command):
        enter = ["nsenter", f"--target={self.pid}", "--mount", "--pid", "runuser", "-u", user, "--"]
        return subprocess.run([*enter, "sh", "-c", command], text=True, capture_output=True)

    def shardgrade(self, *commands, user="prof"):
        each = (f"{sys.executable} -m shardgrade {command}" for command in commands)
        done = self.shell(user, " && ".join([f"cd {self.home}/course", *each]))
        assert done.returncode == 0, done.stderr
        return done.stdout

    def log_in(self, login, password=None):
        passwords = (self.home / "course-hub/private/passwords").read_text().splitlines()
        page = new_page(self.browser)
        wait_for(lambda: page.goto(f"{self.url}/hub/login").ok)
        page.fill("#username_input", login)
        page.fill("#password_input", password or dict(map(str.split, passwords))[login])
        page.click("#login_submit")
        return page


def assignment_list(page):
    page.get_by_role("menuitem", name="Nbgrader").click()
    assert page.get_by_role("menuitem", name="Formgrader").count() == 0
    page.get_by_role("menuitem", name="Assignment List").click()


def show_every_cell(course, account):
    settings = "~/.jupyter/lab/user-settings/@jupyterlab/notebook-extension"
    every_cell = """echo '{"windowingMode": "none"}' > tracker.jupyterlab-settings"""
    course.shell(account, f"mkdir -p {settings} && cd {settings} && {every_cell}")


class Student:
    def __init__(self, course, login, account):
        show_every_cell(course, account)
        self.course, self.account, self.page = course, account, course.log_in(login)
        Lab(self.page).shows("Your total is 0 of")
        assignment_list(self.page)
        self.page.get_by_role("button", name="Fetch", exact=True).click()
        self.page.get_by_role("button", name="Submit").wait_for()
        self.open(f"{LESSON}/{LESSON}.ipynb")

    def open(self, path):
        self.page.goto(f"{self.course.url}/user/{self.account}/lab/tree/{path}")

    def type(self, old, new, saved):
        """Over the cell that has the text `old`. `saved` is a word that then shows in the file."""
        cell = self.page.locator(".jp-Cell:visible", has_text=old).last
        if "jp-MarkdownCell" in cell.get_attribute(
            "class"
        ) and "jp-mod-rendered" in cell.get_attribute("class"):
            cell.locator(".jp-RenderedMarkdown").dblclick()
        cell.locator(".cm-content").click()
        self.page.keyboard.press("Control+a")
        self.page.keyboard.insert_text(new)
        self.page.keyboard.press("Control+s")
        wait_for(
            lambda: not self.course.shell(self.account, f"grep -q {saved} ~/*/*.ipynb").returncode,
            60,
        )

    def rename(self, name):
        self.page.locator(".jp-DirListing-item", has_text=f"{LESSON}.ipynb").click()
        self.page.keyboard.press("F2")
        self.page.locator(".jp-DirListing-editor").fill(name)
        self.page.keyboard.press("Enter")
        self.page.locator(".jp-DirListing-item", has_text=name).wait_for()

    def type_without_saving(self, old, new):
        self.page.locator(".jp-Cell:visible", has_text=old).last.locator(".cm-content").click()
        self.page.keyboard.press("Control+a")
        self.page.keyboard.insert_text(new)

    def receipt(self):
        return self.page.locator(".shardlab-receipt").inner_text()

    def submit(self, count):
        assignment_list(self.page)
        self.page.get_by_role("button", name="Submit").click()
        inbound = self.course.home / "course-exchange/course/inbound"
        wait_for(
            lambda: len(list(inbound.glob(f"{self.account}+*/submission_secret.txt"))) == count, 60
        )
        self.page.get_by_role("button", name="Fetch Feedback").wait_for()

    def read_feedback(self, score):
        self.page.get_by_role("button", name="Fetch Feedback").click()
        self.page.get_by_text("view feedback").first.wait_for()
        fetched = self.course.shell(self.account, f"cd && ls {LESSON}/feedback/*/*.html")
        self.open(fetched.stdout.splitlines()[-1])
        self.page.frame_locator(".jp-HTMLViewer:visible iframe").get_by_text(
            f"Score: {score}"
        ).wait_for()


def test_a_term_on_the_hub(hub, tmp_path):
    with chromium() as browser:
        course = Class(hub, browser)
        home, url = course.home, course.url
        course.log_in("ada", "wrong").get_by_text("Invalid username or password").wait_for()
        professor = course.log_in("prof")

        def formgrader(path, column):
            professor.goto(f"{url}/user/prof/formgrader/{path}")
            professor.locator(f"td.{column} a").first.click()

        def dismiss(expected):
            professor.locator(".modal.in", has_text=expected).wait_for()

        shown = []
        professor.on("websocket", lambda link: link.on("framereceived", lambda f: shown.append(f)))
        professor.locator(".jp-LauncherCard[title='Start a new terminal session']").click()
        wait_for(lambda: professor.wait_for_timeout(100) or "prof@" in str(shown), 60)  # a prompt
        professor.locator(".xterm-screen").click()
        professor.keyboard.type("shardgrade release 00\n")
        wait_for((home / "course-exchange/course/outbound" / LESSON).exists, 90)

        ada = Student(course, "ada", "ada")
        ada.type("def ring_shift(", markup.source(cell(work(UNSAFE), "ring_shift")), "h.wait")
        ada.type("Your answer here", "A first [thought](javascript:alert(1)).", "thought")
        ada.submit(1)

        # A late enrolment, with a number for an id. It ends nobody's server.
        (home / "late.csv").write_text("id,name\n1002,Bo B\n")
        enrol = f"init . --roster {home}/late.csv", "hub --instructor prof"
        assert "The Hub is running" in course.shardgrade(*enrol, user="root")
        bo = Student(course, "1002", "u1002")
        bo.type("def running_total(", markup.source(cell(work(), "running_total")), "SOLUTION")
        bo.rename("mine.ipynb")
        bo.submit(1)

        formgrader("manage_assignments", "collect")
        dismiss("Successfully collected")
        formgrader(f"manage_submissions/{LESSON}", "autograde")  # the first student, by the button
        dismiss("Successfully autograded")
        course.shardgrade("grade")

        def adas_answers():
            professor.goto(f"{url}/user/prof/formgrader/manage_students/ada/{LESSON}")
            professor.locator("td.name a").click()
            professor.get_by_text("Rubric").wait_for()
            return professor.locator(f"input.score#{WRITTEN}")

        box = adas_answers()
        assert professor.locator("a[href*='alert']").count() == 0
        professor.locator(f"textarea#{WRITTEN}-comment").wait_for()
        professor.wait_for_load_state("networkidle")
        with professor.expect_response(lambda response: response.request.method == "PUT"):
            box.fill("1.5")
            box.press("Tab")
        professor.goto(f"{url}/user/prof/formgrader/manage_submissions/{LESSON}")
        professor.get_by_text("3.9 / 16").wait_for()  # 4 + 1.5, less 1.6 for a day late

        ada.open(f"{LESSON}/{LESSON}.ipynb")
        ada.type("A first", "A second opinion.", "opinion")
        ada.type("def ring_shift(", markup.source(cell(work(), "ring_shift")) + " # anew", "anew")
        ada.submit(2)
        course.shardgrade("import 00", "grade", "init . --extension ada:00=2999-01-01")
        assert adas_answers().input_value() == ""
        earlier = professor.get_by_text("an earlier answer was marked 1.5")
        earlier.scroll_into_view_if_needed()
        professor.screenshot(path=tmp_path / "formgrader.png")
        formgrader("manage_assignments", "release-feedback")
        dismiss("Successfully released feedback")
        ada.read_feedback("5.0 / 16.0 so far")
        ada.page.screenshot(path=tmp_path / "feedback.png")
        bo.read_feedback("2.4 / 16.0")
        assert bo.page.request.get(f"{url}/user/ada/api/contents").status == 403

        assert "1 students (1 more dropped)" in course.shardgrade("init . --drop 1002", "export")
        assert "1002" not in (home / "course/export/lessons.csv").read_text()
        assert (home / "course/submitted/1002" / LESSON / "mine.ipynb").exists()
        wait_for(lambda: "/hub/login" in bo.page.request.get(f"{url}/user/u1002/api").url, 60)
        wait_for(lambda: bo.page.goto(f"{url}/hub/home") and "/hub/login" in bo.page.url, 60)
        course.log_in("1002").get_by_text("Invalid username or password").wait_for()

    exchange = f"{home}/course-exchange/course"
    assert course.shell("u1002", f"ls /home/u1002 {exchange}/outbound").returncode == 0
    for private in "/home/ada", f"{exchange}/inbound", f"{exchange}/feedback", f"{home}/course":
        assert "Permission denied" in course.shell("u1002", f"LC_ALL=C ls {private}").stderr
    source = f"{home}/course/source/{LESSON}/{LESSON}.ipynb"
    assert "Permission denied" in course.shell("u1002", f"LC_ALL=C cat {source}").stderr


def test_no_work_is_lost_to_an_unsaved_answer_a_new_release_or_a_blank_resubmission(hub, tmp_path):
    ring_shift, running_total = (markup.source(cell(work(), name)) for name in list(FULL)[:2])
    with chromium() as browser:
        course = Class(hub, browser)
        root = course.home / "course"

        def adas_row():
            course.shardgrade("import 00", "grade", "export")
            with open(root / "export/lessons.csv", encoding="utf-8-sig") as file:
                (row,) = csv.DictReader(file)
            return row["score"], row["status"]

        course.shardgrade("init . --late-penalty 0", "release 00")
        ada = Student(course, "ada", "ada")
        ada.type_without_saving("def ring_shift(", ring_shift)
        ada.submit(1)
        assert f"{LESSON}.ipynb, with 1 of 4 answers" in ada.receipt()
        ada.page.screenshot(path=tmp_path / "receipt.png")
        assert adas_row() == ("5", "graded")

        source = json.loads((path := root / "source" / LESSON / f"{LESSON}.ipynb").read_text())
        question = source["cells"][source["cells"].index(cell(source, "running_total")) - 1]
        question["source"] = markup.source(question) + "\n\nThis sentence was missing."
        path.write_text(json.dumps(source))
        course.shardgrade("release 00")
        assert "does not have running_total as it is now released" in adas_row()[1]
        lab = Lab(ada.page)
        ada.page.locator(".lm-DockPanel-tabBar").get_by_text(f"{LESSON}.ipynb").click()
        lab.follow("Start page", to="START.md")
        lab.follow("get the newer release", to=f"{LESSON}-2.ipynb")
        lab.shows("This sentence was missing.")
        lab.document.locator(".cm-content", has_text="def running_total(").click()
        ada.page.keyboard.press("Control+a")
        ada.page.keyboard.insert_text(running_total)
        ada.submit(2)
        assert f"{LESSON}-2.ipynb, with 2 of 4 answers" in ada.receipt()
        assert adas_row() == ("9", "graded")

        lab.choose("File", "application:close-all")
        assert course.shell("ada", f"rm ~/{LESSON}/*.ipynb").returncode == 0
        ada.open("START.md")
        lab.follow("00 · Ranks", to=f"{LESSON}.ipynb")  # which fetches a blank copy
        ada.submit(3)
        assert "with 0 of 4 answers" in ada.receipt()
        score, status = adas_row()
        assert score == "9" and "submission 3 lacks answers" in status
        summary = new_page(browser)
        summary.set_content((root / "export/summary.html").read_text())
        summary.get_by_text("submission 3 lacks answers").wait_for()
        summary.screenshot(path=tmp_path / "summary.png")
        course.shardgrade("decide 00 ada --use 2")
        assert adas_row() == ("9", "graded")


def test_a_hub_whose_port_is_taken_says_so_and_stops(tmp_path):
    with socket.create_server(("127.0.0.1", port := free_port())), starting(port) as (_, process):
        assert process.wait(120) == 2


@needs_slurm
@needs("sudo")
def test_the_manuals_slurm_recipe_starts_a_students_server():
    recipe = re.findall(r"```python\n(import batchspawner.*?)```", HUB_PAGE.read_text(), re.DOTALL)[
        0
    ]
    here = {"10.0.0.1": "127.0.0.1", "teaching": "all", "/opt/shardlab": sys.prefix}
    for theirs, ours in here.items():
        recipe = recipe.replace(theirs, ours)
    with starting(port := free_port(), recipe) as (home, process), chromium() as browser:
        course = Class(serving(home, port, process), browser)
        course.shardgrade("release 00")
        Lab(course.log_in("ada")).shows("Your total is 0 of")
        queue = course.shell("ada", "squeue --noheader --format='%u %T %b'").stdout
        assert queue.split()[:2] == ["ada", "RUNNING"] and "gpu:2" in queue


def test_every_link_opens_on_the_hub(hub, tmp_path):
    from playwright.sync_api import expect

    with chromium() as browser:
        course = Class(hub, browser)
        course.shardgrade("init . --lessons 01", "release 00")
        show_every_cell(course, "ada")
        lab = Lab(page := course.log_in("ada"))
        lab.follow("00 · Ranks", to=f"{LESSON}.ipynb")  # which fetches it
        lab.wait_until_idle()
        assert page.get_by_text("Validate").count() == 0
        lab.document.get_by_role("link", name="01 · Collectives").first.click()
        page.get_by_text("01_collectives has not been released").wait_for()
        course.shardgrade("release 01")
        lab.follow("01 · Collectives", to="01_collectives.ipynb")
        for link, file in ("Glossary", "glossary.md"), ("Cheat sheet", "formulas.md"):
            lab.follow(link, to=file)
            page.locator(".lm-DockPanel-tabBar").get_by_text("01_collectives.ipynb").click()
        lab.follow("00 · Ranks", to=f"{LESSON}.ipynb")
        lab.run("%load_ext shardlab")
        lab.run("def ring_shift(", typed=markup.source(cell(work(), "ring_shift")))
        expect(lab.run('check("ring_shift"')).to_contain_text("5 of 5", timeout=120_000)
        lab.follow("src/shardlab/ranks/devices.py", to="devices.py")
        page.locator(".lm-DockPanel-tabBar").get_by_text("START.md").click()
        lab.shows("Your total is 5 of 39 points")
        page.screenshot(path=tmp_path / "start.png")
        assignment_list(page)
        page.locator(".assignment-notebooks").first.wait_for(state="attached")
        page.locator(".assignment-notebooks-link").first.click()
        page.locator(".nested_list_item").first.wait_for()
        assert page.get_by_role("button", name="Validate").count() == 0

        lab = Lab(page := course.log_in("prof"))
        page.locator(".jp-Launcher").wait_for()
        page.goto(f"{course.url}/user/prof/lab/tree/source/{LESSON}/{LESSON}.ipynb")
        lab.follow("01 · Collectives", to="01_collectives.ipynb")
        lab.follow("Glossary", to="glossary.md")


def test_a_student_gets_only_their_own_paper_and_answers_it(hub, tmp_path):
    from playwright.sync_api import expect

    with chromium() as browser:
        course = Class(hub, browser)
        home = course.home
        (home / "late.csv").write_text("id,name\nbo,Bo B\n")
        course.shardgrade(f"init . --roster {home}/late.csv", "hub --instructor prof", user="root")
        course.shardgrade("exam midterm --lessons 06", "release midterm")
        ada, bo = (
            exams.paper_of(open_course(home / "course"), "midterm", s) for s in ("ada", "bo")
        )

        show_every_cell(course, "ada")
        lab = Lab(page := course.log_in("ada"))
        lab.follow("midterm", to="midterm.ipynb")
        lab.shows(f"This is paper {ada.id}")
        expect(lab.document.get_by_alt_text("A simulated")).to_have_js_property("naturalWidth", 880)
        lab.wait_until_idle()
        lab.run("import torch")
        lab.run("midterm_1 = ", typed=f'midterm_1 = "{ada.problems["midterm_1"].answer / 1e6} MB"')
        expect(lab.run('check("midterm_1"')).to_contain_text("is read as", timeout=120_000)
        page.screenshot(path=tmp_path / "exam.png")
        page.keyboard.press("Control+s")
        wait_for(lambda: not course.shell("ada", "grep -q 'is read as' ~/*/*.ipynb").returncode, 60)
        assignment_list(page)
        page.get_by_role("button", name="Submit").click()
        page.get_by_role("button", name="Fetch Feedback").wait_for()

        page = course.log_in("bo")
        Lab(page).shows("Your exam paper")
        assignment_list(page)
        page.get_by_role("button", name="Fetch", exact=True).click()
        page.get_by_role("button", name="Submit").wait_for()
        readable = f"/home {home}/course {home}/course-hub {home}/course-exchange"
        assert course.shell("bo", f"grep -rl {ada.id} {readable}").stdout == ""
        assert "/home/bo/midterm/" in course.shell("bo", f"grep -rl {bo.id} {readable}").stdout
        assert course.shell("bo", f"cat {home}/course-hub/student/tickets/ada").returncode == 1

        course.shardgrade("import midterm", "grade", "export", "release midterm --feedback")
        assert ",midterm,2,8,graded," in (home / "course/export/lessons.csv").read_text()
        professor = course.log_in("prof")
        professor.locator(".jp-Launcher").wait_for()
        professor.goto(f"{course.url}/user/prof/formgrader/manage_students/ada/midterm")
        professor.locator("td.name a").click()
        professor.get_by_text(f"This is paper {ada.id}").wait_for()
        professor.screenshot(path=tmp_path / "exam_in_formgrader.png", full_page=True)
