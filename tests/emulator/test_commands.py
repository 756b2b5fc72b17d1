"""`--emulate`, on `shardlab train`, `shardlab run` and `%%torchrun`."""

import json
import re
import shlex

import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import shardlab
from shardlab.cli import main
from shardlab.doctor.lesson_cells import LastCell, solved
from shardlab.notebook import magic
from tests.support import ROOT

SCRIPTS = ROOT / "tests" / "reports" / "scripts"
TRAIN = "train --model tiny-llama --emulate h100:64 --batch 64"


def test_train_fills_the_cluster_with_dp_and_writes_only_the_trace(tmp_path, capsys):
    flags = f"{TRAIN} --pp 2 --tp 2 --lr 1 --out {tmp_path / 'run'} --trace {tmp_path / 't.json'}"
    assert main(flags.split()) == 0
    said = capsys.readouterr().out
    assert "pp 2 × dp 16 × tp 2" in said and "Left out: --lr --out" in said
    assert re.search(r"Emulated on 64 × H100, not measured: a step takes about \d+ ms", said)
    assert re.findall(r"(?m)^ +(\d+) +32 ", said) == ["0", "32"]
    assert [path.name for path in tmp_path.iterdir()] == ["t.json"]
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events} == {0, 32}


@pytest.mark.slow
def test_train_says_where_a_real_model_would_not_fit(capsys):
    assert main(f"{TRAIN} --model llama3-8b --seq 8192 --precision bf16".split()) == 1
    assert re.search(
        r"rank 0 would run out of memory here.*\n +\w+\.py, line", capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (f"{TRAIN} --dp 8", "is 8, and the cluster has 64"),
        (f"{TRAIN} --batch 8", "8 sequences"),
        (f"{TRAIN} --emulate h100x8", "such as h100:1024"),
        (f"{TRAIN} --emulate t4:4 --precision bf16", "use --precision fp16"),
        (f"{TRAIN} --model deepseek-v3", "can only be planned"),
        (f"{TRAIN} --model no/config.json", "cannot read"),
        ("train --steps 1", "give --out"),
        ("run --emulate h100:8 nowhere.py", "is not a file"),
        ("run --emulate h100:8 --cpu a.py", "not allowed with"),
    ],
)
def test_bad_flags_get_one_line(flags, says, capsys):
    assert main(shlex.split(flags)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert says in line


@pytest.mark.parametrize(
    "script",
    ["cuda_by_hand", *(pytest.param(n, marks=pytest.mark.slow) for n in ("cuda_ddp", "cuda_fsdp"))],
)
def test_a_script_for_gpus_is_emulated_unchanged_and_stopped_after_a_few_steps(
    script, tmp_path, capsys
):
    words = [
        "--emulate",
        "a100:16",
        "--nproc-per-node",
        "2",
        f"{SCRIPTS / script}.py",
        str(tmp_path),
    ]
    assert main(["run", *words, *(["--batch-size=2"] if script == "cuda_ddp" else [])]) == 0
    said = capsys.readouterr().out
    assert "Emulated on 16 × A100, not measured: a step takes" in said
    assert "stopped at step 4" in said and "--nproc-per-node are left out" in said
    assert not list(tmp_path.iterdir())


def test_a_cell_sees_the_notebooks_names_and_can_keep_its_run(capsys):
    shell = InteractiveShell()
    magic.register(shell)
    shell.run_cell("import torch, shardlab\nwidth = 1024")
    cell = "x = torch.ones(width, device=shardlab.init())\n"
    cell += "torch.distributed.all_reduce(x)\nprint(len(x))"
    shell.run_cell_magic("torchrun", "--emulate h100:1024 --save-as run", cell)
    assert shell.user_ns["run"].trace.bytes_sent == [2 * 4 * 1023] * 1024
    assert "[emulated rank 0] 1024\nEmulated on 1,024 × H100" in capsys.readouterr().out
    with pytest.raises(UsageError, match="leave out --cpu"):
        shell.run_cell_magic("torchrun", "--emulate h100:8 --cpu", cell)


# These read the weights' bits, every rank's checkpoint, or the lengths of sampled rollouts. An
# emulated run has none of those.
NEED_VALUES = ("19_failures", "21_capstone", "24_rl")


@pytest.mark.slow
@pytest.mark.parametrize(
    "lesson",
    [path for path in solved() if path.stem not in NEED_VALUES],
    ids=lambda path: path.stem,
)
def test_a_solved_lessons_last_cell_can_be_emulated(lesson):
    run = shardlab.emulate(LastCell(lesson), cluster="h100:4")
    assert min(run.trace.bytes_sent) > 0 and run.peak_bytes > 10**8  # it took the GPUs' sizes
