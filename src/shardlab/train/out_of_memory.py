"""One-line errors for a job that does not fit in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from shardlab.errors import InputError
from shardlab.train.trainer import Trainer

_ADVICE = "lower --batch or --seq, or use more --microbatches or --recompute"


class OutOfMemory(InputError):
    """Unlike other bad input, this may be raised on only one rank."""


def require_enough_memory(trainer: Trainer) -> None:
    """Raise `OutOfMemory` if even a lower bound on the activations does not fit.

    Without this check, Linux would grant the memory and later kill the process.
    """
    config, layout, schedule = trainer.config, trainer.layout, trainer.pipeline.schedule
    tokens = trainer.batch // layout.dp // schedule.microbatches * trainer.seq // layout.cp
    stages: Any = trainer.pipeline.stages
    blocks = sum(len(stage.blocks) for stage in stages.values())
    saved = config.width if layout.recompute else 4 * config.width + 2 * config.mlp_width
    logits = 2 * config.vocab if schedule.stages - 1 in stages else 0
    needed = tokens * (blocks * saved + logits) * trainer.dtype.itemsize / layout.tp
    if trainer.device.type == "cuda":
        available = torch.cuda.get_device_properties(trainer.device).total_memory
    else:
        available = psutil.virtual_memory().total
    if needed > available:
        raise OutOfMemory(
            f"a microbatch of {tokens:,} tokens needs over {needed / 2**30:,.0f} GiB on a rank, "
            f"and there are {available / 2**30:.0f}: {_ADVICE}"
        )


@contextmanager
def out_of_memory_in_one_line(advice: str = _ADVICE) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # The CPU's allocator raises a plain RuntimeError, so we must check its text.
        on_cpu = isinstance(error, MemoryError) or "can't allocate" in str(error)
        if on_cpu or isinstance(error, torch.OutOfMemoryError):
            raise OutOfMemory(f"a rank ran out of memory: {advice}") from error
        raise
