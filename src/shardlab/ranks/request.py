"""What a launcher asks the ranks of one node to run, and in which mode."""

from dataclasses import dataclass
from enum import Enum, auto


class Mode(Enum):
    """What a rank sets up before it runs the caller's code."""

    # The rank creates the default process group, and then calls the function.
    LAUNCH = auto()
    LAUNCH_NO_REFEREE = auto()
    # The rank only calls the function, which creates its own process group if it needs one.
    CALL = auto()
    CALL_WITH_REFEREE = auto()
    CALL_WITH_REFEREE_NO_MEMORY = auto()
    CALL_MULTI_NODE = auto()  # the referee sees only one node, so it is off
    # Like LAUNCH and CALL, for untrusted code: the function returns bytes that are never unpickled.
    UNTRUSTED_LAUNCH = auto()
    UNTRUSTED_CALL = auto()
    # The rank runs a user's script under the referee. Harmless faults are warnings, not errors.
    SCRIPT = auto()

    @property
    def creates_group(self) -> bool:
        return self in (Mode.LAUNCH, Mode.LAUNCH_NO_REFEREE, Mode.UNTRUSTED_LAUNCH)

    @property
    def tracks_memory(self) -> bool:
        """Whether the referee measures memory, which slows down every operator."""
        return self in (Mode.LAUNCH, Mode.CALL_WITH_REFEREE, Mode.UNTRUSTED_LAUNCH)

    @property
    def has_referee(self) -> bool:
        return self.tracks_memory or self in (Mode.CALL_WITH_REFEREE_NO_MEMORY, Mode.SCRIPT)

    @property
    def is_untrusted(self) -> bool:
        return self in (Mode.UNTRUSTED_LAUNCH, Mode.UNTRUSTED_CALL)


@dataclass(frozen=True)
class LaunchRequest:
    """One job for the ranks of one node."""

    # A pickled function with its arguments, or a tuple with one of them per rank.
    # In `Mode.SCRIPT` it is the script's command line, as JSON.
    packed: bytes | tuple[bytes, ...]
    ranks: int  # on this node
    backend: str
    mode: Mode = Mode.LAUNCH
