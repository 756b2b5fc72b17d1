"""Several nodes: two in network namespaces, and under a Slurm that the test starts."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import nbformat
import pytest

from shardlab.train import checkpoint
from tests.cli.test_nodes import SAVES, STALLS
from tests.cli.test_stopping import has_trained
from tests.nodes import culprits, dump_folder
from tests.support import ROOT
from tests.system import ENVIRONMENT, kill_with_descendants, needs, running, wait_for
from tests.system.slurm import cluster, needs_slurm

pytestmark = pytest.mark.slow
JOB = ["--steps", "40", "--batch", "4", "--seq", "16"]
CELL = """%%torchrun {} --nproc-per-node 1
import torch, torch.distributed as dist, shardlab
x = torch.tensor([offset], device=shardlab.init())
dist.all_reduce(x)
print("total", x.item())"""


def losses(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def saved_step(folder):
    return checkpoint.describe(checkpoint.latest(folder / "checkpoints"))[1].step


def notebook(path, *cells):
    sources = ["%load_ext shardlab\noffset = 21", *cells]
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), path
    )
    return [sys.executable, "-m", "IPython", "--colors=nocolor", path]


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    out = tmp_path_factory.mktemp("one") / "run"
    subprocess.run(["shardlab", "train", *JOB, "--out", out], env=ENVIRONMENT, check=True)
    return losses(out)


@pytest.fixture
def nodes():
    """For each of two hosts on a private link, a function that starts a command there."""
    names = [f"shardlab-{os.getpid()}-{node}" for node in (0, 1)]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    with ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.77.0.{number}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")

        def start(node, *command, cwd=None):
            env = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "eth0"}
            piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            piped["cwd"] = cwd
            return stack.enter_context(
                running("ip", "netns", "exec", names[node], *command, env=env, **piped)
            )

        yield start


def meeting(node):
    return f"--nnodes 2 --node-rank {node} --master-addr 10.77.0.1 --master-port 29500"


@needs("ip", root=True)
def test_a_job_on_two_nodes_resumes_after_one_is_killed(nodes, one_process, tmp_path):
    out = tmp_path / "run"
    train = [
        "shardlab",
        "train",
        *JOB,
        "--dp",
        "2",
        "--zero",
        "3",
        "--save-every",
        "3",
        "--out",
        out,
    ]
    first, second = (nodes(node, *train, *meeting(node).split()) for node in (0, 1))
    metrics = out / "metrics.jsonl"
    wait_for(lambda: first.poll() or (metrics.exists() and metrics.read_text().count("\n") >= 5))
    kill_with_descendants(second)
    said = first.communicate(timeout=240)[0]
    assert first.returncode == 1 and "--resume" in said and len(losses(out)) < 40, said
    for process in [nodes(node, *train, "--resume", *meeting(node).split()) for node in (0, 1)]:
        said = process.communicate(timeout=400)[0]
        assert process.returncode == 0, said
    assert losses(out) == pytest.approx(one_process, rel=1e-4)


@needs("ip", root=True)
def test_a_cell_runs_on_two_nodes(nodes, tmp_path):
    cells = [notebook(tmp_path / f"{node}.ipynb", CELL.format(meeting(node))) for node in (0, 1)]
    for rank, process in enumerate([nodes(node, *cells[node]) for node in (0, 1)]):
        assert f"[rank {rank}] total 42" in process.communicate(timeout=240)[0]


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("slurm")) as environment:
        yield environment | {"SHARDLAB_BACKEND": "gloo"}  # --exclusive also grants the nodes' GPUs


@needs_slurm
@pytest.mark.parametrize("count", [1, 2])
def test_the_sbatch_script_trains_as_one_process_does(count, slurm, one_process, tmp_path):
    submit = [
        "sbatch",
        "--wait",
        f"--nodes={count}",
        "--output=log",
        ROOT / "cluster" / "train.sbatch",
    ]
    job = [*JOB, "--pp", "2", "--out", "run"]
    code = subprocess.run([*submit, *job], env=slurm, cwd=tmp_path, timeout=400).returncode
    assert code == 0, (tmp_path / "log").read_text()
    assert losses(tmp_path / "run") == pytest.approx(one_process, rel=1e-4)


@needs_slurm
def test_a_cell_in_an_allocation_starts_every_node_and_shows_the_first_cause(slurm, tmp_path):
    cell = CELL.format("--nnodes 2")
    where = "\nimport os; print('on', os.environ['SLURMD_NODENAME'])"
    failing = cell.replace("dist.all_reduce(x)", "1 / (1 - dist.get_rank()); dist.all_reduce(x)")
    command = ["salloc", "--nodes=2", *notebook(tmp_path / "cells.ipynb", cell + where, failing)]
    said = subprocess.run(command, env=slurm, capture_output=True, text=True, timeout=400).stdout
    assert "[rank 0] total 42" in said and "[rank 1] on b" in said
    assert "Rank 1 raised ZeroDivisionError" in said and "onnection" not in said


@needs_slurm
def test_the_sbatch_script_gets_all_of_a_nodes_memory(slurm, tmp_path):
    (tmp_path / "shardlab").write_text("#!/bin/sh\nscontrol --details show job $SLURM_JOB_ID\n")
    (tmp_path / "shardlab").chmod(0o755)
    env = slurm | {"PATH": f"{tmp_path}:{slurm['PATH']}"}
    submit = ["sbatch", "--wait", "--output=log", ROOT / "cluster" / "train.sbatch"]
    subprocess.run(submit, env=env, cwd=tmp_path, timeout=100, check=True)
    assert " Mem=8000 " in (tmp_path / "log").read_text()


@needs_slurm
def test_a_cell_in_an_allocation_of_one_node_runs_there_under_the_referee(slurm, tmp_path):
    cell = CELL.format("--save-as run") + "\nimport os; print('on', os.environ['SLURMD_NODENAME'])"
    cells = notebook(tmp_path / "cells.ipynb", cell, "print('calls', len(run.trace.calls[0]))")
    command = ["salloc", "--nodelist=b", *cells]
    said = subprocess.run(command, env=slurm, capture_output=True, text=True, timeout=400).stdout
    assert "[rank 0] on b" in said and "calls 1" in said


@needs("ip", root=True)
def test_a_signal_to_one_node_saves_and_stops_both(nodes, one_process, tmp_path):
    train = ["shardlab", "train", *JOB, "--pp", "2", "--out", out := tmp_path / "run"]
    both = [nodes(node, *train, *meeting(node).split()) for node in (0, 1)]
    wait_for(lambda: has_trained(out) or both[0].poll())
    both[1].terminate()
    assert [process.wait(240) for process in both] == [143, 143]
    assert saved_step(out) == len(losses(out)) < 40


@needs_slurm
@pytest.mark.parametrize("how", [["--batch", "--signal=TERM"], []], ids=["the warning", "scancel"])
def test_a_batch_job_saves_when_slurm_warns_or_cancels_it(how, slurm, tmp_path):
    def ask(*command):
        return subprocess.check_output(command, env=slurm, cwd=tmp_path, text=True).strip()

    script, out = ROOT / "cluster" / "train.sbatch", tmp_path / "run"
    job = ask("sbatch", "--parsable", script, *JOB, "--steps", "9999", "--pp", "2", "--out", out)
    wait_for(lambda: has_trained(out))
    ask("scancel", *how, job)
    wait_for(lambda: not ask("squeue", "--noheader"))
    assert saved_step(out) == len(losses(out)), (tmp_path / f"slurm-{job}.out").read_text()


@needs_slurm
def test_a_nodes_ranks_get_all_of_its_cores_whatever_a_task_was_given(slurm, tmp_path):
    cell = "%%torchrun --nnodes 1\nimport os; print('cores', os.environ['SLURM_CPUS_ON_NODE'])"
    # Slurm 22.05 reads the first of these as 23.11 reads the second.
    env = slurm | {"SRUN_CPUS_PER_TASK": "1", "SLURM_CPUS_PER_TASK": "1"}
    command = ["salloc", "--nodes=1", "--ntasks=2", *notebook(tmp_path / "cells.ipynb", cell)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)
    assert "[rank 0] cores 2" in done.stdout, done


@needs("ip", root=True)
def test_a_script_that_hangs_on_hosts_without_a_shared_folder_is_diagnosed(nodes, tmp_path):
    (script := tmp_path / "job.py").write_text(STALLS)
    both = []
    for node in 0, 1:
        (home := tmp_path / str(node)).mkdir()
        run = ["shardlab", "run", *meeting(node).split(), "--nproc-per-node=2", script]
        both.append(nodes(node, "env", "SHARDLAB_COLLECTIVE_TIMEOUT=8", *run, cwd=home))
    for process in both:
        folder = dump_folder(process.communicate(timeout=240)[0])
        shutil.copytree(folder, tmp_path / "collected", dirs_exist_ok=True)
    assert len(list(tmp_path.glob("collected/*/rank_*"))) == 4
    assert culprits(tmp_path / "collected") == [3]


@needs("ip", root=True)
@pytest.mark.parametrize("launcher", ["shardlab", "torchrun"])
def test_training_leaves_dumps_when_a_rank_stalls(launcher, nodes, tmp_path):
    # Rank 1 stalls in its third optimizer step.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time\n"
        "if os.environ.get('RANK') == '1':\n"
        "    from torch.optim.optimizer import register_optimizer_step_pre_hook as register\n"
        "    pauses = iter([0, 0, 600])\n"
        "    register(lambda *_: time.sleep(next(pauses)))\n"
    )
    paths = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = ["env", "SHARDLAB_COLLECTIVE_TIMEOUT=20", f"PYTHONPATH={paths}"]
    train = ["shardlab", "train", *JOB, "--dp", "2", "--out", out := tmp_path / "run"]

    def command(flags):
        return [*train, *flags] if launcher == "shardlab" else ["torchrun", *flags, "-m", *train]

    first, _ = (nodes(node, *env, *command(meeting(node).split())) for node in (0, 1))
    folder = dump_folder(first.communicate(timeout=240)[0])
    assert folder.parent == out and culprits(folder) == [1]


@needs_slurm
@pytest.mark.parametrize("kind", ["script", "cell"])
def test_a_hang_in_an_allocation_leaves_dumps(kind, slurm, tmp_path):
    (tmp_path / "job.py").write_text(STALLS)
    command = ["shardlab", "run", "--nnodes=2", "job.py"]
    if kind == "cell":
        command = notebook(tmp_path / "cells.ipynb", f"%%torchrun --nnodes 2\n{STALLS}")
    env = slurm | {"SHARDLAB_COLLECTIVE_TIMEOUT": "8"}
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    salloc = ["salloc", "--nodes=2", *command]
    said = subprocess.run(salloc, env=env, cwd=tmp_path, timeout=400, **piped).stdout
    assert "The referee does not watch" in said and culprits(dump_folder(said)) == [1]


@needs("ip", root=True)
def test_a_script_on_two_nodes_can_save_on_sigterm(nodes, tmp_path):
    (tmp_path / "job.py").write_text(SAVES)
    commands = [["shardlab", "run", *meeting(node).split(), "job.py"] for node in (0, 1)]
    both = [nodes(node, *commands[node], cwd=tmp_path) for node in (0, 1)]
    wait_for(lambda: len(list(tmp_path.glob("ready*"))) == 2)
    for process in both:
        process.terminate()
    assert [process.wait(100) for process in both] == [143, 143]
    assert len(list(tmp_path.glob("saved*"))) == 2 and not list(tmp_path.glob("dumps-*"))


@needs_slurm
@pytest.mark.parametrize("how", [["--batch", "--signal=TERM"], []], ids=["the warning", "scancel"])
def test_a_script_in_a_batch_job_can_save_on_sigterm(how, slurm, tmp_path):
    def ask(*command):
        return subprocess.check_output(command, env=slurm, cwd=tmp_path, text=True).strip()

    (tmp_path / "job.py").write_text(SAVES)
    job = ask("sbatch", "--parsable", "--nodes=2", "--wrap=exec shardlab run --nnodes=2 job.py")
    wait_for(lambda: len(list(tmp_path.glob("ready*"))) == 2)
    ask("scancel", *how, job)
    wait_for(lambda: not ask("squeue", "--noheader"))
    assert len(list(tmp_path.glob("saved*"))) == 2, (tmp_path / f"slurm-{job}.out").read_text()
