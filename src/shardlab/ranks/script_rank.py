"""One rank of `shardlab run`: install the recorder, and then behave like `python SCRIPT`."""

import atexit
import json
import os
import runpy
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from shardlab.ranks import cpu_fallback
from shardlab.ranks.connection import Connection
from shardlab.ranks.rank import use_file_rendezvous
from shardlab.ranks.timing import wait_for_gpu
from shardlab.trace import lines


def _run_file(path: Path) -> None:
    sys.path.insert(0, str(path.resolve().parent))
    lines.OWN_FOLDERS.append(str(path.absolute()))
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=str(path.absolute()), __cached__=None)
    exec(compile(path.read_bytes(), path.absolute(), "exec", dont_inherit=True), vars(main))


def _run_module(name: str) -> None:
    sys.path.insert(0, os.getcwd())
    if spec := PathFinder.find_spec(name.partition(".")[0]):
        folders = [folder + os.sep for folder in spec.submodule_search_locations or ()]
        lines.OWN_FOLDERS.extend(folders or [spec.origin or name])
    # Keep the script's variables alive until Python exits, as `python -m` does.
    globals()["script"] = runpy.run_module(name, run_name="__main__", alter_sys=True)


def run_main(argv: list[str], is_module: bool) -> None:
    """Run a script as `python SCRIPT ARGS…` does, or a module as `python -m` does."""
    sys.argv[:] = argv
    _run_module(argv[0]) if is_module else _run_file(Path(argv[0]))


def _without_our_frames(error: BaseException) -> BaseException:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
        frames = frames.tb_next
    return error.with_traceback(frames)


def main(folder: str) -> None:
    connection = Connection(folder)
    job, process, exit_at_once = json.loads(connection.packed), os.getpid(), os._exit
    os.environ.update(job["environment"])
    use_file_rendezvous(folder)
    recorder = connection.start_recorder().__enter__()
    if no_gpus := job["no_gpus"]:
        cpu_fallback.install(no_gpus, lambda text: connection.record("message", {"notice": text}))

    def finish() -> None:
        if os.getpid() == process and not connection.may_exit.is_set():
            wait_for_gpu()
            recorder.finish()
            recorder.__exit__()
            connection.send("return")
            connection.may_exit.wait()

    def finish_and_exit(status: int) -> NoReturn:
        if status == 0:
            finish()
        exit_at_once(status)

    # Registered first, it runs last: after the script's threads and its own exit handlers.
    atexit.register(finish)
    os._exit = finish_and_exit
    try:
        run_main(job["argv"], job["is_module"])
    except BaseException as error:
        if (isinstance(error, SystemExit) and not error.code) or os.getpid() != process:
            raise
        if no_gpus:
            cpu_fallback.explain(error, no_gpus)
        connection.report_error(_without_our_frames(error))
        raise


if __name__ == "__main__":
    main(sys.argv[1])
