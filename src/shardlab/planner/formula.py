"""A layout's time and memory by the lessons' closed formulas, far sooner than by simulation."""

import math
from functools import cache

from shardlab.parallel.partition import even_balance
from shardlab.planner import memory, timing
from shardlab.planner.job import Job
from shardlab.planner.share import Share, StageLayers, merged, stages_of
from shardlab.train.layout import Layout


@cache
def _distinct_ranks(layers: int, pp: int, chunks: int) -> dict[StageLayers, int]:
    """Each different share of the model that a pipeline rank has, and the first rank with it."""
    stages = stages_of(even_balance(layers, pp * chunks))
    first_with: dict[StageLayers, int] = {}
    for rank in range(pp):
        first_with.setdefault(merged(stages[rank::pp]), rank)
    return first_with


def _in_flight(layout: Layout, rank: int) -> float:
    """The most microbatches that a rank holds, given enough. A chunk's counts as 1/v of one."""
    p, v = layout.pp, layout.chunks or 1
    if layout.schedule == "1f1b":
        return p - rank
    if layout.schedule == "zb1p":
        return p
    warmup = 2 * (p - rank - 1) + (v - 1) * p  # interleaved
    return (warmup + 1) / v


def by_formula(job: Job, layout: Layout, to_beat: float, least: float) -> tuple[float, float]:
    """Seconds and bytes, or infinite seconds where the layout does not fit or is too slow.

    `to_beat` and `least` are the best seconds and bytes so far. It stops once it can beat neither.
    """
    p, m, v = layout.pp, layout.microbatches or 1, layout.chunks or 1
    share, ranks = Share(job, layout, m), _distinct_ranks(job.config.layers, p, v)
    most, usable = 0.0, job.cluster.usable_bytes
    for stage, rank in ranks.items():
        most = max(most, memory.at_most(share, stage, min(m, _in_flight(layout, rank))))
        if most > usable and most > least:
            break
    if most > usable:
        return math.inf, most
    seconds, hop = 0.0, timing.boundary(share) if p > 1 else 0
    for stage in reversed(ranks):  # the last rank, which has the head, is most often the slowest
        f, i, w, _ = timing.stage_time(share, stage)
        idle = f + i - w if layout.schedule == "zb1p" else f + i + w  # zb1p's Ws fill the gaps
        bubble = (p - 1) * idle / v
        waits = 2 * hop * (m + p - 1)
        step = m * (f + i + w) + bubble + waits
        if step < to_beat:  # most layouts have lost already, and need no more counting
            step += sum(timing.step_end(share, stage, i + w))
        seconds = max(seconds, step)
        if seconds >= to_beat:
            return math.inf, most
    return seconds, most


def at_least(job: Job, layout: Layout, chunks: int) -> float:
    """Seconds if its stages were equal, it had `chunks`, and nothing were done once a step."""
    p, m = layout.pp, layout.microbatches or 1
    whole_model = StageLayers(job.config.layers, first=True, last=True)
    f, i, w, _ = timing.stage_time(Share(job, layout, m), whole_model)
    return (m + (p - 1) / chunks) * (f + i + w) / p
