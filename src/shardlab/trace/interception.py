"""Intercept torch's communication operators, whether Python or C++ calls them."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from shardlab.torch_private import in_backward, intercept, operator_name, operators_of
from shardlab.trace import operations, patching
from shardlab.trace.operations import Operation
from shardlab.trace.rank_state import PendingCall
from shardlab.trace.recorder import Recorder

# Where memory is not measured, buffers are guarded for only so many calls from each line.
CHECKS_PER_SITE = 20

_get_future = dist.Work.get_future  # torch's own, which `hooks` replaces
# Listed at import time, so that forked ranks do not repeat the work.
_CALLS = [op for op in operators_of("c10d") if operator_name(op) in operations.OPERATORS]
_FUNCTIONAL_CALLS = operators_of("_c10d_functional")
Kernel = Callable[..., Any]


def install(recorder: Recorder) -> None:
    interceptor = _Interceptor(recorder)
    communicate = patching.hidden(interceptor.communicate)
    for operator in _CALLS:
        intercept(operator, communicate)
    for operator in _FUNCTIONAL_CALLS:
        if operator_name(operator) == "wait_tensor":
            intercept(operator, patching.hidden(interceptor.wait_for_tensor))
        elif not operator_name(operator).startswith("_"):
            intercept(operator, patching.hidden(interceptor.communicate_functional))


class _Interceptor:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._functional: dict[int, list[PendingCall]] = {}  # by the storage for `wait_tensor`

    def communicate(self, operator: Any, run: Kernel, args: Any, kwargs: Any) -> Any:
        recorder, operation = self.recorder, operations.read(operator, args)
        if operation is None:
            return run(*args, **kwargs)
        on_nccl = "on_nccl" in operation.fields
        call = recorder.post(operation.fields, operation.device if on_nccl else None)
        if call.kind == "monitored_barrier":  # it has no handle, and blocks until all ranks arrive
            with recorder.waiting([call]):
                return run(*args, **kwargs)
        call.reads, call.writes = operation.reads, operation.writes
        call.is_async, is_message = operation.is_async, call.kind in ("send", "recv")
        self._check_call(call, operation)
        if on_nccl:
            recorder.enter_nccl(call)
        is_measured = recorder.options.memory and operation.device.type == "cpu"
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
        if call.is_async and not (on_nccl or is_message) and recorder.options.warnings_on:
            _note_when_finished(call)
        if recorder.thread.collecting is not None:
            recorder.thread.collecting.append(call)
        elif on_nccl and not call.is_async:
            recorder.ran_in_line([call])
        elif not is_message:
            recorder.wait_as_torch_does(call)
        return result

    def _check_call(self, call: PendingCall, operation: Operation) -> None:
        """Report faults in the call's own arguments, and claim its buffers."""
        recorder, fields, site = self.recorder, operation.fields, call.site
        is_message = call.kind in ("send", "recv")
        if "reduce" in call.kind and (fields["numel"] > 1 or in_backward()):
            recorder.reductions += 1
        is_gather = call.kind in ("all_gather", "all_to_all")
        if is_gather and call.is_user_call and recorder.options.warnings_on:
            recorder.gathers.track(call, fields["members"].index(dist.get_rank()))
        if call.gpu is not None:
            return  # NCCL refuses what it cannot send, and streams may order a buffer's uses
        if is_message and fields["peer"] == dist.get_rank():
            recorder.fault("self", call.index)
        for tensor in operation.used_as_is:
            if not (tensor.is_contiguous() if is_message else operations.is_one_block(tensor)):
                is_packed = call.kind == "all_gather" and any(tensor is t for t in call.reads)
                is_wrong = is_message or (operations.has_gaps(tensor) and not is_packed)
                recorder.fault("strided" if is_wrong else "permuted", call.index)
        if not call.is_user_call:
            return  # a library may know of an order that we cannot see
        if recorder.buffers.claims:
            for tensors, writing in (call.reads, False), (call.writes, True):
                for tensor in tensors:
                    recorder.buffers.check(tensor, writing)
        if site and recorder.thread.from_python and call.is_async:
            site.inspections += 1
            if recorder.options.memory or site.inspections <= CHECKS_PER_SITE:
                recorder.buffers.claim(call.index, call.reads, written=False)
                recorder.buffers.claim(call.index, call.writes, written=True)

    def communicate_functional(self, operator: Any, run: Kernel, args: Any, kwargs: Any) -> Any:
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
            self._functional[id(out.untyped_storage())] = calls
        return result

    def wait_for_tensor(self, operator: Any, run: Kernel, args: Any, kwargs: Any) -> Any:
        calls = self._functional.pop(id(args[0].untyped_storage()), [])
        with self.recorder.waiting([call for call in calls if not call.done]):
            return run(*args, **kwargs)


def _note_when_finished(call: PendingCall) -> None:
    def note(_: object) -> None:
        call.finished = time.monotonic()

    with suppress(RuntimeError):  # some of gloo's collectives have no future
        _get_future(dist.Work.unbox(call.work)).add_done_callback(note)
