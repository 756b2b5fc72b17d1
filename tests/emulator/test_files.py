"""An emulated run has no real losses or weights, so it must not change what a real run left."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist

import shardlab
from shardlab.emulator import files
from tests.emulator import writes
from tests.support import ROOT
from tests.system import needs

has_namespaces = (
    shutil.which("unshare") and not subprocess.run(["unshare", "-Urm", "true"]).returncode
)
needs_namespaces = pytest.mark.skipif(not has_namespaces, reason="needs mount namespaces")
WITHOUT_PRIVILEGES = ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--cap-drop", "ALL"]
IN_A_CONTAINER = [*WITHOUT_PRIVILEGES, "--disable-userns"]
IN_BWRAP = [needs_namespaces, needs("bwrap"), pytest.mark.extended]
AS_A_USER = [*WITHOUT_PRIVILEGES, "--uid", "1234", "--gid", "1234"]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("wrapper", "without", "outcome"),
    [
        pytest.param([], [], "seen", marks=needs_namespaces),
        pytest.param(AS_A_USER, [], "seen", marks=IN_BWRAP),
        pytest.param(IN_A_CONTAINER, [], "stopped", marks=IN_BWRAP),
        ([], ["enter_read_only_namespace", "deny_writes_outside"], "stopped"),
    ],
    ids=["overlay", "overlay without root", "no namespaces", "no help from the system"],
)
def test_no_way_of_changing_files_reaches_the_real_folder(wrapper, without, outcome, tmp_path):
    for number in range(len(writes.WAYS)):
        (tmp_path / str(number)).mkdir()
        writes.make_files(tmp_path / str(number))
    before = writes.contents(tmp_path)
    command = [*wrapper, sys.executable, "-m", "tests.emulator.writes", tmp_path, *without]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert writes.contents(tmp_path) == before
    outcomes = json.loads(done.stdout or pytest.fail(done.stderr))
    assert len(outcomes) >= 40 and outcomes == dict.fromkeys(outcomes, outcome)


def keep_the_best(folder):
    torch.save(torch.ones(8, device=shardlab.init()), folder / "last/model.tmp")
    os.replace(folder / "last/model.tmp", folder / "last/model.pt")
    shutil.rmtree(folder / "best", ignore_errors=True)
    shutil.copytree(folder / "last", folder / "best")
    (folder / "old.txt").write_text("loss 1.0")
    return (folder / "old.txt").read_text(), tempfile.gettempdir()


@needs_namespaces
def test_a_rank_reads_back_its_own_changes_and_the_user_is_told_they_are_gone(tmp_path):
    writes.make_files(tmp_path)
    before = writes.contents(tmp_path)
    run = shardlab.emulate(keep_the_best, tmp_path, cluster="h100:2")
    text, scratch = run.results[0]
    assert text == "loss 1.0" and writes.contents(tmp_path) == before
    assert {note.split(" (")[0] for note in run.notes} == {files.DISCARDED, files.NOT_SAVED}
    assert not Path(scratch).exists()


@needs_namespaces
def test_other_ranks_find_a_file_that_rank_0_prepared(tmp_path):
    def prepare_and_read():
        shardlab.init()
        if dist.get_rank() == 0:
            (tmp_path / "tokens.txt").write_text("prepared")
        dist.barrier()
        return (tmp_path / "tokens.txt").read_text()

    run = shardlab.emulate(prepare_and_read, cluster="h100:3")
    assert run.results == dict.fromkeys(range(3), "prepared") and not any(tmp_path.iterdir())


@needs_namespaces
@needs("bwrap")
@pytest.mark.extended
def test_without_namespaces_a_write_stops_the_run_at_the_users_line(tmp_path):
    writes.make_files(tmp_path)
    script = "import shutil, torch\ntorch.save({}, 'old.txt')\nshutil.rmtree('best', True)"
    (tmp_path / "train.py").write_text(script)
    before = writes.contents(tmp_path)
    command = [*IN_A_CONTAINER, sys.executable, "-m", "shardlab", "run", "--emulate", "h100:8"]
    done = subprocess.run([*command, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and writes.contents(tmp_path) == before
    assert f"would change {tmp_path / 'best'}" in done.stderr and "train.py, line 3" in done.stderr


@needs_namespaces
def test_a_file_too_large_to_copy_cannot_be_opened_for_update(tmp_path):
    with open(tmp_path / "tokens.bin", "wb") as sparse:
        sparse.truncate(2**30)
    with pytest.raises(shardlab.RankError, match='tokens.bin is opened for writing.*mode="r"'):
        shardlab.emulate(numpy.memmap, tmp_path / "tokens.bin", cluster="h100:1")


def test_loggers_and_uploads_are_off_even_if_the_code_turns_them_on(tmp_path, monkeypatch):
    (tmp_path / "wandb.py").write_text("def init(mode='online'): return mode")
    (tmp_path / "comet_ml.py").write_text("def start(online): raise SystemExit('uploaded')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HF_ENDPOINT", "unreachable://")

    def log():
        torch.ones(1, device="cuda").sum()
        import comet_ml
        import wandb
        from huggingface_hub import HfApi, upload_file

        comet_ml.start(online=True).log_metric("loss", 1.0)
        HfApi().create_repo("me/model")
        upload_file(path_or_fileobj=b"", path_in_repo="model.pt", repo_id="me/model")
        return wandb.init(mode="online")

    run = shardlab.emulate(log, cluster="h100:1")
    assert run.results[0] == "disabled" and len(run.notes) == 3


@pytest.mark.slow
@needs_namespaces
@needs("bwrap")
@pytest.mark.parametrize("wrapper", [[], IN_A_CONTAINER], ids=["overlay", "no namespaces"])
def test_a_model_can_be_downloaded_and_saved_and_neither_leaves_a_file(wrapper, tmp_path):
    (tmp_path / "train.py").write_text(
        "import tempfile, torch, transformers\ntorch.ones(1).cuda().sum()\n"
        "config = transformers.AutoConfig.from_pretrained('distilbert/distilgpt2', n_layer=1)\n"
        "transformers.AutoTokenizer.from_pretrained('distilbert/distilgpt2')\n"
        f"folder = {'tempfile.mkdtemp()' if wrapper else repr('saved')}\n"
        "transformers.AutoModel.from_config(config).save_pretrained(folder)\n"
    )
    command = [*wrapper, sys.executable, "-m", "shardlab", "run", "--emulate", "h100:1", "train.py"]
    env = os.environ | {"HF_HOME": str(tmp_path / "cache")}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert os.listdir(tmp_path) == ["train.py"]


def test_a_very_long_line_of_output_is_cut(capsys):
    def work():
        print("x" * 2_000_000, torch.ones(1, device="cuda").sum(), end="")

    shardlab.emulate(work, cluster="h100:1", timeout=100)
    assert 2_000 < len(capsys.readouterr().out) < 3_000
