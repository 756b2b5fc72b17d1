"""The emulator's own time and memory, and its error on published runs."""

import statistics
import subprocess
import sys
from dataclasses import replace
from functools import partial

import torch

from benchmarks._process import measure
from shardlab.emulator import emulate, training
from shardlab.model import gpt
from shardlab.parallel.precision import DTYPES
from shardlab.planner import published
from shardlab.train import Trainer
from tests.course.test_emulated_cells import LESSONS

LLAMA = "train --model llama3-70b --emulate h100:1024 --seq 8192 --precision bf16 --tp 8 --sp"
LAYOUTS = [
    "--batch 1024 --pp 4 --zero 1 --microbatches 32",
    "--batch 1024 --pp 8 --zero 1 --microbatches 64",
    "--batch 1024 --zero 3 --microbatches 8",
]


def cell_seconds(lesson):
    """With its pictures drawn, in a kernel that has launched ranks but has not emulated yet."""
    script = f"""
import contextlib, io, time, shardlab, shardgrade, shardlab.show.trace
from tests.course.test_emulated_cells import before_the_cell
names, cell = before_the_cell({lesson!r})
shardlab.launch(int, ranks=1)
start = time.perf_counter()
with contextlib.redirect_stdout(io.StringIO()):
    exec(cell, names)
assert [picture.png() for picture in names["pictures"]]
print(time.perf_counter() - start)
"""
    return float(subprocess.check_output([sys.executable, "-c", script]).split()[-1])


def error(run):
    """Of our trainer in a published run's layout. Theirs held less, so memory is no limit here."""

    def stored_scores(q, k, v):
        """Megatron-LM's kernels in 2021, whose softmax also scaled and masked."""
        return torch.native_dropout((q @ k.mT).softmax(-1), 0.1, True)[0] @ v

    def step():
        if job.software.scores != "fused":
            gpt.causal_attention = stored_scores
        options = {"batch": job.batch, "seq": job.seq, "dtype": DTYPES[job.precision], "clip": 1.0}
        trainer = partial(Trainer, job.model, layout, **options)
        training._step(trainer, (job.batch // layout.dp, job.seq), mask_documents=False)

    job, layout = run.job, run.layout
    emulated = emulate(step, cluster=replace(job.cluster, memory=1000), uniform=True, timeout=None)
    return emulated.seconds / run.seconds - 1


def main():
    print("| Measure | Result | Target |\n|---|---:|---:|")
    for flags in LAYOUTS:
        run = measure([sys.executable, "-m", "shardlab", *f"{LLAMA} {flags}".split()])
        assert run.status == 0, run.output
        cost = f"{run.seconds:.0f} s, {run.peak_bytes / 1e9:.1f} GB"
        print(f"| Llama 3 70B on 1,024 H100s, `{flags}` | {cost} | 60 s, 4 GB |", flush=True)
    for lesson in LESSONS:
        print(
            f"| The emulated cell of `{lesson}` | {cell_seconds(lesson):.1f} s | 5 s |", flush=True
        )
    # Megatron-LM's larger runs would take too long to emulate.
    errors = [error(run) for run in published.megatron_2021()[:5]]
    found = f"{statistics.mean(map(abs, errors)):.1%} ({min(errors):+.0%} to {max(errors):+.0%})"
    print(f"| Mean error on Megatron-LM's 5 smallest runs | {found} | 10% |")


if __name__ == "__main__":
    main()
