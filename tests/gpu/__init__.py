"""Tests that need a GPU. One is enough, because ranks share it. `make test-cuda` runs them too."""

import shardlab


def on_nccl(fn, *args, ranks=2):
    return shardlab.launch(fn, *args, ranks=ranks, backend="nccl", share_gpu=True, timeout=120)
