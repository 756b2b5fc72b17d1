"""Short messages in place of tracebacks, when a learner presses Stop or has restarted the kernel.

`%load_ext shardlab` loads this extension. `shardlab lab` and the Hub also load it when a kernel
starts, because a restarted kernel has not run that line yet.
"""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from shardlab.errors import in_one_line
from shardlab.notebook.statements import valid_statements

RUN_ABOVE = "Choose Run ▸ Run All Above Selected Cell, and then run this cell again."


def load_ipython_extension(shell: Any) -> None:
    if not shell.custom_exceptions:  # IPython allows only one handler, so keep the user's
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
    """Return advice on a NameError, if a cell of the saved notebook defines that name.

    `running` is the text of the cell that raised the error.
    """
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    missing = re.search(r"name '(\w+)' is not defined", error)
    if not (shell and missing) or (name := missing[1]) in shell.user_ns:
        return ""

    is_read_here = any(name in statement.reads for statement in valid_statements(running))
    advice = ""
    for cell in (cell for cell in saved_notebook()["cells"] if cell["cell_type"] == "code"):
        is_setup = "setup" in cell["metadata"].get("tags", ())
        for statement in valid_statements("".join(cell["source"])):
            if name not in statement.binds:
                continue
            if is_read_here or is_setup or statement.is_definition:
                return f"This kernel has not run the cell that defines `{name}`. {RUN_ABOVE}"
            advice = advice or (  # the learner may have meant it to be a local variable
                f"A function uses `{name}` and does not define it. If that function is your "
                f"answer, define `{name}` in it. Another cell has `{statement.first_line}`, but "
                "this kernel has not run it."
            )
    return advice


def saved_notebook() -> dict[str, Any]:
    """Read this kernel's notebook. Jupyter passes its path, and starts the kernel in its folder."""
    try:
        path = Path(Path(os.environ.get("JPY_SESSION_NAME", "")).name)
        return {"cells": []} | json.loads(path.read_bytes())
    except (OSError, ValueError, TypeError):
        return {"cells": []}
