"""Watch the ranks of one run until all have returned, or until the run has failed."""

import time

from shardlab.ranks import error_messages
from shardlab.ranks.connection import FLUSH_DELAY
from shardlab.ranks.deadlock import DeadlockDetector
from shardlab.ranks.limits import Limit, ResourceLimit
from shardlab.ranks.listener import Listener
from shardlab.ranks.outcome import RankError, Run
from shardlab.ranks.root_cause import find_root_cause, rank_error

SETTLE_SECONDS = 0.25  # for the other ranks to reach the same failure, which gives a fuller report
BATCH_SECONDS = 0.04  # waking up for every event would take a core from the ranks


def supervise(listener: Listener, limit: Limit) -> Run:
    """Return the run, with each result still pickled. Raise `RankError` if it fails."""
    deadlock = DeadlockDetector(listener)
    while not (_has_failed(listener) or deadlock.is_deadlocked()):
        if all(rank.result is not None for rank in listener.ranks):
            _drain(listener)
            return _finished_run(listener)
        if exceeded := limit():
            raise _limit_error(listener, exceeded)
        if listener.is_streaming:
            time.sleep(BATCH_SECONDS)
        listener.is_streaming = False
        listener.poll(0.05)
    listener.poll_until(lambda: _all_ended_or_blocked(listener), SETTLE_SECONDS)
    listener.poll_until(lambda: False, 1.5 * FLUSH_DELAY)  # the trace needs the buffered events
    _drain(listener)
    raise find_root_cause(listener, deadlock.note)


def let_ranks_exit(listener: Listener, seconds: float) -> None:
    """Tell the ranks to exit as a script would, and wait up to `seconds` for torchrun to end."""
    listener.broadcast("exit")
    listener.poll_until(lambda: listener.fork_server.exits, seconds)


def _drain(listener: Listener) -> None:
    listener.poll_until(lambda: not listener.poll(0), SETTLE_SECONDS)


def _has_failed(listener: Listener) -> bool:
    failed = any(rank.error or rank.is_lost for rank in listener.ranks)
    referee, exits = listener.referee, listener.fork_server.exits
    return bool(referee.mistake() or failed or exits or referee.abandoned_call())


def _all_ended_or_blocked(listener: Listener) -> bool:
    listener.referee.advance()
    waits_for = listener.referee.matching.waits_for
    return all(rank.has_ended or waits_for(index) for index, rank in enumerate(listener.ranks))


def _finished_run(listener: Listener) -> Run:
    referee = listener.referee
    warnings = referee.warnings()
    if referee.trace_is_cut and referee.strict:  # `shardlab run` says so when it writes the trace
        warnings.append(error_messages.trace_is_cut())
    results, times = [rank.result for rank in listener.ranks], referee.stopwatch.times()
    return Run(results, referee.trace(), warnings, referee.stopped, referee.trace_is_cut, times)


def _limit_error(listener: Listener, limit: str | ResourceLimit) -> RankError:
    places = listener.locate_ranks()
    if isinstance(limit, ResourceLimit):
        return rank_error(listener, "resource limit", error_messages.overrun(limit.name, places))
    # A warning may explain a hang that the referee cannot see. For example, two threads can reach
    # the backend in another order than they reported. `shardlab run` has printed them already.
    referee = listener.referee
    warnings = [f"Warning: {text}" for text in referee.warning_log.found.values() if referee.strict]
    text = "\n".join([error_messages.overrun(limit, places), *warnings])
    return rank_error(listener, "time limit", text)
