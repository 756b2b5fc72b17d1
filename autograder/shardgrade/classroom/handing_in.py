"""The student's Submit button on the Hub. It hands in the file that the start page links to."""

import os
import shutil
from pathlib import Path
from typing import Any

from nbgrader.exchange.default import ExchangeSubmit

from shardgrade.learner import submitting
from shardgrade.learner.folder import Folder


class SubmitOwnCopy(ExchangeSubmit):
    def init_src(self) -> None:
        outbound = Path(self.root, self.coursedir.course_id, "outbound")
        folder = Folder(Path(self.assignment_dir).resolve(), outbound)
        lesson = self.coursedir.assignment_id = Path(self.coursedir.assignment_id).name
        if not (copy := folder.copies(folder.released()).get(lesson)):
            self.fail(f"Nothing was handed in: no notebook of {lesson} in your folder can be read.")
        else:
            self.src_path, self._summary = str(copy.path), submitting.summary(folder, copy)

    def check_filename_diff(self) -> None:
        """The grader takes a notebook under any name."""

    def do_copy(self, src: str, dest: str, log: Any = None) -> None:
        os.makedirs(dest)
        shutil.copy2(src, dest)

    def copy_files(self) -> None:
        super().copy_files()
        self.log.info("%s", " ".join(self._summary))
