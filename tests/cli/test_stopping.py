"""A run that is stopped loses nothing, and one that is extended goes on smoothly."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from shardlab.cli import main
from shardlab.data.vocabulary import byte_tokenizer
from shardlab.model import GPT, Config, huggingface, save_model
from shardlab.train import checkpoint
from tests.cli.test_train import TRAIN, metrics, train
from tests.system import running, wait_for

JOB = "--steps 30 --batch 4 --seq 16 --warmup 3"
UNDER_TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--nproc-per-node=2",
]


def control_c(process):
    os.killpg(process.pid, signal.SIGINT)


def terminate_every_process(process):
    for each in [process, *psutil.Process(process.pid).children(recursive=True)]:
        each.send_signal(signal.SIGTERM)


def has_trained(out, steps=3):
    return (log := out / "metrics.jsonl").exists() and log.read_text().count("\n") >= steps


def final_state(out):
    saved = checkpoint.latest(out / "checkpoints")
    weights, names = checkpoint.read_weights(saved), checkpoint.describe(saved)[0].shapes()
    return metrics(out, "step", "loss", "lr"), [weights(name).numpy().tobytes() for name in names]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("layout", "start", "stop", "status"),
    [
        ("", TRAIN, control_c, 130),
        slow("--dp 2 --zero 3", TRAIN, control_c, 130),
        slow("--pp 2", TRAIN, subprocess.Popen.terminate, 143),
        slow("--tp 2", TRAIN, terminate_every_process, 143),
        slow("--dp 2", [*UNDER_TORCHRUN, *TRAIN[1:]], subprocess.Popen.terminate, 1),
    ],
    ids=["one process", "Ctrl-C", "SIGTERM", "SIGTERM to all", "under torchrun"],
)
def test_a_run_that_a_signal_stops_resumes_to_the_bit(layout, start, stop, status, tmp_path):
    flags, out = f"{JOB} {layout}", tmp_path / "stopped"
    with running(*start, *flags.split(), "--out", out, start_new_session=True) as process:
        wait_for(lambda: has_trained(out) or process.poll() is not None)
        stop(process)
        assert process.wait(200) == status
    step = checkpoint.describe(checkpoint.latest(out / "checkpoints"))[1].step
    assert 3 <= step == metrics(out, "step")[-1] < 30 and not list(out.glob(".stop*"))
    train(f"{layout} --resume", out, start)
    train(flags, tmp_path / "unbroken", start)
    assert final_state(out) == final_state(tmp_path / "unbroken")


def here(out, flags):
    return main(["train", "--out", str(out), "--batch", "2", "--seq", "8", *flags.split()])


def test_checkpoints_are_also_saved_by_the_clock(tmp_path, monkeypatch):
    saved = []
    monkeypatch.setattr(checkpoint, "save", lambda _, progress, __: saved.append(progress.step))
    assert here(tmp_path / "often", "--steps 3 --save-minutes 1e-12") == 0
    assert here(tmp_path / "default", "--steps 4") == 0 and saved == [1, 2, 3, 4]
    assert json.loads((tmp_path / "default/run.json").read_text())["settings"]["save_minutes"] == 10


@pytest.mark.extended
def test_more_steps_never_raise_the_rate(tmp_path, monkeypatch):
    save = checkpoint.save

    def save_and_crash(*args):
        save(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save", save_and_crash)
        assert here(tmp_path, "--steps 6 --warmup 2 --lr 1e-3 --save-every 4") == 130
    torch.distributed.destroy_process_group()
    for steps in 12, 14:
        assert here(tmp_path, f"--steps {steps} --resume") == 0
    rates = metrics(tmp_path, "lr")[1:]
    assert rates == sorted(rates, reverse=True) and rates[2] == pytest.approx(5.5e-4)
    assert rates[3] > 0.95 * rates[2] and rates[-3:] == pytest.approx([1e-4] * 3)


@pytest.mark.extended
def test_epochs_count_the_data_that_has_been_read(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("x" * 47)  # with the two line ends, 6 sequences of 8 targets
    out, data = tmp_path / "run", f"--data {tmp_path / 'a.txt'}"
    assert here(out, f"{data} --epochs 1") == 0 and len(metrics(out, "step")) == 3
    assert here(out, "--epochs 3 --batch 6 --resume") == 0 and len(metrics(out, "step")) == 5
    for flags in "--epochs 1 --resume", "--epochs 5 --steps 9 --resume", "--epochs 0 --resume":
        assert here(out, flags) == 2 and "--epochs" in capsys.readouterr().err


@pytest.fixture
def fine_tuned(tmp_path):
    config, model = Config(256, 16, 1, 8, 2), tmp_path / "model"
    save_model(config, GPT(config).get_parameter, model, dtype=torch.bfloat16)
    byte_tokenizer().save(str(model / "tokenizer.json"))
    assert here(tmp_path / "run", f"--model {model} --steps 21") == 0
    return tmp_path / "run"


def test_a_pretrained_model_warms_up_decays_and_is_exported_as_it_came(fine_tuned, tmp_path):
    rates = metrics(fine_tuned, "lr")
    assert [rates[0], rates[1], rates[-1]] == pytest.approx([2.5e-5, 5e-5, 5e-6])
    assert main(["export", str(fine_tuned), str(out := tmp_path / "out")]) == 0
    assert huggingface.stored_dtype(out) == torch.bfloat16
    assert len({path.stat().st_mode for path in [*out.iterdir(), fine_tuned / "run.json"]}) == 1


@pytest.mark.extended
def test_an_export_that_is_stopped_or_has_no_room_leaves_nothing(fine_tuned, tmp_path):
    def export(first):
        script = f"{first}; import sys, shardlab.cli; sys.exit(shardlab.cli.main(sys.argv[1:]))"
        command = [sys.executable, "-c", script, "export", fine_tuned, tmp_path / "out"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert sorted(os.listdir(tmp_path)) == ["model", "run"]
        return done.returncode, len(done.stderr.splitlines())

    assert export("import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (1000, 1000))") == (2, 1)
    stop = "import shutil, signal; shutil.copymode = lambda *_: signal.raise_signal(15)"
    assert export(stop) == (143, 0)
