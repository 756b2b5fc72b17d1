"""Short words in a notebook for two things that are no bug: Stop, and a kernel that is fresh.

`%load_ext shardlab` loads this. `shardlab lab` and the Hub load it as each kernel starts, since a
fresh kernel has not run that line either.
"""

import ast
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardlab.errors import in_one_line
from shardlab.notebook.statements import DEFINITIONS, binds_and_reads

RUN_ABOVE = "Choose Run ▸ Run All Above Selected Cell, and then run this cell again."


def load_ipython_extension(shell: Any) -> None:
    if not shell.custom_exceptions:  # there is room for one handler, and it may be the user's
        shell.set_custom_exc((KeyboardInterrupt,), _stopped)
    if _advise not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _advise)


def _stopped(shell: Any, kind: type, error: Any, traceback: Any, tb_offset: Any = None) -> None:
    shell.showtraceback((kind, in_one_line(error), traceback))


def _advise(result: Any) -> None:
    error = str(result.error_in_exec) if result else ""
    if advice := about_missing_name(error, result.info.raw_cell if error else ""):
        print(advice)
    elif error == "Cell magic `%%torchrun` not found.":
        print(f"This kernel has not run the lesson's set-up cell. {RUN_ABOVE}")


def about_missing_name(error: str, running: str = "") -> str:
    """What to do about a NameError, if a cell of the saved notebook defines that name.

    `running` is the text of the cell that raised the error.
    """
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    missing = re.search(r"name '(\w+)' is not defined", error)
    if not (shell and missing) or (name := missing[1]) in shell.user_ns:
        return ""

    def statements(source: str) -> Iterator[tuple[ast.stmt, frozenset[str], frozenset[str]]]:
        with suppress(SyntaxError, ValueError, RecursionError):
            for node in ast.parse(shell.transform_cell(source)).body:
                yield node, *binds_and_reads(node, "cell")

    is_read_here = any(name in reads for _, _, reads in statements(running))
    advice = ""
    for cell in (cell for cell in saved_notebook()["cells"] if cell["cell_type"] == "code"):
        is_setup = "setup" in cell["metadata"].get("tags", ())
        for node, binds, _ in statements("".join(cell["source"])):
            if name in binds and (is_read_here or is_setup or isinstance(node, DEFINITIONS)):
                return f"This kernel has not run the cell that defines `{name}`. {RUN_ABOVE}"
            if name in binds and not advice:  # a function may have it as a local that was forgotten
                advice = (
                    f"A function uses `{name}` and does not define it. If that function is your "
                    f"answer, define `{name}` in it. Another cell has "
                    f"`{ast.unparse(node).splitlines()[0][:80]}`, but this kernel has not run it."
                )
    return advice


def saved_notebook() -> dict[str, Any]:
    """Jupyter's server tells a kernel its notebook's path, and starts it in that folder."""
    try:
        path = Path(Path(os.environ.get("JPY_SESSION_NAME", "")).name)
        return {"cells": []} | json.loads(path.read_bytes())
    except (OSError, ValueError, TypeError):
        return {"cells": []}
