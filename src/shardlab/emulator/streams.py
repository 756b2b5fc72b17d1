"""The emulated GPU's streams and events. Each use is recorded in the rank's program."""

from itertools import count
from typing import Any

from shardlab.emulator.program_recorder import ProgramRecorder
from shardlab.emulator.tensors import DEVICE
from shardlab.ranks.fake_cuda import Answers, NoOp


def stream_api(recorder: ProgramRecorder) -> Answers:
    """Return the classes and functions of `torch.cuda` that deal with streams."""
    numbers = count(1)

    class Event:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.id: int | None = None

        def record(self, stream: "Stream | None" = None) -> None:
            self.id = recorder.now((stream or current()).number)

        def wait(self, stream: "Stream | None" = None) -> None:
            if self.id is not None:
                recorder.wait_for_event((stream or current()).number, self.id)

        def synchronize(self) -> None:
            if self.id is not None:
                recorder.synchronize(self.id)

        def query(self) -> bool:
            return True

        def elapsed_time(self, end: "Event") -> float:
            return 1.0

    class Stream:
        device = DEVICE

        def __init__(self, *args: Any, number: int | None = None, **kwargs: Any) -> None:
            self.number = next(numbers) if number is None else number
            self._outer: list[int] = []

        def __eq__(self, other: object) -> bool:
            return isinstance(other, Stream) and other.number == self.number

        def __hash__(self) -> int:
            return self.number

        def __enter__(self) -> "Stream":
            self._outer.append(recorder.stream)
            recorder.switch_to(self.number)
            return self

        def __exit__(self, *error: object) -> None:
            recorder.switch_to(self._outer.pop())

        def record_event(self, event: Event | None = None) -> Event:
            event = event or Event()
            event.record(self)
            return event

        def wait_event(self, event: Event) -> None:
            event.wait(self)

        def wait_stream(self, other: "Stream") -> None:
            self.wait_event(other.record_event())

        def synchronize(self) -> None:
            self.record_event().synchronize()

        def is_capturing(self) -> bool:
            return False

    def current(device: object = None) -> Stream:
        return Stream(number=recorder.stream)

    return {
        "Event": Event,
        "Stream": Stream,
        "current_stream": current,
        "default_stream": lambda device=None: Stream(number=0),
        "stream": lambda stream: stream or NoOp(),
        "set_stream": lambda stream: recorder.switch_to(stream.number),
        "synchronize": lambda device=None: recorder.synchronize(),
    }
