"""Pipeline stages that sleep for a given time, but send real messages and compute real gradients.

With fewer cores than ranks, computing stages take turns on the processor, and their timeline does
not look like a pipeline. Sleeping stages need no core.
"""

import time

import torch
import torch.distributed as dist
from torch import nn

from shardlab.parallel.pipeline import Pipeline
from shardlab.ranks import init
from shardlab.schedule import Action, Costs, Schedule
from shardlab.trace import span

WIDTH = 8


def paced_step(schedule: Schedule, costs: Costs) -> float:
    """Run one step of `schedule`, in a span named "step". Pass this function to `launch`.

    Each stage is a small linear layer, and each action sleeps for the rest of its cost in seconds.
    Returns the seconds from the start of the step until this rank has finished it.
    """
    table, due = costs.table(schedule.stages), 0.0
    device, held = init(), schedule.placement[dist.get_rank()]
    stages = {stage: nn.Linear(WIDTH, WIDTH, device=device) for stage in held}
    pipeline = Pipeline(schedule, stages, costs=costs)
    batch = torch.ones(schedule.microbatches, WIDTH, device=device)

    def wait_for_device() -> None:
        if device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def start_clock(action: Action) -> None:
        nonlocal due
        wait_for_device()  # on a GPU, the host would start to sleep before the input had come
        due = time.perf_counter() + table[action.kind][action.stage]

    def sleep_the_rest(_action: Action) -> None:
        time.sleep(max(0, due - time.perf_counter()))

    pipeline.connect(device)
    nn.Linear(WIDTH, WIDTH, device=device)(batch).backward(batch)  # autograd's first use is slow
    dist.barrier()
    start = time.perf_counter()
    with span("step"):
        pipeline.step(
            batch,
            batch,
            lambda output, _: output.sum(),
            tokens=1,
            boundary=[WIDTH],
            before=start_clock,
            after=sleep_the_rest,
            sum_copies=False,
        )
    wait_for_device()
    seconds = time.perf_counter() - start
    dist.barrier()  # a rank that exits early would take the processor from the others
    return seconds
