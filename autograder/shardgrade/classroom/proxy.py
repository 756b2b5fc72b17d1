"""The Hub's proxy, with a test that its port is free. JupyterHub would trust any program there."""

import socket
import sys

from jupyterhub.objects import Server
from jupyterhub.proxy import ConfigurableHTTPProxy


class ProxyOnFreePort(ConfigurableHTTPProxy):
    async def start(self) -> None:
        self._check_previous_process()  # it ends a proxy that a killed Hub has left on the port
        server = Server.from_url(self.public_url)
        if "unix" not in server.proto:
            family = socket.AF_INET6 if ":" in server.ip else socket.AF_INET
            try:
                socket.create_server((server.ip, server.port), family=family).close()
            except OSError as error:
                cause = str(error.strerror).partition(" (")[0]
                why = f"cannot listen on {server.ip or '*'}:{server.port}: {cause}"
                fix = "Stop the program that uses it, or choose another port, as in -- --port 8001."
                print(f"shardgrade hub: {why}. {fix}", file=sys.stderr)
                self.app.exit(2)
        await super().start()
