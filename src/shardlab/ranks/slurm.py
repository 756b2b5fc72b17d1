"""Starting torchrun on every node of a Slurm allocation, through one `srun`.

All that passes between us and the nodes goes over srun's standard input, which it copies to
every task, and its standard output. No shared folder and no agreed port are needed.
"""

import base64
import os
import pickle
import queue
import re
import shutil
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardlab.errors import InputError
from shardlab.ranks import gpu_probe
from shardlab.ranks.outcome import RankError, Run
from shardlab.ranks.output import OnOutput, Output
from shardlab.ranks.starter import python_environment

_PIECE = 800  # srun keeps a task's line whole only up to about a kilobyte
# srun reads these variables as flags. They describe the job's tasks, but our task is a whole node.
_PER_TASK = (
    "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_TRES_BIND",
    "SLURM_GPU_BIND",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_GPUS",
)
# With any of these, srun ignores --whole, and a node's ranks get one task's cores and memory.
_CORES_PER_TASK = ("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU")


def nodes() -> int:
    """The number of nodes in our allocation, or 0 outside one."""
    return int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) if "SLURM_JOB_ID" in os.environ else 0


def on_login_node() -> bool:
    """Whether we are in an allocation but not on one of its nodes, as `salloc`'s shell is.

    Slurm tells whatever it starts on a compute node that node's name.
    """
    return bool(nodes()) and "SLURMD_NODENAME" not in os.environ


def gave_gpus() -> bool:
    """Whether the allocation has GPUs on this node."""
    names = "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"
    return bool(nodes()) and any(os.environ.get(name) for name in names)


def node_cards() -> gpu_probe.Cards:
    """The GPUs of the allocation's first node."""
    return gpu_probe.ask(_srun(1), os.environ["SLURM_JOB_ID"])


def _srun(count: int) -> tuple[str, ...]:
    """The start of a command that runs once on each of that many nodes."""
    unset = [word for name in (*_PER_TASK, *_CORES_PER_TASK) for word in ("-u", name)]
    tasks = [f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1"]
    # --whole gives each task all that the job has there; --overlap, even beside Jupyter's step.
    share = ["--whole", "--overlap", "--cpu-bind=none"]
    # Left to itself, a step also asks as its job did: with --gpus-per-task=1, for one GPU a node.
    if any(name in os.environ for name in _PER_TASK) and (gpus := _gpus_on_every_node()):
        share.append(f"--gpus-per-node={gpus}")
    return "env", *unset, "srun", *tasks, *share, "--kill-on-bad-exit", "--export=ALL"


def _gpus_on_every_node() -> int:
    command = ["scontrol", "--details", "show", "job", os.environ["SLURM_JOB_ID"]]
    try:
        job = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(
            f"scontrol did not say which GPUs this job has ({error}): ask Slurm for them with "
            "--gpus-per-node."
        ) from None
    # A line for each set of like nodes: "Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:4(IDX:0-3)"
    granted = re.findall(r"^ *Nodes=.* GRES=(.*)", job, re.MULTILINE)
    counts = [sum(map(int, re.findall(r"gpu[^,(]*:(\d+)\(", gres))) for gres in granted]
    return min(counts, default=0)


def encode(sender: str, message: tuple[Any, ...]) -> str:
    text = base64.b64encode(pickle.dumps(message)).decode()
    pieces = [text[at : at + _PIECE] for at in range(0, len(text), _PIECE)]
    return "".join(f"shardlab {sender} {piece}\n" for piece in [*pieces, "."])


def decode(lines: Iterable[str]) -> Iterator[tuple[Any, ...]]:
    """The messages in a stream in which several senders' lines, and srun's own, are mixed."""
    pieces: dict[str, list[str]] = defaultdict(list)
    for line in lines:
        match line.split():
            case ["shardlab", sender, "."]:
                yield pickle.loads(base64.b64decode("".join(pieces.pop(sender))))
            case ["shardlab", sender, piece]:
                pieces[sender].append(piece)
            case [_, *_]:
                yield "log", line.strip()


def run_on_nodes(count: int, order: object, show: OnOutput | None) -> Run:
    """Give each of that many nodes the `order`. The results are left in bytes."""
    if count > nodes():
        raise InputError(f"The allocation has {nodes()} nodes, not {count}: lower --nnodes.")
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise InputError("This starts every node itself: run it once, without srun in front.")
    if not shutil.which("srun"):
        raise InputError("This is a Slurm allocation, but srun is not on PATH.")
    srun = subprocess.Popen(
        [*_srun(count), sys.executable, "-P", "-m", "shardlab.ranks.slurm_node"],
        env=python_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,  # Ctrl-C is for us to handle
    )
    try:
        runs = _converse(srun, count, order, Output(show))
    except BaseException:
        srun.terminate()
        raise
    finally:
        with suppress(BrokenPipeError):
            assert srun.stdin
            srun.stdin.close()  # every node ends its ranks when its input closes
        srun.wait()
    results = [result for run in runs for result in run.results]
    return replace(runs[0], results=results)  # only a run on one node has a trace


def _converse(srun: Any, count: int, order: object, output: Output) -> list[Run]:
    inbox: queue.Queue[tuple[Any, ...]] = queue.Queue()

    def read() -> None:
        with srun.stdout:
            for message in decode(srun.stdout):
                inbox.put(message)
        inbox.put(("ended",))

    threading.Thread(target=read, daemon=True).start()
    runs: dict[int, Run] = {}
    errors: list[Exception] = []
    log: list[str] = []
    with suppress(queue.Empty):  # after one node's error, the others get a moment to tell theirs
        while len(runs) + len(errors) < count:
            match inbox.get(timeout=2 if errors else None):
                case "address", host, port:
                    srun.stdin.write(encode("launcher", (host, port, order, sys.path)))
                    srun.stdin.flush()
                case "output", rank, line:
                    output.feed(rank, line.encode() + b"\n")
                case "notice", text:
                    print(text, flush=True)
                case "run", node, finished:
                    runs[node] = finished
                case "error", error:
                    errors.append(error)
                case "log", line:
                    log = [*log[-4:], line]
                case _:
                    text = "\n  ".join(["srun ended before its ranks did:", *log])
                    errors.append(RankError(text, kind="launcher"))
                    break
    if errors:
        # One node's error makes the others lose their connections to it, so prefer any other error.
        raise min(errors, key=lambda error: "connection" in str(error).lower())
    return [runs[node] for node in sorted(runs)]
