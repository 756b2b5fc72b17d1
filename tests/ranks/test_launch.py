import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

import shardlab
from shardlab import RankError, launch
from shardlab.errors import InputError
from shardlab.ranks import devices, gpu_probe, output, send_message, slurm, torchrun


def total():
    x = torch.ones(1, device=shardlab.init())
    dist.all_reduce(x)
    return int(x.item())


def gone(pids, seconds=20):
    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while any(map(running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(running, pids))


def test_ranks_see_closures_and_arguments_and_draw_their_own_random_numbers():
    offset = 10
    run = launch(lambda k: (k * dist.get_rank() + offset, torch.rand(1).item()), 2, ranks=3)
    assert [value for value, _ in run.results] == [10, 12, 14]
    assert len({number for _, number in run.results}) == 3


def test_a_global_may_share_its_name_with_a_module_of_torchs():
    namespace = {"__name__": "__main__", "dist": dist, "config": 5}
    exec("def read(): return config + dist.get_rank()", namespace)
    assert launch(namespace["read"], ranks=2).results == [5, 6]


@pytest.mark.extended
def test_thirty_two_ranks_launch():
    assert launch(total, ranks=32).results == [32] * 32


@pytest.mark.extended
def test_ranks_are_spawned_where_fork_is_unsafe(monkeypatch):
    monkeypatch.setenv("SHARDLAB_START", "spawn")
    run = launch(lambda: (total(), "shardlab.ranks.rank" in psutil.Process().cmdline()), ranks=2)
    assert run.results == [(2, True)] * 2


def test_output_arrives_labelled_while_the_rank_still_runs(tmp_path, monkeypatch):
    def speak():
        print("ready", file=sys.stderr)
        while not (tmp_path / "[rank 0] ready").exists():
            time.sleep(0.01)
        os.write(1, b"no newline")

    def show(text, **options):
        (tmp_path / text).touch()

    monkeypatch.setattr(output, "print", show, raising=False)
    launch(speak, ranks=1, timeout=60, backend="gloo")
    assert (tmp_path / "[rank 0] no newline").exists()


@pytest.mark.extended
def test_a_rank_that_prints_without_end_meets_the_limit(capsys):
    def flood():
        while True:
            print("x" * 3000)

    with pytest.raises(RankError, match="time limit"):
        launch(flood, ranks=1, timeout=3, backend="gloo")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == output.MAX_LINES + 1 and "The rest is not shown" in lines[-1]
    assert max(map(len, lines)) < output.MAX_LINE_BYTES + 20


@pytest.mark.quick_cases("<lambda>-Rank 1 crashed.* by SIGSEGV")
@pytest.mark.parametrize(
    ("fail", "says"),
    [
        (lambda: {}["key"], r"Rank 1 raised KeyError: 'key'\n.*test_launch.py, line \d+ +fail\(\)"),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), "Rank 1 crashed.* by SIGSEGV"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "Rank 1 crashed.*out of memory"),
        (lambda: os._exit(3), "Rank 1 crashed.*exit code 3"),
        (lambda: sys.exit(4), "Rank 1 raised SystemExit: 4"),
        (lambda: time.sleep(600), "time limit"),
    ],
)
def test_a_failure_is_told_once_and_leaves_nothing_behind(fail, says, tmp_path):
    def work():
        stray = subprocess.Popen(["sleep", "600"], start_new_session=True)
        for pid in os.getpid(), stray.pid:
            (tmp_path / str(pid)).touch()
        dist.barrier()
        if dist.get_rank() == 1:
            fail()
        dist.barrier()

    with pytest.raises(RankError, match=says) as caught:
        launch(work, ranks=3, timeout=5 if says == "time limit" else 60, backend="gloo")
    assert "Connection" not in str(caught.value) and "site-packages" not in str(caught.value)
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) == 6 and gone(pids, 0 if sys.platform == "linux" else 1)
    assert launch(total, ranks=2).results == [2, 2]


SCRIPT = """
    import os, pathlib, sys, time
    import shardlab.ranks

    def stay():
        shardlab.init()
        pathlib.Path(sys_argv[1], str(os.getpid())).touch()
        while True:
            sum(range(10**12))  # holds the interpreter's lock

    sys_argv = sys.argv
    try:
        getattr(shardlab.ranks, sys.argv[2])(stay, ranks=2)
    except KeyboardInterrupt:
        print(shardlab.launch(lambda: "again", ranks=1).results)
"""


@pytest.mark.extended
@pytest.mark.parametrize("start", ["launch", pytest.param("torchrun", marks=pytest.mark.extended)])
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_a_script_with_no_main_guard_that_is_stopped_leaves_no_process(start, how, tmp_path):
    (tmp_path / "pids").mkdir()
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    command = [sys.executable, tmp_path / "script.py", tmp_path / "pids", start]
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=restore) as owner:
        while len(list((tmp_path / "pids").iterdir())) < 2:
            assert owner.poll() is None
            time.sleep(0.05)
        family = [child.pid for child in psutil.Process(owner.pid).children(recursive=True)]
        owner.send_signal(how)
        assert ("again" in owner.communicate()[0]) == (how == signal.SIGINT)
    assert gone(family)


