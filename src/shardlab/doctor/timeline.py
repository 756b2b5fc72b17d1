"""Check that a trace has all the times that a timeline needs. On NCCL they are CUDA events."""

import torch
import torch.distributed as dist

from shardlab.ranks import init
from shardlab.trace import Trace, span


def program() -> None:
    """On two ranks, make one call of each form, since each form is timed differently."""
    x, peer = torch.ones(2**16, device=init()), 1 - dist.get_rank()
    with span("calls"):
        dist.all_reduce(x)
        dist.all_reduce(x, async_op=True).wait()
        dist.send(x, peer) if peer else dist.recv(x, peer)
        incoming = torch.empty_like(x)
        calls = [dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, incoming, peer)]
        for handle in dist.batch_isend_irecv(calls):
            handle.wait()


def find_problem(trace: Trace) -> str:
    """Describe what is missing from the trace of `program`, or return ""."""
    for rank, (calls, spans) in enumerate(zip(trace.calls, trace.spans)):
        if (len(calls), len(spans)) != (5, 1):
            return f"Rank {rank} has {len(calls)} calls and {len(spans)} spans, not 5 and 1."
        for call in calls:
            if call.waited is None or call.end is None:
                return f"Rank {rank}'s {call.kind} has no end."
            times = [spans[0].start, call.start, call.waited, call.end, spans[0].end]
            if times != sorted(times):
                return f"Rank {rank}'s {call.kind} has its times out of order: {times}."
            if call.is_message and call.partner is None:
                return f"Rank {rank}'s {call.kind} has no other end."
    return ""
