"""Who may log in to the Hub. It rereads the class list, so changes need no restart."""

import json
from pathlib import Path
from typing import Any

from jupyterhub.auth import PAMAuthenticator
from tornado.ioloop import PeriodicCallback

from shardgrade.classroom.accounts import account_name

PEOPLE = "people.json"  # in the Hub's working directory; `shardgrade hub` writes it
LOOK_EVERY = 5  # seconds


def _people() -> dict[str, Any]:
    return json.loads(Path(PEOPLE).read_bytes())


def _dropped() -> set[str]:
    settings = json.loads(Path(_people()["course"], "course.json").read_bytes())
    return set(map(account_name, settings.get("dropped", ())))


class ClassLogins(PAMAuthenticator):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.auth_refresh_age = LOOK_EVERY
        PeriodicCallback(self._stop_the_dropped, 1000 * LOOK_EVERY).start()

    def authenticate(self, handler: Any, data: dict[str, str]) -> Any:
        return super().authenticate(handler, data | {"username": account_name(data["username"])})

    def check_allowed(self, username: str, authentication: Any = None) -> bool:
        return username in _people()["students"] or super().check_allowed(username, authentication)

    def check_blocked_users(self, username: str, authentication: Any = None) -> bool:
        return username not in _dropped() and super().check_blocked_users(username, authentication)

    async def refresh_user(self, user: Any, handler: Any = None) -> bool:
        if (is_dropped := user.name in _dropped()) and handler:
            handler.clear_login_cookie()
        return not is_dropped

    async def _stop_the_dropped(self) -> None:
        hub, dropped = self.parent, _dropped()
        for user in [user for user in hub.users.values() if user.name in dropped and user.running]:
            await hub.proxy.delete_user(user)
            await user.stop()
