"""Starting ranks, diagnosing a fault, and what the referee adds to a training step."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

from benchmarks._paired import paired
from shardlab import RankError, init, launch
from shardlab.model import GPT, Config, text_batch, token_loss
from shardlab.ranks import torchrun

SCRIPT = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def starting(folder: Path) -> None:
    def warm(ranks: int) -> float:
        reduce = lambda: dist.all_reduce(torch.ones(1))  # noqa: E731
        return seconds(lambda: launch(reduce, ranks=ranks, backend="gloo"))

    (folder / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--nproc-per-node=4", "--local-addr=127.0.0.1", str(folder / "script.py")]
    first, ours, theirs = warm(4), [], []
    for _ in range(3):
        ours += [warm(4) for _ in range(7)]
        theirs.append(seconds(lambda: subprocess.run(command, check=True, capture_output=True)))
    print("| start, one all-reduce, stop | seconds |\n|---|---|")
    print(f"| `torchrun`, 4 ranks, median of 3 | {median(theirs):.2f} |")
    print(f"| first `launch`, 4 ranks | {first:.2f} |")
    times = median(theirs) / median(ours)
    print(f"| warm `launch`, 4 ranks, median of 21 | {median(ours):.3f} ({times:.0f}× faster) |")
    print(f"| warm `launch`, 32 ranks | {warm(32):.2f} |\n")


def read_early(rank: int) -> None:
    handle = dist.all_reduce(x := torch.ones(4), async_op=True)
    x.sum()
    handle.wait()


FAULTS: dict[str, Callable[[int], object]] = {
    "a ring of sends": lambda rank: dist.send(torch.ones(1), (rank + 1) % 4),
    "a skipped collective": lambda rank: rank == 2 or dist.all_reduce(torch.ones(1)),
    "sizes that differ": lambda rank: dist.all_reduce(torch.ones(1 + rank % 2)),
    "a read before `wait()`": read_early,
    "a dropped handle": lambda rank: rank or bool(dist.isend(torch.ones(1), 1)),
    "two ranks deadlocked, two busy": lambda rank: (
        time.sleep(60) if rank > 1 else dist.recv(torch.ones(1), 1 - rank)
    ),
}


def diagnosing(folder: Path) -> None:
    def commit(fault: Callable[[int], object]) -> None:
        dist.barrier()
        (folder / f"time{dist.get_rank()}").write_text(str(time.time()))
        fault(dist.get_rank())

    print("| fault, on 4 ranks | seconds to `RankError`, worst of 5 |\n|---|---|")
    for name, fault in FAULTS.items():
        delays = []
        for _ in range(5):
            try:
                launch(commit, fault, ranks=4, backend="gloo")
            except RankError:
                delays.append(time.time() - min(float(p.read_text()) for p in folder.glob("time*")))
        assert len(delays) == 5
        print(f"| {name} | {max(delays):.2f} |")
    print()


HANG = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
print(f"{time.time()}\\n", end="")
dist.recv(torch.ones(1), (dist.get_rank() + 1) % 4)
"""


def run_script(script: Path, text: str, ranks: int) -> str:
    """What it prints under `shardlab run`."""
    script.write_text(text)
    command = [sys.executable, "-m", "shardlab", "run", "--cpu", f"--nproc-per-node={ranks}"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    return subprocess.run([*command, script], env=environment, capture_output=True).stdout.decode()


def diagnosing_a_script(folder: Path) -> None:
    delays = []
    for _ in range(5):
        hung = min(map(float, run_script(folder / "hang.py", HANG, 4).split()))
        delays.append(time.time() - hung)
    print(f"`shardlab run`, from a ring of receives to its exit, worst of 5: {max(delays):.2f} s\n")


def step_on_request(address: str) -> None:
    init()
    model = GPT(Config(vocab=256, positions=128, layers=4, width=256, heads=4))
    optimizer = torch.optim.Adam(model.parameters())
    tokens, targets = text_batch(0, 4, 128)
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        while link.recv(1):
            token_loss(model(tokens), targets).backward()
            for param in model.parameters():
                dist.all_reduce(param.grad)
            optimizer.step()
            optimizer.zero_grad()
            link.send(b".")


@contextmanager
def stepper(address: Path, start: Callable[[str], object]) -> Iterator[Callable[[], None]]:
    """Two ranks that stay alive and step on request, so that two runs can take turns."""
    with socket.socket(socket.AF_UNIX) as server, ThreadPoolExecutor() as pool:
        server.bind(str(address))
        server.listen()
        server.settimeout(120)
        run = pool.submit(start, str(address))
        with server.accept()[0] as first, server.accept()[0] as second:

            def step() -> None:
                first.send(b"."), second.send(b".")
                assert first.recv(1) and second.recv(1)

            step(), step()
            yield step
        run.result()
    address.unlink()


def watching(folder: Path) -> None:
    def launched(referee: bool) -> Callable[[str], object]:
        return partial(launch, step_on_request, ranks=2, backend="gloo", referee=referee)

    def as_a_script(address: str) -> None:
        text = f"from benchmarks.ranks import step_on_request\nstep_on_request({address!r})"
        run_script(folder / "steps.py", text, 2)

    plain_torchrun = partial(torchrun, step_on_request, ranks=2, backend="gloo")
    print("| a step | ms with the referee | ms without | ratio | pairs |\n|---|---|---|---|---|")
    for name, watched, plain in [
        ("`shardlab run`", as_a_script, plain_torchrun),
        ("`launch`", launched(True), launched(False)),
    ]:
        with stepper(folder / "on", watched) as on, stepper(folder / "off", plain) as off:
            print(f"| {name} | {paired(on, off, within=0.01, seconds=60)} |")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        starting(Path(folder))
        diagnosing(Path(folder))
        diagnosing_a_script(Path(folder))
        watching(Path(folder))


if __name__ == "__main__":
    main()
