"""The process that starts ranks and outlives its owner just long enough to end them.

It reads one JSON order a line. When told to stop, or when its input closes because the kernel was
killed, it kills all that it started and all that those started. It is run as a script, so that
torch is imported only if something is to be forked.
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


def report(*event: Any) -> None:
    with suppress(BrokenPipeError):
        os.write(1, json.dumps(event).encode() + b"\n")


def become(order: dict[str, Any], variables: dict[str, str]) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open(os.path.join(order["folder"], "log"), os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with suppress(OSError):
            os.chdir(order["cwd"])
        os.environ.clear()
        os.environ.update(order["environment"] | variables)
        if order["command"]:
            os.execvp(order["command"][0], order["command"])
        import_module("shardlab.ranks.rank").main(order["folder"])
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def end_all(children: dict[int, int]) -> None:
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
            order = json.loads(line)
            if order == "stop":
                end_all(children)
                report("stopped")
                continue
            for name in order["preload"]:
                if name not in sys.modules:
                    gc.disable()  # a tenth of torch's import goes to collections that find nothing
                    import_module(name)
                    # Without this, a forked rank's first collection would copy every page.
                    gc.freeze()
                    gc.enable()
            for index, variables in enumerate(order["processes"]):
                pid = os.fork()
                if pid == 0:
                    become(order, variables)
                children[pid] = index
            report("started")
        for pid in list(children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                report("exit", children.pop(pid), os.waitstatus_to_exitcode(status))


def main(home: str) -> None:
    if sys.platform == "linux":  # adopt orphans, so that not even `setsid` escapes
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # When a whole job gets SIGTERM, our owner decides whether the ranks may first save their work.
    signal.signal(signal.SIGTERM, lambda *_: None)
    children: dict[int, int] = {}
    try:
        serve(children)
    finally:
        end_all(children)
        shutil.rmtree(home, ignore_errors=True)
    os._exit(0)  # unloading torch takes half a second


if __name__ == "__main__":
    main(sys.argv[1])
