"""Add the emulated GPU to torch, and make it look like CUDA to all code outside torch.

torch itself sees the device's real name and no CUDA, since it would go on to call CUDA from C++.
"""

import sys
import time
import warnings
from types import FrameType, ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardlab.emulator import copies, flex, host, kernels, properties
from shardlab.emulator.operators import EmulationMode
from shardlab.emulator.program_recorder import ProgramRecorder
from shardlab.emulator.streams import stream_api
from shardlab.emulator.tensors import DEVICE, NAME, is_on_gpu
from shardlab.ranks import fake_cuda
from shardlab.ranks.fake_cuda import Answers, NoOp
from shardlab.torch_private import TRUNC_NORMAL, add_device, set_flash_test, set_on_builtin
from shardlab.trace import lines
from shardlab.trace.patching import around

UNCOMPILED = "torch.compile is skipped, so the times and the memory are those of eager kernels"
FLASH = (
    "attention is assumed to use the flash kernel, as in the planner. A real GPU cannot use it in "
    "fp32, with a mask, or before Ampere, and would then need more memory"
)
_REAL_DEVICE_TYPE = vars(torch.device)["type"]
# With these, torch chooses a device. It gets all other answers, for when a caller names "cuda".
_HIDDEN_FROM_TORCH = {"is_available", "is_initialized", "device_count", "is_bf16_supported"}
_HIDDEN_FROM_TORCH |= {"get_backend", "is_nccl_available"}


def _sees_cuda(caller: FrameType) -> bool:
    module = lines.module_of(caller)
    is_outside = module.partition(".")[0] not in ("torch", "shardlab")
    return is_outside or lines.is_shown(caller) or module == "shardlab.ranks.timing"


def _gets_answer(caller: FrameType, function: str) -> bool:
    if function == "sleep":  # a library may be waiting for something real, such as a download
        return lines.is_shown(caller)
    return function not in _HIDDEN_FROM_TORCH or _sees_cuda(caller)


def _answers(recorder: ProgramRecorder) -> Answers:
    cluster = recorder.account.cluster
    return {
        **properties.answers(recorder),
        **stream_api(recorder),
        **dict.fromkeys(["manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all"]),
        "device": NoOp,
        "is_initialized": True,
        "_is_in_bad_fork": False,
        "current_device": 0,
        "device_count": min(cluster.per_node, cluster.gpus),
        "get_amp_supported_dtype": [torch.float16, torch.bfloat16],
        "get_rng_state": lambda *_, **__: torch.zeros(16, dtype=torch.uint8, device="cpu"),
        "get_rng_state_all": [],
    }


def install(operators: EmulationMode) -> None:
    recorder = operators.recorder
    # torch still asks the real driver for GPUs. On a machine that has one, the driver fails to
    # start, because this process cannot write files.
    warnings.filterwarnings("ignore", "CUDA initialization: ")
    answers = _answers(recorder)
    _add_device(operators, answers)
    cuda_answers = {}
    for name, answer in answers.items():
        if isinstance(answer, type):  # a class is replaced for every caller
            setattr(torch.cuda, name, answer)
        elif hasattr(torch.cuda, name) and not name.startswith("_"):
            cuda_answers[name] = answer
    tables = {
        torch.cuda: cuda_answers,
        **{
            module: {name: answer for name, answer in cuda_answers.items() if hasattr(module, name)}
            for module in (torch.cuda.memory, torch.cuda.random)
        },
        dist: {"get_backend": dist.Backend.NCCL, "is_nccl_available": True},
        time: {"sleep": recorder.add_host_time},
    }
    fake_cuda.install(DEVICE, tables, _gets_answer, pin=copies.pin)
    copies.install()
    flex.install(operators)
    fake_cuda.keep_generators_on_cpu()
    _redirect_autocast()
    vars(torch.cuda.nvtx).update(range=NoOp, range_push=NoOp, range_pop=NoOp, mark=NoOp)
    _report_tensors_as_cuda()
    _patch_unsupported_features(recorder)


def _add_device(operators: EmulationMode, answers: Answers) -> None:
    """Register the device, with a module that libraries use in place of `torch.cuda`."""
    module = ModuleType(NAME)
    vars(module).update({name: fake_cuda.as_function(answer) for name, answer in answers.items()})

    def run_operator(operator: Any, *args: Any, **kwargs: Any) -> Any:
        """Serve a thread that has no dispatch mode, such as one that fetches batches."""
        return operators.__torch_dispatch__(operator, (), args, kwargs)

    add_device(NAME, module, run_operator)
    kernels.install(run_operator)
    operators.allocator.patch_storages()
    torch.autograd.set_multithreading_enabled(False)  # only one thread may record the program
    vars(torch.accelerator).update(
        current_stream=module.current_stream,
        synchronize=module.synchronize,
        device_count=module.device_count,
        set_device_index=module.set_device,
        device_index=NoOp,
        get_memory_info=module.mem_get_info,
    )
    for name in vars(torch.accelerator.memory).keys() & answers.keys():
        setattr(torch.accelerator, name, getattr(module, name))


def _redirect_autocast() -> None:
    def real_name(asked: Any) -> Any:
        return NAME if asked == "cuda" else asked

    def on_real_name(original: Any, device_type: str = "cuda") -> Any:
        return original(real_name(device_type))

    fake_cuda.change_arguments(torch.autocast, device_type=real_name)
    for name in "is_autocast_enabled", "get_autocast_dtype":
        around(torch, name, hide=False)(on_real_name)


def _report_tensors_as_cuda() -> None:
    def device_type(device: torch.device) -> str:
        kind = _REAL_DEVICE_TYPE.__get__(device)
        if kind not in (NAME, "cuda"):
            return kind
        return "cuda" if _sees_cuda(sys._getframe(1)) else NAME

    def is_cuda(tensor: Tensor) -> bool:
        return is_on_gpu(tensor) and _sees_cuda(sys._getframe(1))

    set_on_builtin(torch.device, "type", property(device_type))
    Tensor.is_cuda = property(is_cuda)  # type: ignore[assignment]


def _patch_unsupported_features(recorder: ProgramRecorder) -> None:
    def has_flash(params: Any, _debug: bool) -> bool:
        is_real = params.attn_mask is None and params.query.element_size() == 2
        if not (is_real and recorder.account.cluster.has_bf16):
            recorder.note(FLASH)
        return True

    def compile_nothing(model: Any = None, **options: Any) -> Any:
        # Attention has the cost of a compiled kernel anyway.
        if not getattr(model, "__module__", "").startswith("torch.nn.attention"):
            recorder.note(UNCOMPILED)
        return model if model is not None else lambda model: model

    @around(torch.amp.GradScaler, "__init__", hide=False)
    def scale_nothing(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("enabled", True):
            recorder.note("GradScaler is off, since no gradient overflows")
        original(scaler, enabled=False)

    @around(torch.nn.init, TRUNC_NORMAL, hide=False)
    def draw_once(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """torch redraws until all values are in range, and an assumed value may never be."""
        if is_on_gpu(tensor) or tensor.numel() > host.MAX_FLOATS:
            return torch.nn.init.normal_(tensor)
        return original(tensor, *args, **kwargs)

    vars(torch).update(compile=compile_nothing)
    set_flash_test(has_flash)
