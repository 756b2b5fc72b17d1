"""The dispatch mode that runs each operator of an emulated rank, computing only shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardlab.emulator import costs, host, values
from shardlab.emulator.calls import Calls
from shardlab.emulator.plans import Plan, assemble, describe, make_plan, map_tensors, result_device
from shardlab.emulator.program_recorder import ProgramRecorder
from shardlab.emulator.tensors import Allocator, TensorSpec, block_of, is_on_gpu, on_meta
from shardlab.errors import InputError
from shardlab.torch_private import (
    FUSED,
    DispatchMode,
    is_composite,
    operator_kernel,
    operator_name,
    run_cpu_kernel,
    tensors_are_faked,
    use_meta_kernels,
)
from shardlab.trace.operations import tensors_in

Handler = Callable[[Any, Any, Any], Any]  # takes an operator, its args and its kwargs

_MAX_PLANS = 2**16
_COPY = torch.ops.aten.copy_.default
_ALSO_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_WITHOUT_EFFECT = {"record_stream", "_assert_async", "_assert_tensor_metadata"}
_NEEDS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class EmulationMode(DispatchMode):
    def __init__(self, recorder: ProgramRecorder) -> None:
        super().__init__()
        self.recorder, self.allocator = recorder, Allocator(recorder.memory)
        self.tracker = values.ValueTracker(recorder)
        self.calls = Calls(recorder, self.tracker)
        self._handlers: dict[int, Handler] = {}  # by the operators' ids
        self._plans: dict[Any, Plan | None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # let DTensor unwrap itself; we see what it does underneath
        if (types or kwargs) and tensors_are_faked():
            return func(*args, **(kwargs or {}))
        handler = self._handlers.get(id(func))
        if handler is None:
            handler = self._handlers[id(func)] = self._handler_for(func)
        return handler(func, args, kwargs or {})

    def _handler_for(self, operator: Any) -> Handler:
        name = operator_name(operator)
        if operator.namespace == "c10d":
            return self.calls.post
        if operator.namespace in ("_c10d_functional", "_dtensor", "fsdp"):
            return self._decompose
        if operator.namespace == "profiler":
            return lambda operator, args, kwargs: operator(*args, **kwargs)
        if name in _WITHOUT_EFFECT:
            return lambda *_: None
        if name == "is_pinned":  # DDP checks what it has just asked for
            return lambda *_: True
        if name in ("set_", "is_same_size", "is_set_to"):
            return lambda operator, args, kwargs: run_cpu_kernel(operator, *args, **kwargs)
        if name == "_copy_from":  # what `copy_` becomes in a thread that has no mode
            return lambda _, args, __: self._compute(_COPY, (args[1], args[0]), {})
        if name == "resize_":
            return self._resize
        if is_composite(operator) and operator not in FUSED:
            return self._decompose  # only under `inference_mode` do these get this far
        if operator.is_view or name in _ALSO_VIEWS or torch.Tag.inplace_view in operator.tags:
            return _view_handler(operator_kernel(operator))
        if name == "embedding":
            return self._embed
        if name == "index":
            return self._index
        return self._run_data_dependent if _NEEDS_VALUES & set(operator.tags) else self._compute

    def _decompose(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if any(tensor.is_meta for tensor in tensors_in((args, kwargs))):
            return operator(*args, **kwargs)
        with self:
            return run_cpu_kernel(operator, *args, **kwargs)

    def _resize(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if not is_on_gpu(args[0]):
            return operator(*args, **kwargs)
        return self.allocator.resize(*args)

    def _compute(self, operator: Any, args: Any, kwargs: Any) -> Any:
        inputs: list[Tensor] = []
        key: tuple[Any, ...] = id(operator), describe(args, inputs)
        if kwargs:
            if kwargs.get("pin_memory"):
                kwargs = kwargs | {"pin_memory": False}
            key += (*kwargs, describe(list(kwargs.values()), inputs))
        try:
            plan = self._plans[key]
        except KeyError:
            if len(self._plans) > _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(operator, args, kwargs, inputs)
        if plan is None:
            return operator(*args, **kwargs)
        if plan.device_kind == "host":
            return self._on_host(plan, args, kwargs, inputs)
        if plan.device_kind == "meta":
            return assemble(plan.result, inputs, map(on_meta, plan.made))

        for position, size in plan.resized:
            self.allocator.resize(inputs[position], size)
        made = [self.allocator.tensor(*new) for new in plan.made]
        if plan.cost_in_tf32 and costs.uses_tf32(operator):
            self.recorder.kernel(*plan.cost_in_tf32)
        elif plan.cost.launches:
            self.recorder.kernel(*plan.cost)
        if plan.may_have_values:
            self.tracker.propagate(plan, args, kwargs, inputs, made)
        else:
            for position in plan.changed:
                block_of(inputs[position]).values = None
        if type(plan.result) is TensorSpec:
            return made[0]
        return assemble(plan.result, inputs, iter(made))

    def _plan(self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Plan | None:
        """Return None if torch can run it unchanged: on `meta`, or on small CPU tensors."""
        device_kind = result_device(operator, inputs, kwargs.get("device"))
        is_host_alone = device_kind == "host" and not any(map(is_on_gpu, inputs))
        if device_kind == "meta" and not any(map(is_on_gpu, inputs)):
            return None
        if is_host_alone and not host.may_be_large(args, inputs):
            return None
        try:
            plan = make_plan(self.recorder.account, operator, device_kind, args, kwargs)
        except NotImplementedError:
            if is_host_alone:
                return None
            raise InputError(
                f"the emulator cannot tell the shapes that {operator} gives, since torch has no "
                "`meta` kernel for it: register one with torch.library.register_fake"
            ) from None
        if is_host_alone:
            return plan if host.large_outputs(plan, inputs) else None
        if device_kind == "gpu" and costs.lacks_bf16(self.recorder.account, operator, inputs):
            self.recorder.note(costs.NO_BF16)
        plan.may_have_values = device_kind == "gpu" and values.may_have_values(plan, inputs)
        return plan

    def _on_host(self, plan: Plan, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        is_from_gpu = any(is_on_gpu(inputs[position]) for position in plan.read)
        if is_from_gpu and not kwargs.get("non_blocking"):
            self.recorder.synchronize(self.recorder.now())
        if host.is_left_blank(plan, inputs):
            if is_from_gpu:
                self.recorder.note(host.FREE_COPIES)
            is_mask = torch.bool in host.large_outputs(plan, inputs)
            # torch.nn.init redraws until its mask is all false, so a blank mask does no harm.
            if is_mask and not values.is_asked_by("torch.nn.init"):
                self.recorder.note(host.BLANK_MASK)
            return host.blank_result(plan, inputs)
        contents = [
            self.tracker.read(tensor)
            if position in plan.read or tensor.is_cpu
            else host.zeros(TensorSpec.like(tensor))
            for position, tensor in enumerate(inputs)
        ]
        return values.on_cpu(plan.operator, args, kwargs, contents)

    def _embed(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Check for the most common index error: a token ID beyond the embedding matrix."""
        table, tokens = args[:2]
        known = self.tracker.of(tokens) if is_on_gpu(tokens) and tokens.numel() else None
        if known and not known.assumptions:
            for token in map(int, known.view_as(tokens).aminmax()):
                if token not in range(len(table)):
                    raise IndexError(f"token {token} is not in an embedding of {len(table)} rows")
        return self._compute(operator, args, kwargs)

    def _index(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Run `x[index]`. Its shape depends on values only if the index has a boolean mask."""
        source, given = args
        if not is_on_gpu(source):
            return operator(*args)
        indices: list[Tensor | None] = []
        for index in given:
            if index is None or index.dtype != torch.bool:
                indices.append(index)
            else:
                with self:
                    indices += index.nonzero().unbind(1)
        return self._compute(operator, (source, indices), kwargs)

    def _run_data_dependent(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator such as `item` or `nonzero`, which blocks the host."""
        inputs = tensors_in((args, kwargs))
        if not any(map(is_on_gpu, inputs)):
            return operator(*args, **kwargs)
        if kwargs.get("output_size") is not None:
            return self._compute(operator, args, kwargs)
        self.recorder.kernel(self.recorder.account.traffic(sum(tensor.nbytes for tensor in inputs)))
        self.recorder.synchronize(self.recorder.now())

        def to_gpu(content: Tensor) -> Tensor:
            tensor = self.allocator.tensor(*TensorSpec.like(content))
            self.tracker.write(tensor, content, assumptions)
            return tensor

        result = values.on_cpu(operator, args, kwargs, [*map(self.tracker.read, inputs)])
        assumptions = self.tracker.assumptions(inputs)
        if values.FINITE in assumptions and torch.Tag.dynamic_output_shape in operator.tags:
            self.recorder.note(values.SHAPE)
        return map_tensors(to_gpu, result)


def _view_handler(kernel: Callable[..., Any]) -> Handler:
    def view(_: Any, args: Any, kwargs: Any) -> Any:
        if args[0].is_cpu:
            return kernel(*args, **kwargs)
        use_meta_kernels(True)  # a view keeps its base's device and storage, whoever makes it
        try:
            return kernel(*args, **kwargs)
        finally:
            use_meta_kernels(False)

    return view
