"""A clock for timing work on ranks."""

import time

import torch
import torch.distributed as dist


def clock(meet: bool = True) -> float:
    """Wait for all ranks and for this rank's GPU, and then return the time in seconds.

    Every rank must call it. GPU work is asynchronous and ranks run at different speeds, so a plain
    clock would only measure the time to queue the work. With `meet=False` there is no barrier, and
    it waits only for this rank's GPU. Warm up before you time anything: the first calls load
    kernels, allocate memory and connect the ranks.
    """
    if meet and dist.is_initialized():
        dist.barrier()
    wait_for_gpu()
    return time.perf_counter()


def wait_for_gpu() -> None:
    """Block until the GPU has finished its queued work, if this rank uses a GPU."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
