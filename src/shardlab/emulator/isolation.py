"""Ask the operating system to stop this process and its children from changing files.

Each function's effect is permanent. Each raises `OSError` if the machine does not allow it.
"""

import ctypes
import os
import re
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)

# From Linux's headers. These system calls have the same numbers on x86-64 and Arm.
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1
_LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 444, 445, 446
_PR_SET_NO_NEW_PRIVS = 38
# Landlock's rights to write, create and remove; to move (version 2); to truncate (version 3).
_LANDLOCK_WRITES = 0x1FF2, 0x3FF2, 0x7FF2


def _call(function: Any, *args: int | bytes | None) -> int:
    result = function(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _mount(source: Path | str, target: Path, flags: int = 0, overlay: str = "") -> None:
    kind, options = (b"overlay", overlay.encode()) if overlay else (None, None)
    _call(_libc.mount, os.fsencode(source), os.fsencode(target), kind, flags, options)


def _set_read_only(path: Path, is_read_only: bool) -> None:
    to_set, to_clear = (_MOUNT_ATTR_RDONLY, 0) if is_read_only else (0, _MOUNT_ATTR_RDONLY)
    change = struct.pack("4Q", to_set, to_clear, 0, 0)
    arguments = _AT_FDCWD, os.fsencode(path), _AT_RECURSIVE, change, len(change)
    _call(_libc.syscall, _MOUNT_SETATTR, *arguments)


def _by_descriptor(path: Path) -> str:
    """A name for `path` that stays valid when something is mounted over one of its parents."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def enter_read_only_namespace(scratch: Path) -> None:
    """In a private mount namespace, make every file system read-only, except for `scratch`."""
    if sys.platform != "linux":
        raise OSError("only Linux has mount namespaces")
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(_CLONE_NEWNS) < 0:  # only root may, so become the owner of a user namespace
        _call(_libc.unshare, _CLONE_NEWUSER | _CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", Path("/"), _MS_REC | _MS_PRIVATE)
    _mount(scratch, scratch, _MS_BIND)
    _set_read_only(Path("/"), True)
    _set_read_only(scratch, False)
    os.chdir(os.getcwd())


def _mount_points() -> set[Path]:
    def unescaped(field: bytes) -> bytes:
        return re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field)

    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return {Path(os.fsdecode(unescaped(line.split()[4]))) for line in lines}


def _widest_cover(folder: Path, mounts: set[Path]) -> Path | None:
    """The highest of `folder` and its parents that an overlay can cover.

    An overlay would hide a file system that is mounted below it. It also cannot copy a folder
    that belongs to someone else, which it must do to write anywhere below that folder.
    """
    cover = None
    for path in folder, *folder.parents:
        if any(path in mount.parents for mount in mounts):
            break
        cover, status = path, path.stat()
        if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
            break
    return cover


def add_overlays(folders: Iterable[Path], scratch: Path, changes: Path) -> list[Path]:
    """Make those folders writable again, with every change stored under `changes`.

    `changes` is in `scratch`. Returns the folders that are covered.
    """
    mounts = _mount_points() - {scratch}
    covers = {_widest_cover(folder, mounts) for folder in folders if folder.is_dir()}
    tops = sorted(path for path in covers if path and not covers & {*path.parents})
    plans, real_scratch, here = [], _by_descriptor(scratch), os.getcwd()
    for number, top in enumerate(tops):
        upper, work = changes / f"upper{number}", changes / f"work{number}"
        upper.mkdir(exist_ok=True)
        work.mkdir()
        layers = {"lowerdir": top, "upperdir": upper, "workdir": work}
        named = (f"{key}={_by_descriptor(path)}" for key, path in layers.items())
        plans.append((top, ",".join(["userxattr", *named])))
    covered = []
    for top, options in plans:
        with suppress(OSError):  # such as on a file system that has no overlays: it stays read-only
            _mount("overlay", top, overlay=options)
            covered.append(top)
    _mount(real_scratch, scratch, _MS_BIND)
    os.chdir(here)
    return covered


def deny_writes_outside(scratch: Path) -> None:
    """By Landlock on Linux, which also works in containers, or by macOS's sandbox."""
    if sys.platform == "darwin":
        writable = b'(subpath "/dev") (subpath (param "SCRATCH"))'
        rules = b"(version 1) (allow default) (deny file-write*) (allow file-write* %s)" % writable
        parameters = (ctypes.c_char_p * 3)(b"SCRATCH", os.fsencode(scratch), None)
        start, error = _libc.sandbox_init_with_parameters, ctypes.c_char_p()
        if start(rules, ctypes.c_uint64(0), parameters, ctypes.byref(error)):
            raise OSError(error.value)
        return
    version = _call(_libc.syscall, _LANDLOCK_CREATE_RULESET, None, 0, 1)
    writes = _LANDLOCK_WRITES[min(version, len(_LANDLOCK_WRITES)) - 1]
    ruleset = _call(_libc.syscall, _LANDLOCK_CREATE_RULESET, struct.pack("Q", writes), 8, 0)
    for folder in scratch, Path("/dev"):  # /dev/null, and multiprocessing's locks in /dev/shm
        rule = struct.pack("=Qi", writes, os.open(folder, os.O_PATH))
        _call(_libc.syscall, _LANDLOCK_ADD_RULE, ruleset, 1, rule, 0)
    _call(_libc.prctl, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call(_libc.syscall, _LANDLOCK_RESTRICT_SELF, ruleset, 0)
