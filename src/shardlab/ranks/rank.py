"""The main program of a rank: connect to the launcher, run the job, and report the result.

A rank that has failed or returned stays alive until the launcher lets it exit. Otherwise its peers
would fail too, with errors about a closed connection that hide the root cause.
"""

import faulthandler
import io
import itertools
import os
import pickle
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any
from urllib.parse import parse_qsl, urlparse

import numpy
import torch
import torch.distributed as dist

from shardlab.ranks.connection import Connection, connect
from shardlab.ranks.devices import init
from shardlab.ranks.packing import pack_result, unpack
from shardlab.ranks.request import Mode
from shardlab.ranks.timing import wait_for_gpu
from shardlab.torch_private import set_env_rendezvous, world_backend
from shardlab.trace import lines

_RANK_AND_SIZE = ("rank", "world_size")


def _redirect_output(folder: str) -> None:
    with connect(folder, "output") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    stream = io.TextIOWrapper(io.FileIO(1, "w", closefd=False), "utf-8", "backslashreplace")
    stream.reconfigure(line_buffering=True)
    sys.stdout = sys.stderr = stream
    warnings.showwarning = _show_warning


def _show_warning(message: Warning | str, category: type[Warning], *where: Any, **_: Any) -> None:
    """Print a warning as one line, at the user's own code. The launcher shows it only once."""
    place = lines.current(sys._getframe()).place
    print(f"{category.__name__}{place and ' at '}{place}: {' '.join(str(message).split())}")


def use_file_rendezvous(folder: str) -> None:
    """Make `init_process_group()` use a file store. A TCP store listens on every interface."""
    count = itertools.count()

    def rendezvous(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
        given = dict(parse_qsl(urlparse(url).query))
        rank, ranks = (int(given.get(key) or os.environ[key.upper()]) for key in _RANK_AND_SIZE)
        yield dist.FileStore(os.path.join(folder, f"store{next(count)}"), ranks), rank, ranks

    set_env_rendezvous(rendezvous)


def _run_job(connection: Connection) -> bytes:
    if connection.mode.creates_group:
        init()
    recorder = connection.start_recorder() if connection.mode.has_referee else None
    with recorder or nullcontext():
        function, args = unpack(connection.packed)
        connection.packed = b""
        if connection.mode.creates_group and dist.get_backend() == "gloo":
            # Start together, so that the timelines line up. The backend's barrier is not recorded.
            world_backend(torch.device("cpu")).barrier().wait()
        connection.record("begin", time.monotonic())
        try:
            result = function(*args)
        except SystemExit as stop:
            if stop.code:
                raise
            result = None
        wait_for_gpu()
        if recorder:
            recorder.finish()
    if connection.mode.is_untrusted:
        return bytes(result)
    try:
        return pack_result(result)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"a rank's result must be picklable, but: {error}") from None


def main(folder: str) -> None:
    _redirect_output(folder)
    connection = Connection(folder)
    sys.path[:], sys.argv[:] = connection.sys_path, ["rank"]
    faulthandler.enable(os.open(os.path.join(folder, "log"), os.O_WRONLY | os.O_APPEND), False)
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"].split(",")[0]))
    torch.default_generator.seed()  # forked ranks would all draw the same numbers
    numpy.random.seed()
    if connection.mode is not Mode.CALL_MULTI_NODE:
        use_file_rendezvous(folder)
    try:
        payload = _run_job(connection)
    except BaseException as error:
        sys.stdout.flush()
        connection.report_error(error)
        raise
    sys.stdout.flush()
    connection.send("return", payload=payload)
    connection.may_exit.wait()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