@pytest.mark.parametrize("start", [launch, pytest.param(torchrun, marks=pytest.mark.extended)])
def test_what_one_node_starts_listens_on_loopback_only(start):
    def addresses():
        total()
        family = psutil.Process(), psutil.Process().parent()
        own = [c for c in psutil.net_connections() if c.pid in [p.pid for p in family]]
        return {c.laddr.ip for c in own if c.status == "LISTEN"}

    assert set.union(*start(addresses, ranks=2).results) == {"127.0.0.1"}


@pytest.mark.extended
def test_messages_reach_the_callback_in_order_and_before_an_exception():
    def work():
        for step in range(300):
            send_message({"step": step, "text": "x" * 3000})
        raise KeyError

    received = []
    with pytest.raises(RankError, match="KeyError"):
        torchrun(work, ranks=1, on_message=lambda *message: received.append(message))
    assert received == [(0, {"step": step, "text": "x" * 3000}) for step in range(300)]


@pytest.mark.extended
def test_messages_come_back_through_srun(tmp_path, monkeypatch):
    srun = tmp_path / "srun"  # runs its command as the only node
    srun.write_text(
        '#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift; done\n'
        'SLURM_NODEID=0 SLURMD_NODENAME=a exec "$@"\n'
    )
    srun.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    received = {}
    torchrun(
        lambda: send_message({"node": os.environ["SLURMD_NODENAME"]}),
        ranks=1,
        on_message=received.__setitem__,
    )
    assert received == {0: {"node": "a"}}


@pytest.mark.extended
def test_launches_at_the_same_time_do_not_interfere():
    with ThreadPoolExecutor(2) as pool:
        runs = pool.map(lambda ranks: launch(total, ranks=ranks), [2, 3, 3, 2])
    assert [run.results for run in runs] == [[2] * 2, [3] * 3, [3] * 3, [2] * 2]


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: launch(total, ranks=0), "from 1 to 64"),
        (lambda: launch(3), r"pass fn, not fn\(\)"),
        (lambda: launch(total, timeout=0), "above 0"),
        (lambda: launch(total, backend="mpi"), "Unknown backend"),
        (lambda: launch(total, ranks=64, backend="nccl"), "need 64 GPUs"),
        (lambda: launch(print, threading.Lock()), "cannot be sent to the ranks"),
        (
            lambda: torchrun(total, flags=["--nproc-per-node", "two"]),
            "--nproc-per-node must come to",
        ),
        (lambda: torchrun(total, flags=["--nodes=2"]), "torchrun --help"),
        (lambda: torchrun(total, ranks=3, flags=["--nnodes=2"]), "needs 3 ranks"),
        (lambda: torchrun(total, flags=["--nnodes=2"]), "a rendezvous address"),
        (shardlab.init, "runs on a rank"),
        (lambda: send_message({}), "only on a rank"),
        (lambda: launch(total, share_gpu=True), "torch can use 0: use --cpu"),
        (lambda: launch(total, backend="gloo", share_gpu=True), "ask for one"),
        (lambda: torchrun(total, flags=["--nproc-per-node=gpu"]), "finds no GPU"),
    ],
)
def test_bad_input_is_refused_before_any_rank_starts(call, says):
    with pytest.raises(InputError, match=says):
        call()


def test_more_ranks_than_gpus_run_on_the_cpu_and_say_so(monkeypatch, capsys):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(gpu_probe, "probe", lambda: gpu_probe.GpuReport((0, 1)))
    assert (devices.choose(2, devices.DeviceRequest.of()).backend, shardlab.pick_ranks(3)) == (
        "nccl",
        2,
    )
    assert launch(dist.get_backend, ranks=3).results == ["gloo"] * 3
    assert "3 ranks need 3 GPUs and torch can use 2" in capsys.readouterr().out


def test_a_gpu_beside_a_cpu_build_gets_a_warning(tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: a stand-in'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(gpu_probe, "_driver_lists_a_gpu", gpu_probe._driver_lists_a_gpu.__wrapped__)
    assert devices.announce(devices.choose(1, devices.DeviceRequest.of())) == "gloo"
    assert "CPU-only build" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({"ranks": 4}, ["--nnodes=2", "--nproc-per-node=2"]),
        ({"flags": ["--nnodes=2", "--nproc-per-node=gpu"]}, ["--nnodes=2", "--nproc-per-node=gpu"]),
        ({"ranks": 8, "flags": ["--nproc-per-node=gpu"]}, ["--nproc-per-node=gpu", "--nnodes=2"]),
    ],
    ids=["ranks are spread", "each node counts its own GPUs", "also for a given size"],
)
def test_a_launcher_without_gpus_starts_a_slurm_allocation(options, sent, monkeypatch):
    def srun(nodes, job, on_output, on_message):
        return shardlab.Run([pickle.dumps((nodes, list(job.flags.words)))], None, [])

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(slurm, "nodes", lambda: 2)
    monkeypatch.setattr(slurm, "run_on_nodes", srun)
    assert torchrun(total, **options).results == [(2, sent)]
