"""Record what each rank did, and find hangs and mistakes in its communication.

On a rank, `hooks` and `interception` pass every call and wait to the `recorder`, which streams them
to the launcher. In the launcher, the `referee` matches the calls as they arrive, `nccl` replays
them under NCCL's stricter rules, and `stopwatch` adds up the times. The result is a `Trace`.
"""

from shardlab.trace.record import Call, Span
from shardlab.trace.recorder import live_bytes, span
from shardlab.trace.trace import Trace

__all__ = ["Call", "Span", "Trace", "live_bytes", "span"]
