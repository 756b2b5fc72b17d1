"""Giving each student on the Hub their own exam paper through the exchange, and no other.

The instructor's account cannot create a file that only one student can read. So each paper has a
name that cannot be guessed, in a folder that cannot be listed, as nbgrader's feedback does. The
name is a hash of the student's ticket and the exam's cover. `shardgrade hub` gives a ticket only to
its student's account, and the cover is in the exchange only while the exam is released.
"""

import hashlib
import json
import os
import pwd
from pathlib import Path

from nbgrader.exchange.default import ExchangeFetchAssignment
from traitlets import Unicode

from shardgrade.learner.folder import is_exam


def place(in_exchange: Path, ticket: str, cover: bytes) -> Path:
    """Return the folder of a paper. `in_exchange` is the course's folder in the exchange."""
    return in_exchange / "papers" / hashlib.sha256(ticket.encode() + cover).hexdigest()


class FetchOwnPaper(ExchangeFetchAssignment):
    tickets = Unicode(help="The folder with a ticket for each account.").tag(config=True)

    def init_src(self) -> None:
        super().init_src()
        name = self.coursedir.assignment_id
        released = Path(self.outbound_path, name, f"{name}.ipynb")
        cover = released.read_bytes() if released.is_file() else b"{}"
        if not is_exam(json.loads(cover)):
            return
        ticket = Path(self.tickets, pwd.getpwuid(os.getuid()).pw_name)
        folder = place(Path(self.course_path), ticket.read_text() if ticket.exists() else "", cover)
        if not folder.is_dir():
            self.fail(
                f"There is no paper of {name} for you. Ask your instructor to run "
                f"`shardgrade exam {name}` and `shardgrade hub` again."
            )
        self.src_path = str(folder)
