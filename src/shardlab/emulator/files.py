"""Stop an emulated rank from changing the user's files, since its weights are not real.

The operating system enforces this (see `isolation.py`). Where possible, the rank gets a private
copy-on-write view of its working, home and temporary folders. Any other write outside the scratch
folder is refused, and an audit hook then stops the run at the user's line.
"""

import errno
import io
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import parse_qs, unquote, urlparse

import torch

from shardlab.emulator import isolation
from shardlab.emulator.import_hooks import patch_on_import
from shardlab.formatting import format_bytes
from shardlab.trace.patching import around

NOT_SAVED = "no checkpoint is written, since there are no weights to put in it"
DISCARDED = "changes to files are discarded when the run ends"

_MAX_COPY_BYTES = 2**28
_SAVERS = {
    "torch": {"save": "f"},
    "torch.distributed.checkpoint": dict.fromkeys(("save", "async_save", "save_state_dict"), ""),
    "safetensors.torch": dict.fromkeys(("save_file", "save_model"), "filename"),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each audit event, where its arguments have a path that it changes, and that path's `dir_fd`.
_CHANGES: dict[str, list[tuple[int, int | None]]] = {
    **dict.fromkeys(("os.remove", "os.rmdir"), [(0, 1)]),
    **dict.fromkeys(("os.mkdir", "os.chmod"), [(0, 2)]),
    **dict.fromkeys(("os.chown", "os.utime"), [(0, 3)]),
    **dict.fromkeys(("os.truncate", "os.setxattr", "os.removexattr", "os.chflags"), [(0, None)]),
    **dict.fromkeys(("os.rename", "os.link"), [(0, 2), (1, 3)]),
    "os.symlink": [(1, 2)],
    "shutil.rmtree": [(0, 1)],
}
_REFUSALS = (errno.EROFS, errno.EACCES, errno.EOVERFLOW)
_STARTS_A_PROGRAM = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")


class WriteRefused(BaseException):
    """Not an `Exception`, so that code which ignores errors is stopped too."""


def _resolved(file: Any, folder: int | None = None, follow: bool = True) -> Path:
    name = f"/dev/fd/{file}" if isinstance(file, int) else os.fsdecode(file)
    if folder is not None and folder >= 0:
        name = os.path.join(f"/dev/fd/{folder}", name)
    if follow or isinstance(file, int) or not os.path.islink(name):
        return Path(os.path.realpath(name))
    return Path(os.path.realpath(os.path.dirname(name)), os.path.basename(name))


def _changed_by(event: str, args: tuple[Any, ...]) -> Iterator[Path]:
    """The paths that an audit event is about to change."""
    if event == "open" and args[2] & _WRITING and not isinstance(args[0], int):
        path = _resolved(args[0])
        is_stream = os.path.exists(args[0]) and not stat.S_ISREG(os.stat(args[0]).st_mode)
        if not os.fsdecode(args[0]).startswith(("/dev/std", "/dev/fd/")):
            yield from [path] * (path.is_dir() or not is_stream)
    elif event == "sqlite3.connect" and (name := os.fsdecode(args[0])) not in ("", ":memory:"):
        address = urlparse(name) if name.startswith("file:") else None
        if not address or parse_qs(address.query).get("mode") not in (["ro"], ["memory"]):
            yield _resolved(unquote(address.path) if address else name)
    for at, folder_at in _CHANGES.get(event, ()):
        is_about_the_name = event in ("os.remove", "os.rename", "os.symlink")
        path = _resolved(args[at], folder_at and args[folder_at], follow=not is_about_the_name)
        # Making a folder that exists, or removing a file that does not, changes nothing.
        if event == "os.mkdir" and path.exists():
            continue
        if event not in ("os.remove", "os.rmdir", "shutil.rmtree") or os.path.lexists(path):
            yield path


class _Guard:
    def __init__(self, scratch: Path, overlays: list[Path], is_enforced: bool) -> None:
        self.scratch, self.overlays, self.is_enforced = scratch, overlays, is_enforced
        self.note: Callable[[str], None] = lambda _: None
        self._copied: set[Path] = set()

    def allows(self, path: Path) -> bool:
        return any(map(path.is_relative_to, [self.scratch, *self.overlays]))

    def __call__(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _STARTS_A_PROGRAM and not self.is_enforced:
            raise WriteRefused(
                "this line starts another program, and this machine cannot keep that program away "
                "from your files. Skip the line in an emulated run"
            )
        if event in _CHANGES or event in ("open", "sqlite3.connect"):
            for path in _changed_by(event, args):
                self._check(path, keeps_contents=event == "open" and not args[2] & os.O_TRUNC)

    def _check(self, path: Path, keeps_contents: bool) -> None:
        if path.is_relative_to(self.scratch):
            return
        if not self.allows(path):
            raise WriteRefused(
                f"this line would change {path}, and an emulated run may not change your files. "
                "Write under tempfile.gettempdir(), or skip the line in an emulated run"
            )
        self.note(DISCARDED)
        must_copy = keeps_contents and path not in self._copied and path.is_file()
        if must_copy and path.stat().st_size > _MAX_COPY_BYTES:
            raise WriteRefused(
                f"{path.name} is opened for writing, and is too large for the emulator to work on "
                f'a copy (over {format_bytes(_MAX_COPY_BYTES)}): to read it, open it with mode="r"'
            )
        self._copied.add(path)


def isolate(scratch: Path, changes: Path) -> _Guard:
    """Isolate this process. Call it before a second thread starts. See `add_overlays`."""
    folders = Path.cwd(), Path.home(), Path(tempfile.gettempdir()), Path("/dev/shm")
    overlays, is_enforced = [], True
    try:
        isolation.enter_read_only_namespace(scratch)
        overlays = isolation.add_overlays(map(Path.resolve, folders), scratch, changes)
    except OSError:
        try:
            isolation.deny_writes_outside(scratch)
        except OSError:
            is_enforced = False
    (own := changes / "tmp").mkdir(exist_ok=True)
    os.environ["TMPDIR"] = tempfile.tempdir = str(own)
    for cache in "MPLCONFIGDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR":
        os.environ[cache] = str(own / cache)
    sys.dont_write_bytecode = True
    return _Guard(scratch, overlays, is_enforced)


def watch(guard: _Guard, note: Callable[[str], None]) -> None:
    """Install the audit hook and disable checkpoint savers. `note` gets a note for the report."""
    guard.note = note
    sys.addaudithook(guard)

    def patch_savers(module: ModuleType) -> None:
        for name, keyword in _SAVERS[module.__name__].items():
            around(module, name, hide=False)(_fake_saver(guard, keyword))

    patch_on_import(dict.fromkeys(_SAVERS, patch_savers))

    @around(torch, "load", hide=False)
    def load(original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except (FileNotFoundError, EOFError) as error:
            error.add_note(f"If this run was to save it: under the emulator, {NOT_SAVED}.")
            raise


def _fake_saver(guard: _Guard, keyword: str) -> Callable[..., Any]:
    """Return a saver that writes no data. `keyword` names its file argument, if it has one."""

    def save(original: Any, *args: Any, **kwargs: Any) -> Any:
        file = args[1] if keyword and len(args) > 1 else kwargs.get(keyword)
        if isinstance(file, io.BytesIO):  # as when a tensor is pickled
            return original(*args, **kwargs)
        guard.note(NOT_SAVED)
        if isinstance(file, (str, os.PathLike)) and guard.allows(_resolved(file)):
            with suppress(FileExistsError), open(file, "x"):
                pass  # the code may go on to rename it
        done: torch.futures.Future = torch.futures.Future()  # for `async_save`
        done.set_result(None)
        return done

    return save


def explain(error: BaseException) -> None:
    """Add a note to an error that may be the operating system's refusal of a write."""
    if isinstance(error, OSError) and error.errno == errno.EXDEV:
        error.add_note("An emulated run cannot rename a folder that is yours: use shutil.move.")
    elif any(os.strerror(code) in str(error) for code in _REFUSALS):
        error.add_note(
            "An emulated run may not change your files: write under tempfile.gettempdir()."
        )
