import errno
import json
import os
import random
import shutil
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from shardlab.cli import main
from shardlab.cli import training as command
from shardlab.schedule import generate, write_csv
from shardlab.train.settings import Settings
from tests.support import shared

TRAIN = [sys.executable, "-m", "shardlab", "train"]
TINY = "--steps 4 --batch 4 --seq 16"


def train(flags, out, start=TRAIN):
    done = subprocess.run([*start, *flags.split(), "--out", out], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def metrics(out, *keys):
    with open(os.path.join(out, "metrics.jsonl")) as file:
        rows = [json.loads(line) for line in file]
    return [row[key] for row in rows for key in keys or ("step", "loss", "grad_norm")]


@cache
def one_process(flags):
    with TemporaryDirectory() as out:
        train(flags, out)
        return metrics(out)


@pytest.mark.slow
def test_a_traced_run_trains_the_same_and_says_where_the_time_went(tmp_path):
    done = train(f"{TINY} --dp 2 --trace {tmp_path / 'trace.json'}", tmp_path)
    assert metrics(tmp_path) == pytest.approx(one_process(TINY), rel=1e-4)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event["name"] == "step 4"} == {0, 1}
    assert any(event["name"] == "wait for all_reduce" for event in events)
    assert "kept others waiting" in done.stdout


def test_a_trace_of_several_nodes_is_refused_before_any_work(tmp_path, capsys):
    flags = f"--dp 2 --nnodes 2 --trace {tmp_path / 'trace.json'} --out {tmp_path / 'run'}"
    assert main(["train", *flags.split()]) == 2
    assert "one node" in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.extended
