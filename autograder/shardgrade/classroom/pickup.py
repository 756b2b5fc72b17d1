"""How a student on the Hub gets their own paper through the exchange, and nobody else's.

The instructor's account cannot make a file that only one student can read. So each paper lies under
a name that cannot be guessed, in a folder that cannot be listed, as nbgrader's feedback does. The
name comes from the student's ticket, which `shardgrade hub` gives to their account alone, and from
the exam's cover, which is in the exchange only while the exam is released.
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
    """The folder of a paper. `in_exchange` is the course's own folder there."""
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
