"""Our trainer beside torch's own schemes, on emulated H100s. Nothing here is measured on a GPU.

`python -m benchmarks.emulated_schemes --gpus 128 --only ZeRO-3` prints only some of the rows.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch

import shardlab
from benchmarks import _torch_peers as peers
from shardlab.model import Config
from shardlab.planner.models import MODELS
from shardlab.trace import span
from shardlab.train import Layout, Trainer

SEQ = 3072
LLAMA_8B = MODELS["llama3-8b"]
# Llama 3.2 3B. Without ZeRO, the 8B model's 16 bytes per parameter do not fit on an H100.
LLAMA_3B = replace(LLAMA_8B, layers=28, width=3072, heads=24, inner=8192, tied=True)


def ours(config, layout, tokens):
    sizes = {"batch": len(tokens) * layout.dp, "seq": tokens.size(1)}
    trainer = Trainer(config, layout, tokens.device, **sizes, dtype=torch.bfloat16, clip=peers.CLIP)
    return partial(trainer.step, tokens, tokens, 1e-4, overlap=True)


def ours_without_zero(config, layout, tokens):
    return ours(config, replace(layout, zero=0), tokens)


class Row(NamedTuple):
    name: str
    peer_name: str
    peer: Callable
    layout: Layout  # dp takes the remaining GPUs
    config: Config = LLAMA_8B
    max_gpus: int = 1024


_PIPELINE = Layout(pp=4, zero=1, microbatches=8)
ROWS = [
    Row("data parallelism", "DDP", peers.ddp, Layout(), LLAMA_3B),
    Row("ZeRO-1", "DDP, `ZeroRedundancyOptimizer`", peers.ddp, Layout(zero=1)),
    Row("ZeRO-2", "FSDP2, no resharding", peers.fsdp2_and_dtensor, Layout(zero=2)),
    Row("ZeRO-3", "FSDP2", peers.fsdp2_and_dtensor, Layout(zero=3)),
    Row("tp 8, ZeRO-3", "DTensor, FSDP2", peers.fsdp2_and_dtensor, Layout(tp=8, zero=3)),
    Row(
        "tp 8, sp, ZeRO-3", "DTensor, FSDP2", peers.fsdp2_and_dtensor, Layout(tp=8, sp=True, zero=3)
    ),
    Row("pp 8", "`pipelining`", peers.pipeline, Layout(pp=8, microbatches=8), max_gpus=8),
    Row("pp 4, ZeRO-1", "`pipelining`, FSDP2", peers.pipeline, _PIPELINE),
    Row("pp 4, ZeRO-1", "our pp 4 without ZeRO", ours_without_zero, _PIPELINE),
]


def train(build, config, layout, seq):
    sequences = layout.microbatches or layout.tp
    tokens = torch.zeros(sequences, seq, dtype=torch.int64, device=shardlab.init())
    step = build(config, layout, tokens)
    # The first step creates Adam's state, and DDP builds its final buckets in the second. The
    # timed step also waits for whatever the step before it left running.
    for _ in range(2 if build is peers.ddp else 1):
        step()
    with span("step"):
        step()


@cache
def emulated(build, config, layout, seq=SEQ):
    """A step's seconds, and its peak bytes on the fullest GPU."""
    options = {"cluster": f"h100:{layout.ranks}", "uniform": True, "timeout": None}
    run = shardlab.emulate(train, build, config, layout, seq, **options)
    return run.seconds, max(run.trace.within("step").peak_memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", choices=(8, 128, 1024))
    parser.add_argument("--only", nargs="+", choices=list(dict.fromkeys(r.name for r in ROWS)))
    args = parser.parse_args()
    print("Emulated on H100s, not measured.\n")
    print(
        "| Ours | Beside | GPUs | Ours, ms | Theirs, ms | Ratio | Ours, GB | Theirs, GB | Ratio |"
    )
    print("|---|---|" + "---:|" * 7)
    for row in ROWS:
        for gpus in args.gpus or (8, 128, 1024):
            if gpus > row.max_gpus or (args.only and row.name not in args.only):
                continue
            layout = replace(row.layout, dp=gpus // row.layout.ranks)
            (time, peak), (peer_time, peer_peak) = (
                emulated(build, row.config, layout) for build in (ours, row.peer)
            )
            print(
                f"| {row.name} | {row.peer_name} | {gpus:,} "
                f"| {1e3 * time:.0f} | {1e3 * peer_time:.0f} | {time / peer_time:.3f} "
                f"| {peak / 1e9:.1f} | {peer_peak / 1e9:.1f} | {peak / peer_peak:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
