"""Choose the one cause to report for a failed run, since one failure often leads to others."""

import signal

from shardlab.ranks import error_messages
from shardlab.ranks.listener import Listener
from shardlab.ranks.outcome import ErrorKind, Raised, RankError
from shardlab.trace import diagnosis

_BACKEND_ERROR = "torch.distributed.DistBackendError"


def find_root_cause(listener: Listener, deadlock_note: str) -> RankError:
    """In order of priority: a wrong call, a crash, an exception, a hang, a lost connection."""
    ranks, referee = listener.ranks, listener.referee

    def has_crashed() -> bool:
        return any(rank.is_lost for rank in ranks) or bool(listener.fork_server.exits)

    def own_errors() -> list[Raised]:
        errors = [rank.error for rank in ranks if rank.error]
        return [error for error in errors if not error_messages.is_a_lost_peer(error.text)]

    # A rank that loses its connection to a peer is seldom the cause, so wait for a better one.
    listener.poll_until(
        lambda: own_errors() or has_crashed() or referee.mistake() or referee.hang(), 2
    )
    if mistake := referee.mistake():
        return rank_error(listener, "misuse", mistake)
    if has_crashed():
        return _crash(listener)
    if not own_errors() and (hang := referee.hang()):
        return rank_error(listener, "hang", hang + deadlock_note)
    errors = own_errors() or [rank.error for rank in ranks if rank.error]
    if not errors:
        return rank_error(listener, "crash", "A rank failed.")
    raised = errors[0]
    with_same_error = [rank.number for rank in ranks if rank.error == raised]
    # If two ranks both send, and have not connected yet, NCCL may not hang. It can raise an
    # internal error instead, which does not name the cause.
    if raised.type == _BACKEND_ERROR and (cycle := referee.unsafe_order()):
        text = error_messages.failed_in_a_cycle(cycle, with_same_error, raised.text)
        return rank_error(listener, "hang", text)
    text = error_messages.exception(with_same_error, raised.text, raised.frames)
    if error_messages.is_a_time_out(raised.text):
        text += f"\nThe ranks were here:\n{listener.locate_ranks()}"
    return rank_error(listener, "exception", text, raised)


def _crash(listener: Listener) -> RankError:
    ranks, exits = listener.ranks, listener.fork_server.exits
    listener.poll_until(lambda: exits, 0.5)
    log = listener.read_log()
    lost = [index for index, rank in enumerate(ranks) if rank.is_lost]
    if not lost:
        return rank_error(listener, "launcher", error_messages.never_started(log))
    first = next((index for index in exits if index in lost), lost[0])
    index, code = error_messages.reported_by_torchrun(log) or (first, None)
    if listener.request.mode.creates_group:  # then the rank is a child of the fork server
        code = exits.get(index)
    text = error_messages.crash(ranks[index].number, code)
    # NCCL's watchdog aborts a rank whose call has timed out.
    if code == -signal.SIGABRT and (unmatched := listener.referee.unmatched_calls()):
        text += diagnosis.describe_unmatched(unmatched, len(ranks), with_lines=True)
    return rank_error(listener, "killed" if code == -signal.SIGKILL else "crash", text)


def rank_error(
    listener: Listener, kind: ErrorKind, text: str, raised: Raised | None = None
) -> RankError:
    """Build a `RankError` with the trace so far, and the traceback of a rank that raised."""
    ranks = sorted(listener.ranks, key=lambda rank: rank.error != raised)
    traceback = next((rank.traceback for rank in ranks if rank.traceback), "")
    text = "\n".join(filter(None, [text, listener.referee.stopped]))
    return RankError(text, listener.referee.trace(), traceback, kind=kind, raised=raised)
