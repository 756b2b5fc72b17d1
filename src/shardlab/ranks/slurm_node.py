"""What `srun` starts on each node: torchrun, with the job that comes on standard input."""

import os
import signal
import socket
import sys
import threading
from dataclasses import replace
from functools import partial
from typing import Any

from shardlab.errors import InputError
from shardlab.ranks import RankError, slurm
from shardlab.ranks.elastic import Flags, run_share


def main() -> None:
    node, reports = int(os.environ["SLURM_NODEID"]), sys.stdout
    sys.stdout = sys.stderr
    signal.signal(signal.SIGTERM, lambda *_: None)  # the launcher decides when the ranks end

    def tell(*message: Any) -> None:
        reports.write(slurm.encode(str(node), message))
        reports.flush()

    if node == 0:
        with socket.create_server(("", 0)) as probe:
            port = probe.getsockname()[1]
        tell("address", socket.gethostname(), port)
    host, port, order, sys.path[:] = next(slurm.decode(sys.stdin))
    meeting = [f"--node-rank={node}", f"--master-addr={host}", f"--master-port={port}"]

    def work() -> None:
        def on_this_node(text: object) -> str:
            return f"On node {os.environ['SLURMD_NODENAME']}: {text}"

        try:
            here = replace(order, flags=Flags.parse([*order.flags.words, *meeting]))
            run = run_share(
                here, partial(tell, "output"), lambda s: tell("notice", on_this_node(s))
            )
        except RankError as error:
            tell("error", error)
        except InputError as error:
            tell("error", InputError(on_this_node(error)))
        except OSError as error:
            tell("error", RankError(on_this_node(error), kind="launcher"))
        else:
            tell("run", node, run)

    threading.Thread(target=work, daemon=True).start()
    sys.stdin.read()  # until the launcher finishes or dies; the fork server then ends the ranks


if __name__ == "__main__":
    main()
