"""The fork server: the process that starts the ranks, and kills them when the run ends.

It reads one JSON request per line. On "stop", or when its input closes because its owner has died,
it kills all its descendants. It runs as a script, so that it imports torch only when it has to fork
a rank.
"""

import ctypes
import gc
import json
import os
import select
import shutil
import signal
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

import psutil

PR_SET_CHILD_SUBREAPER = 36


def send_event(*event: Any) -> None:
    with suppress(BrokenPipeError):
        os.write(1, json.dumps(event).encode() + b"\n")


def run_child(request: dict[str, Any], variables: dict[str, str]) -> NoReturn:
    """In a forked child: execute the request's command, or become a rank."""
    try:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open(os.path.join(request["folder"], "log"), os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with suppress(OSError):
            os.chdir(request["cwd"])
        os.environ.clear()
        os.environ.update(request["environment"] | variables)
        if request["command"]:
            os.execvp(request["command"][0], request["command"])
        import_module("shardlab.ranks.rank").main(request["folder"])
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def kill_descendants(children: dict[int, int]) -> None:
    while True:
        descendants = psutil.Process().children(recursive=True)
        for pid in children:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
        children.clear()
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        for process in descendants:
            with suppress(ChildProcessError):
                os.waitpid(process.pid, 0)
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return


def serve(children: dict[int, int]) -> None:
    while True:
        if select.select([0], [], [], 0.02 if children else None)[0]:
            # The owner waits for each reply, so at most one request is ever in the pipe.
            line = sys.stdin.readline()
            if not line:
                return
            request = json.loads(line)
            if request == "stop":
                kill_descendants(children)
                send_event("stopped")
                continue
            for name in request["preload"]:
                if name not in sys.modules:
                    gc.disable()  # a tenth of torch's import goes to collections that find nothing
                    import_module(name)
                    # Without this, a forked rank's first collection would copy every page.
                    gc.freeze()
                    gc.enable()
            for index, variables in enumerate(request["processes"]):
                pid = os.fork()
                if pid == 0:
                    run_child(request, variables)
                children[pid] = index
            send_event("started")
        for pid in list(children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                send_event("exit", children.pop(pid), os.waitstatus_to_exitcode(status))


def main(home: str) -> None:
    if sys.platform == "linux":  # adopt orphans, so that not even `setsid` escapes
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # When a whole job gets SIGTERM, our owner decides whether the ranks may first save their work.
    signal.signal(signal.SIGTERM, lambda *_: None)
    children: dict[int, int] = {}
    try:
        serve(children)
    finally:
        kill_descendants(children)
        shutil.rmtree(home, ignore_errors=True)
    os._exit(0)  # unloading torch takes half a second


if __name__ == "__main__":
    main(sys.argv[1])
