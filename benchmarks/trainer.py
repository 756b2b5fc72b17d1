"""The comparison of `shardlab doctor --full`, for long enough to tell a few percent from noise."""

from functools import partial

import torch

import shardlab
from benchmarks._paired import paired
from shardlab.doctor import speed
from shardlab.model import text_batch


def compare():
    device = shardlab.init()
    batch, seq, _ = speed.sizes(on_gpu=False)
    data = text_batch(0, batch, seq, device=device)
    steps = [partial(step, *data) for step in speed.contenders(device, torch.float32)]
    for step in steps * 2:
        step()
    return paired(*steps, within=0.015, seconds=200)


def main():
    run = shardlab.launch(compare, ranks=1, backend="gloo", referee=False, timeout=None)
    print("| Ours, ms | A plain loop, ms | Ratio | Pairs |\n|---:|---:|---:|---:|")
    print(f"| {run.results[0]} |")


if __name__ == "__main__":
    main()
