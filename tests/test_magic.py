"""`%%torchrun` in a real kernel."""

import re

import nbformat
import pytest

from tests import kernels

CELLS = {
    "set-up": """
%load_ext shardlab
import threading
import torch, torch.distributed as dist, shardlab

class Scale(torch.nn.Module):
    def forward(self, x):
        return factor * x * dist.get_world_size() + late

def broken(x):
    return x / "two"

def untouched():
    raise NotImplementedError("your code here")

def uses_late():
    return late

factor, ranks, lock = torch.tensor(3.0), 2, threading.Lock()
""",
    "values": """%%torchrun --nproc-per-node {ranks} --save-as run
shardlab.init()
late = 1
dist.barrier()
print("hello", uses_late())
Scale()(dist.get_rank()).item()
""",
    "saved": "print(run.results, [len(calls) for calls in run.trace.calls])",
    "script": """%%torchrun --standalone --nproc_per_node=2
import argparse, os, sys
from torch.distributed import destroy_process_group, init_process_group

def main():
    argparse.ArgumentParser().parse_args()
    init_process_group("gloo")
    x = torch.tensor([int(os.environ["LOCAL_RANK"]) + 1])
    other = 1 - dist.get_rank()
    for handle in dist.isend(x, other), dist.irecv(x.clone(), other):
        handle.wait()
    dist.all_reduce(x)
    print("sum", x.item(), "TORCHELASTIC_RUN_ID" in os.environ)
    destroy_process_group()

if __name__ == "__main__":
    sys.exit(main())
""",
    "exception": """%%torchrun --nproc-per-node 2
shardlab.init()
if dist.get_rank() == 1:
    broken(1)
dist.barrier()
""",
    "deadlock": """%%torchrun --nproc-per-node 2
shardlab.init()
dist.send(torch.ones(1), 1 - dist.get_rank())
""",
    "crash": "%%torchrun --nproc-per-node 1 --no-referee\nimport os; os._exit(7)",
    "untouched": "%%torchrun --save-as run\nuntouched()",
    "unsendable": "%%torchrun\nprint(lock)",
    "syntax": "%%torchrun\nx = = 1",
    "flag": "%%torchrun --nproc-per-nod3 2\nprint(1)",
    "stop": """
import os, signal, time
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
time.sleep(60)
""",
    "stop the ranks": """
get_ipython().set_custom_exc((), None)  # as without the extension
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
shardlab.launch(time.sleep, 60, ranks=2)
""",
    "warning": "%%torchrun --nproc-per-node 2\nimport warnings; warnings.warn('mind')",
}


RARE = {"script", "deadlock", "crash", "warning"}  # each starts torchrun, which takes seconds


def outputs_of(names):
    """Run those cells. The others become `pass`, so that every cell keeps its number."""
    cells = [nbformat.v4.new_code_cell(CELLS[name] if name in names else "pass") for name in CELLS]
    notebook = nbformat.v4.new_notebook(cells=cells)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        kernels.execute(notebook, allow_errors=True, timeout=300)
    return {
        name: "".join(out.get("text") or "\n".join(out.traceback) for out in cell.outputs)
        for name, cell in zip(CELLS, notebook.cells)
    }


@pytest.fixture(scope="module")
def shown():
    return outputs_of(CELLS.keys() - RARE)


@pytest.fixture(scope="module")
def rare():
    return outputs_of({"set-up", *RARE})


@pytest.mark.extended
def test_a_cell_sees_the_notebooks_functions_classes_and_values(shown):
    assert sorted(shown["values"].splitlines()) == ["[rank 0] hello 1", "[rank 1] hello 1"]
    assert shown["saved"] == "[1.0, 7.0] [1, 1]\n"


@pytest.mark.extended
def test_an_ordinary_script_runs_under_the_real_torchrun_and_the_referee(rare):
    assert rare["script"].count("sum 3 True") == 2
    assert "Warning: This finished on gloo, but may hang on NCCL" in rare["script"]


def test_a_failure_shows_its_first_cause_once_at_the_learners_line(shown):
    assert shown["exception"].splitlines() == [
        "RankError: Rank 1 raised TypeError: unsupported operand type(s) for /: 'int' and 'str'",
        "  cell 5, line 4    broken(1)",
        '  cell 1, line 10   return x / "two"',
    ]


@pytest.mark.extended
def test_a_deadlock_and_a_crash_are_named(rare):
    assert "Deadlock" in rare["deadlock"] and "cell 6, line 3" in rare["deadlock"]
    assert "Rank 0 crashed: its process was ended with exit code 7" in rare["crash"]


def test_a_cell_that_cannot_run_says_why_in_one_line(shown):
    assert shown["untouched"] == "Finish the exercise untouched first: this cell uses it.\n"
    assert "uses `lock`, which cannot be sent" in shown["unsendable"]
    assert "line 2 is not Python" in shown["syntax"]
    assert "torchrun --help" in shown["flag"]
    assert all(shown[name].count("\n") == 1 for name in ("unsendable", "syntax", "flag"))


def test_stop_prints_one_line(shown):
    assert shown["stop"] == shown["stop the ranks"] == "KeyboardInterrupt: you stopped this cell."


@pytest.mark.extended
def test_a_warning_of_every_rank_is_shown_once(rare):
    assert re.fullmatch(r"\[rank \d\] UserWarning at cell \d+, line 2: mind\n", rare["warning"])
