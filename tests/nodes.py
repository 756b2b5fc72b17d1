"""Jobs on two nodes, which are two launchers on loopback."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from shardlab.diagnose import files, hang
from shardlab.ranks.devices import ON_LOOPBACK
from shardlab.ranks.fork_client import python_environment
from tests.system import free_port, running


def dump_folder(output):
    """Return the folder in the command that a failed job printed."""
    command = re.search(r"(?m)^  shardlab diagnose .*", output)
    assert command, output
    return Path(shlex.split(command[0])[2])


def culprits(folder):
    evidence = files.read([folder])
    assert not evidence.skipped
    return sorted(hang.explain(evidence.dumps, evidence.members).culprits)


def run_on_two_nodes(folder, source, *words, c10d=False, cpu=True, timeout=4):
    """Return each node's exit code and output."""
    (folder / "job.py").write_text(source)
    env = python_environment() | ON_LOOPBACK | {"SHARDLAB_COLLECTIVE_TIMEOUT": str(timeout)}
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    run = [sys.executable, "-m", "shardlab", "run", "--nnodes=2", *["--cpu"] * cpu]
    if c10d:
        run += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
        run += ["--local-addr=127.0.0.1"]
    else:
        run += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with ExitStack() as stack:
        commands = [[*run, f"--node-rank={node}", "job.py", *words] for node in (0, 1)]
        nodes = [stack.enter_context(running(*c, env=env, cwd=folder, **piped)) for c in commands]
        outputs = [node.communicate(timeout=200)[0] for node in nodes]
        return [node.returncode for node in nodes], outputs
