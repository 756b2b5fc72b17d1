"""Standing between torch's communication operators and their backends, whoever calls them."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from shardlab.torch_private import in_backward, intercept, operator_name, operators_of
from shardlab.trace import discreet, operations
from shardlab.trace.operations import Operation
from shardlab.trace.recorder import Posted, Recorder

# Where memory is not measured, buffers are guarded for only so many calls from each line.
INSPECTIONS = 20

_get_future = dist.Work.get_future  # torch's own, which `hooks` replaces
# Listed on import, which forked ranks have behind them.
_CALLS = [op for op in operators_of("c10d") if operator_name(op) in operations.OPERATORS]
_LAZY_CALLS = operators_of("_c10d_functional")
Run = Callable[..., Any]


def install(recorder: Recorder) -> None:
    interceptor = _Interceptor(recorder)
    communicate = discreet.hidden(interceptor.communicate)
    for operator in _CALLS:
        intercept(operator, communicate)
    for operator in _LAZY_CALLS:
        if operator_name(operator) == "wait_tensor":
            intercept(operator, discreet.hidden(interceptor.wait_for_tensor))
        elif not operator_name(operator).startswith("_"):
            intercept(operator, discreet.hidden(interceptor.communicate_lazily))


class _Interceptor:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._lazy: dict[int, list[Posted]] = {}  # by the storage that `wait_tensor` will get

    def communicate(self, operator: Any, run: Run, args: Any, kwargs: Any) -> Any:
        recorder, operation = self.recorder, operations.read(operator, args)
        if operation is None:
            return run(*args, **kwargs)
        on_nccl = "on_nccl" in operation.fields
        call = recorder.post(operation.fields, operation.device if on_nccl else None)
        if call.kind == "monitored_barrier":  # it has no handle, and returns when all have come
            with recorder.waiting([call]):
                return run(*args, **kwargs)
        call.reads, call.writes = operation.reads, operation.writes
        call.is_async, is_message = operation.is_async, call.kind in ("send", "recv")
        self._examine(call, operation)
        if on_nccl:
            recorder.enter_nccl(call)
        is_measured = recorder.duties.memory and operation.device.type == "cpu"
        # DDP, which calls from C++ and collects nothing, reads its results from the handle.
        has_own_tensors = recorder.thread.from_python or recorder.thread.collecting is not None
        if is_measured and has_own_tensors and not is_message:
            args = *operations.borrow(args[:2]), *args[2:]  # the first two hold its tensors
        try:
            result = run(*args, **kwargs)
        except Exception:
            recorder.release(call)
            raise
        finally:
            recorder.leave_nccl()
        call.work = result[-1] if isinstance(result, tuple) else result
        if call.is_async and not (on_nccl or is_message) and recorder.duties.advice:
            _note_when_finished(call)
        if recorder.thread.collecting is not None:
            recorder.thread.collecting.append(call)
        elif on_nccl and not call.is_async:
            recorder.ran_in_line([call])
        elif not is_message:
            recorder.wait_as_torch_does(call)
        return result

    def _examine(self, call: Posted, operation: Operation) -> None:
        """Report what is wrong with the call in itself, and claim its buffers."""
        recorder, fields, site = self.recorder, operation.fields, call.site
        is_message = call.kind in ("send", "recv")
        if "reduce" in call.kind and (fields["numel"] > 1 or in_backward()):
            recorder.reductions += 1
        if call.kind in ("all_gather", "all_to_all") and call.is_users and recorder.duties.advice:
            recorder.gathers.see(call, fields["members"].index(dist.get_rank()))
        if call.gpu is not None:
            return  # NCCL refuses what it cannot send, and streams may order a buffer's uses
        if is_message and fields["peer"] == dist.get_rank():
            recorder.fault("self", call.index)
        for tensor in operation.used_as_is:
            if not (tensor.is_contiguous() if is_message else operations.is_one_block(tensor)):
                is_packed = call.kind == "all_gather" and any(tensor is t for t in call.reads)
                is_wrong = is_message or (operations.has_gaps(tensor) and not is_packed)
                recorder.fault("strided" if is_wrong else "permuted", call.index)
        if not call.is_users:
            return  # a library may know of an order that we cannot see
        if recorder.buffers.claims:
            for tensors, writing in (call.reads, False), (call.writes, True):
                for tensor in tensors:
                    recorder.guard(tensor, writing)
        if site and recorder.thread.from_python and call.is_async:
            site.inspections += 1
            if recorder.duties.memory or site.inspections <= INSPECTIONS:
                recorder.buffers.claim(call.index, call.reads, written=False)
                recorder.buffers.claim(call.index, call.writes, written=True)

    def communicate_lazily(self, operator: Any, run: Run, args: Any, kwargs: Any) -> Any:
        """DTensor's collectives return a tensor, and `wait_tensor` on it stands for `wait()`."""
        thread = self.recorder.thread
        if thread.collecting is not None:
            return run(*args, **kwargs)
        calls = thread.collecting = []
        try:
            result = run(*args, **kwargs)
        finally:
            thread.collecting = None
        for out in operations.tensors_in(result):
            self._lazy[id(out.untyped_storage())] = calls
        return result

    def wait_for_tensor(self, operator: Any, run: Run, args: Any, kwargs: Any) -> Any:
        calls = self._lazy.pop(id(args[0].untyped_storage()), [])
        with self.recorder.waiting([call for call in calls if not call.done]):
            return run(*args, **kwargs)


def _note_when_finished(call: Posted) -> None:
    def note(_: object) -> None:
        call.finished = time.monotonic()

    with suppress(RuntimeError):  # some of gloo's collectives have no future
        _get_future(dist.Work.unbox(call.work)).add_done_callback(note)
