"""On a rank of a job on several nodes: leave a flight-recorder dump when a collective times out.

On gloo, torch writes no dumps, and the rank that has stalled gets no exception. So the first rank
that fails sets a key in the job's store, and a thread on every rank polls that key and writes the
rank's dump. On NCCL, torch writes the dumps, and aborts only the ranks that waited. So the same
thread watches for the rank's dump, and then stops the rank's node.
"""

import atexit
import json
import math
import os
import pickle
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist

from shardlab import torch_private
from shardlab.errors import InputError
from shardlab.ranks import error_messages

FOLDER_VARIABLE = "SHARDLAB_DUMP_DIR"
TIMEOUT_VARIABLE = "SHARDLAB_COLLECTIVE_TIMEOUT"
POLL_SECONDS = 1.0  # NCCL's heartbeat monitor polls the store at the same rate
GRACE_SECONDS = 10.0  # how long a failed rank waits for the other ranks' dumps
NCCL_GRACE_SECONDS = 60.0  # the same on NCCL, where torch waits this long before it aborts a rank
_NCCL_FAILURE = "an NCCL call timed out or failed, on this node or on another"
_NCCL_PREFIX_VARIABLES = "TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"


def collective_timeout() -> timedelta | None:
    """Return the timeout that the user has set for groups that are created without one."""
    if not (text := os.environ.get(TIMEOUT_VARIABLE)):
        return None
    with suppress(ValueError, OverflowError):
        if 1 <= float(text) < math.inf:
            return timedelta(seconds=float(text))
    raise InputError(f"{TIMEOUT_VARIABLE} must be a number of seconds, 1 or more, not {text!r}.")


def users_nccl_prefix() -> str:
    """Return the start of the NCCL dumps' paths, if the user has chosen it."""
    return next(filter(None, map(os.environ.get, _NCCL_PREFIX_VARIABLES)), "")


