"""The Unix account of each person on the Hub."""

import os
import pwd
import re
import secrets
import subprocess
from pathlib import Path

from shardlab.errors import InputError

FIRST_ORDINARY_UID = 1000
UNIX_NAME = re.compile(r"[a-z_][a-z0-9_.-]{0,31}")


def account_name(login: str) -> str:
    """Map a login to a Unix name, which has no capitals or @, and must not look like a uid."""
    name = login.lower().replace("@", "_")
    return f"u{name}" if name[:1].isdigit() else name


def _find(name: str) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwnam(name)
    except KeyError:
        return None


def check(logins: list[str]) -> None:
    taken: dict[str, str] = {}
    for login in logins:
        account = _find(name := account_name(login))
        if not UNIX_NAME.fullmatch(name) or (account and account.pw_uid < FIRST_ORDINARY_UID):
            raise InputError(f"{login!r} cannot be a person's Unix account: change the id.")
        if taken.setdefault(name, login) != login:
            raise InputError(
                f"{taken[name]} and {login} would share the account {name}: change one."
            )


def make(login: str, passwords: Path) -> None:
    """Create the account if it does not exist, and append its password to `passwords`."""
    if _find(name := account_name(login)):
        return
    password = secrets.token_urlsafe(12)
    with open(os.open(passwords, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "w") as file:
        file.write(f"{login} {password}\n")
    subprocess.run(["useradd", "--create-home", "--shell", "/bin/bash", name], check=True)
    subprocess.run(["chpasswd"], input=f"{name}:{password}\n", text=True, check=True)
    os.chmod(pwd.getpwnam(name).pw_dir, 0o700)
