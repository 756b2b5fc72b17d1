"""Running a notebook in a new kernel."""

import tempfile

from nbclient import NotebookClient
from traitlets.config import Config


def execute(notebook, folder=None, *, timeout, **options):
    """Over Unix sockets, because another test's ranks can take the kernel's TCP port."""
    with tempfile.TemporaryDirectory() as name:
        sockets = Config(KernelManager={"transport": "ipc", "ip": f"{name}/kernel"})
        options |= {"config": sockets, "resources": {"metadata": {"path": folder or ""}}}
        NotebookClient(notebook, timeout=timeout, **options).execute()
