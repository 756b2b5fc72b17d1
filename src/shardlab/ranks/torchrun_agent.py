"""Run the real torchrun for `shardlab run`.

The ranks get the user's terminal, and torchrun's own log goes to the run's folder. This file runs
as a script, because torch's loggers capture `sys.stderr` when they are imported.
"""

import argparse
import json
import os
import sys


def main(options: dict[str, object], terminal: list[int]) -> None:
    log = sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    from torch.distributed.run import run

    for stream, descriptor in enumerate(terminal):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    sys.stderr = sys.__stderr__  # for --tee
    try:
        run(argparse.Namespace(**options))
    finally:
        sys.stderr = log  # send torchrun's long failure report to the log


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
