"""The Jupyter server extension that serves our JupyterLab extension, which is in autograder/lab."""

import asyncio
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import url_path_join
from tornado import web
from traitlets import Bool, List, Unicode
from traitlets.config import Configurable

from shardgrade.learner import links, submitting
from shardgrade.learner.folder import Folder


class WorkingFolder(Configurable):
    """Settings of the extension. The Hub sets them for students and for the instructor."""

    released_in = Unicode(help="The exchange's folder of released lessons.").tag(config=True)
    patterns = List(list(Folder.patterns), help="Where the copies are.").tag(config=True)
    opens_first = Bool(True, help="Whether Lab opens on the start page.").tag(config=True)


class Find(APIHandler):
    _one_at_a_time = threading.Lock()

    def initialize(self, folder: Folder, opens_first: bool) -> None:
        self.folder, self.opens_first = folder, opens_first

    @web.authenticated
    async def post(self) -> None:
        link = self.get_json_body() or {}
        try:
            found = await asyncio.to_thread(self._find, link["path"], link.get("anchor") or "")
        except OSError as error:
            raise web.HTTPError(500, "%s: %s", error.filename, error.strerror) from None
        self.finish(asdict(found) | {"opensFirst": self.opens_first})

    def _find(self, path: str, anchor: str) -> links.Destination:
        with self._one_at_a_time:
            return links.find(self.folder, path, anchor)


class HandedIn(Find):
    """JupyterLab calls this after Submit, to tell the student what was handed in."""

    @web.authenticated
    async def post(self) -> None:
        lesson = (self.get_json_body() or {})["lesson"]
        self.finish({"sentences": await asyncio.to_thread(self._summary, lesson)})

    def _summary(self, lesson: str) -> list[str]:
        with self._one_at_a_time:
            copy = self.folder.copies(self.folder.released()).get(lesson)
            return submitting.summary(self.folder, copy) if copy else []


def _load_jupyter_server_extension(server: Any) -> None:
    settings = WorkingFolder(parent=server)
    released_in = Path(settings.released_in) if settings.released_in else None
    folder = Folder(Path(server.root_dir), released_in, settings.patterns)
    arguments = {"folder": folder, "opens_first": settings.opens_first}
    for name, handler in ("find", Find), ("handed-in", HandedIn):
        address = url_path_join(server.base_url, "shardlab", name)
        server.web_app.add_handlers(".*$", [(address, handler, arguments)])