def test_the_command_trains_on_two_ranks_as_on_one_and_reports(tmp_path):
    write_csv(generate("zb1p", 2, 3), tmp_path / "mine.csv")
    done = train(f"{TINY} --pp 2 --schedule {tmp_path / 'mine.csv'}", tmp_path)
    assert metrics(tmp_path) == pytest.approx(one_process(TINY), rel=1e-4)
    assert metrics(tmp_path, "step") == [1, 2, 3, 4]
    assert all(words in done.stdout for words in ("4/4", "tokens per second", "memory/rank"))
    assert done.stderr == "" and (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "flags, says",
    [
        ("--data missing.txt", "there is no file missing.txt"),
        ("--data empty.txt", "has no text"),
        ("--data .", "not a file"),
        ("--model not/a/model", "is not a folder"),
        ("--model .", "no readable config.json"),
        ("--tp 5", "12 heads"),
        ("--sp", "add --tp"),
        ("--dp 2 --ep 2", "has none"),
        ("--model tiny-moe --dp 2 --ep 4", "must divide --dp"),
        ("--pp 2 --schedule best", "no schedule is called"),
        ("--seq 513", "512 positions"),
        ("--steps 0", "--steps must be 1 or more"),
        ("--lr nan", "--lr must be"),
        ("--zero 4", "0, 1, 2 or 3"),
        ("--out empty.txt", "could not write"),
    ],
)
def test_bad_input_gets_one_line_and_starts_nothing(tmp_path, monkeypatch, capsys, flags, says):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "torchrun", pytest.fail)
    monkeypatch.setattr(command, "train", pytest.fail)
    (tmp_path / "empty.txt").write_text("\ufeff \r\n\n")
    assert main(["train", "--out", "run", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert says in line and os.listdir(tmp_path) == ["empty.txt"]


def test_the_rate_is_constant_unless_there_is_a_warm_up():
    assert {Settings(lr=2).rate(step) for step in (1, 50, 100)} == {2}
    rates = [Settings(lr=2, warmup=4, steps=10).rate(step) for step in (1, 4, 7, 10)]
    assert rates == pytest.approx([0.5, 2, 1.1, 0.2])


@pytest.mark.slow
def test_under_torchrun_it_is_one_rank(tmp_path):
    start = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = train(f"{TINY} --dp 2 --zero 2", tmp_path, [*start, *TRAIN[1:]])
    assert metrics(tmp_path) == pytest.approx(one_process(TINY), rel=1e-4)
    assert done.stdout.count("tokens per second") == 1


@pytest.mark.slow
def test_all_schemes_at_once_from_the_command(tmp_path):
    job = f"{TINY} --model tiny-moe --warmup 2 --seed 3"
    train(f"{job} --pp 2 --dp 2 --cp 2 --tp 2 --sp --ep 2 --zero 3 --recompute", tmp_path)
    assert metrics(tmp_path) == pytest.approx(one_process(job), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_follow_the_fp32_curve(tmp_path, precision):
    job = "--steps 20 --batch 4 --seq 16"
    train(f"{job} --dp 2 --zero 2 --precision {precision}", tmp_path)
    assert metrics(tmp_path, "loss") == pytest.approx(one_process(job)[1::3], rel=5e-3)


def distilgpt2(steps=10):
    data = shared("xquad.en.json")
    return f"--model distilbert/distilgpt2 --data {data} --batch 4 --seq 64 --steps {steps}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    ["--pp 2 --schedule 1f1b --microbatches 4", "--dp 2 --zero 3", "--tp 2 --sp", "--cp 2"],
)
def test_distilgpt2_matches_one_process(layout):
    with TemporaryDirectory() as out:  # a checkpoint is 1 GB
        train(f"{distilgpt2()} {layout}", out)
        assert metrics(out) == pytest.approx(one_process(distilgpt2()), rel=1e-4)


@pytest.mark.slow
def test_a_longer_run_lowers_distilgpt2s_loss():
    # One batch differs from the next by more than a short run gains, so compare with the
    # untrained model on the very same batches, none of which the run has seen before.
    with TemporaryDirectory() as out:
        train(f"{distilgpt2(30)} --pp 2 --microbatches 4", out)
        trained = sum(metrics(out, "loss")[-10:]) / 10
    untrained = sum(one_process(f"{distilgpt2(30)} --lr 1e-12")[1::3][-10:]) / 10
    print(f"steps 21 to 30: {trained:.3f}, and untrained {untrained:.3f}")
    assert trained < untrained - 0.05


@pytest.mark.slow
def test_kill_9_at_random_moments_changes_nothing_in_the_curve(tmp_path):
    job, rng = "--steps 16 --batch 4 --seq 16", random.Random(0)
    for steps in (2, 6, 10):
        flags = f"{job} --dp 2 --zero 1 --save-every 1 --resume --out {tmp_path}".split()
        with subprocess.Popen([*TRAIN, *flags], stdout=subprocess.DEVNULL) as process:
            while not any(int(p.name[5:]) >= steps for p in tmp_path.glob("checkpoints/step-*")):
                assert process.poll() is None
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.3))
            process.kill()
    train("--pp 2 --resume", tmp_path)
    assert metrics(tmp_path) == pytest.approx(one_process(job), rel=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bwrap"), reason="a small disk needs bubblewrap")
def test_a_full_disk_is_one_line_and_keeps_the_last_checkpoint(tmp_path):
    small_disk = ["bwrap", "--dev-bind", "/", "/", "--size", "20000000", "--tmpfs", tmp_path]
    script = f'"$@" {TINY} --tp 2 --save-every 1 --out {tmp_path}; ls {tmp_path}/checkpoints'
    done = subprocess.run([*small_disk, "sh", "-c", script, "sh", *TRAIN], capture_output=True)
    (line,) = done.stderr.decode().splitlines()
    assert "the disk is full" in line and "step-000001 is intact" in line
    assert done.stdout.endswith(b"\nstep-000001\n")


def test_metrics_that_cannot_be_written_stop_the_run_before_it_saves(tmp_path, monkeypatch, capsys):
    opened = Path.open

    def full_disk(path, mode="r", *args, **kwargs):
        if mode == "a":
            raise OSError(errno.ENOSPC, "No space left on device")
        return opened(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", full_disk)
    assert main(["train", "--steps=3", "--batch=1", "--seq=8", "--out", str(tmp_path)]) == 2
    assert "No space left on device): fix that, then use --resume" in capsys.readouterr().err
    assert not (tmp_path / "checkpoints").exists()