def job_store(purpose: str) -> dist.Store:
    """Open a new connection to the job's store, with keys that a restart does not share."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"shardlab/{attempt}/{purpose}", next(dist.rendezvous("env://"))[0])


class DumpWriter:
    """A context for a rank's work. Creating it is a barrier for all ranks of the job.

    `folder` is this node's folder, inside the job's. `on_failure` gets the job's first error.
    """

    def __init__(self, on_failure: Callable[[str], object] = lambda error: None) -> None:
        self._rank, self._ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._on_failure = on_failure
        self._groups: dict[str, dict[str, str]] = {}
        self._on_nccl = False
        self._stop = threading.Event()
        self._lock = threading.Lock()
        self._has_responded = False
        self._started_at = time.time()
        store = job_store("dumps")
        name = self._agree_on_name(store)
        self._store = dist.PrefixStore(name, store)
        self.folder = _make_folder(name)

    def _agree_on_name(self, store: dist.Store) -> str:
        # A store can outlive a run, so each full set of arrivals has its own key.
        run, position = divmod(store.add("arrived", 1) - 1, self._ranks)
        if position == self._ranks - 1:
            store.set(f"name/{run}", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
        return Path(f"dumps-{store.get(f'name/{run}').decode()}").name

    def __enter__(self) -> Self:
        if timeout := collective_timeout():
            torch_private.set_default_timeout(timeout)
        if self.folder and not users_nccl_prefix():
            os.environ[_NCCL_PREFIX_VARIABLES[0]] = str(self.folder / "rank_")
        os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "1")
        # The thread outlives the context, because other ranks may wait for one that has returned.
        thread = threading.Thread(target=self._watch, name="shardlab dumps", daemon=True)
        thread.start()
        atexit.register(thread.join, GRACE_SECONDS)  # a thread inside torch would abort the exit
        atexit.register(self._stop.set)
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if error is None or isinstance(error, InputError | KeyboardInterrupt):
            return
        if isinstance(error, SystemExit) and not error.code:
            return
        text = f"{type(error).__name__}: {error}".splitlines()[0][:300]
        failure = json.dumps([f"rank {self._rank} raised {text}", _is_communication_error(error)])
        with suppress(RuntimeError):  # the store has gone if its node has
            failure = self._store.compare_set("failure", "", failure).decode()
        self._respond(failure)

    def _watch(self) -> None:
        with suppress(RuntimeError):  # the store has gone
            while not self._stop.wait(POLL_SECONDS):
                self._note_groups()
                if self._store.check(["failure"]):
                    failure = self._store.get("failure").decode()
                    self._respond(failure)
                    self._on_failure(json.loads(failure)[0])
                    return
                if self._has_fatal_nccl_dump() and not self._has_responded:  # so it is not ours
                    self._wait_for_all("dumped", NCCL_GRACE_SECONDS)
                    self._on_failure(_NCCL_FAILURE)
                    return

    def _has_fatal_nccl_dump(self) -> bool:
        """Whether torch has written this rank's dump, because of an error that ends the job."""
        aborts = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3") in ("1", "3")
        on_request = os.environ.get("TORCH_NCCL_DEBUG_INFO_PIPE_FILE")
        if on_request or not aborts or not (prefix := users_nccl_prefix()):
            return False
        path = Path(f"{prefix}{self._rank}")
        return path.exists() and path.stat().st_mtime >= self._started_at

    def _note_groups(self) -> None:
        """Keep the groups' ranks, which gloo's dumps lack. A failing script may destroy them."""
        with suppress(RuntimeError, ValueError):  # the main thread has just destroyed a group
            for group, ranks in torch_private.process_groups().items():
                name, description = group.group_name, group.group_desc
                self._groups[name] = {"name": name, "desc": description, "ranks": str(ranks)}
            if dist.is_initialized():
                self._on_nccl = "nccl" in dist.get_backend_config()

    def _respond(self, failure: str) -> None:
        """Write the dump if the failure needs one, and wait until all ranks have done the same.

        Once this rank reports an error, its node ends, and the store may end with it.
        """
        with self._lock:
            if self._has_responded:
                return
            self._has_responded = True
            if json.loads(failure)[1]:
                self._write()
            else:
                remove_if_empty(self.folder)
            self._wait_for_all("responded", GRACE_SECONDS)

    def _wait_for_all(self, key: str, seconds: float) -> None:
        """A barrier with a time limit, because a rank or the store may have gone."""
        with suppress(RuntimeError):
            deadline = time.monotonic() + seconds
            count = self._store.add(key, 1)
            while count < self._ranks and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS / 4)
                count = self._store.add(key, 0)

    def _write(self) -> None:
        self._note_groups()
        if self._on_nccl or not self.folder:
            return
        dump: dict[str, Any] = pickle.loads(torch_private.dump_flight_recorder())
        dump["pg_config"] = dict(self._groups)
        try:
            (self.folder / f"rank_{self._rank}").write_bytes(pickle.dumps(dump))
        except OSError as error:
            print(f"This rank's flight-recorder dump could not be written: {error}")


def _is_communication_error(error: BaseException | None) -> bool:
    """Whether this error, or one that led to it, is a timeout or a lost connection."""
    for _ in range(10):  # a chain of exceptions can have a cycle
        if error is None:
            break
        if error_messages.is_a_time_out(str(error)) or error_messages.is_a_lost_peer(str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False


def remove_if_empty(node_folder: Path | None) -> None:
    if node_folder:
        with suppress(OSError):  # it has dumps, or another node's folder is still there
            node_folder.rmdir()
            node_folder.parent.rmdir()


def _make_folder(name: str) -> Path | None:
    """Create this node's folder. Only the user can read it, since dumps hold source paths."""
    job = Path(os.environ.get(FOLDER_VARIABLE, "")).absolute() / name
    node = job / f"node_{os.environ.get('GROUP_RANK') or socket.gethostname()}"
    try:
        job.mkdir(0o700, parents=True, exist_ok=True)
        node.mkdir(0o700, exist_ok=True)
    except OSError as error:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            fix = f"set {FOLDER_VARIABLE} to a folder that you can write"
            print(f"Warning: this node cannot leave dumps ({error}): {fix}.")
        return None
    return node
