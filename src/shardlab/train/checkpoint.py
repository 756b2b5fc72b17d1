"""Checkpoints that can be loaded under any layout.

Each rank tells `torch.distributed.checkpoint` which shards it holds, by their global offsets in the
unsharded tensors. Saving writes each shard once. Loading reads the saved shards that overlap those
that the rank now holds. We write to a temporary directory and then rename it, so a checkpoint that
exists is complete.
"""

import copyreg
import json
import os
import shutil
import sys
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from traceback import FrameSummary
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shardlab.errors import InputError
from shardlab.model import Config, Weights
from shardlab.parallel.precision import LossScale
from shardlab.parallel.shards import cuts
from shardlab.train.trainer import Trainer

FORMAT = 1
# What each optimizer keeps for a parameter: torch's name for it, and the prefix of its key.
_ADAM = {"exp_avg": "adam.exp_avg", "exp_avg_sq": "adam.exp_avg_sq"}
_MUON = {"momentum_buffer": "muon.momentum"}

if sys.version_info >= (3, 13):
    # When a rank cannot read or write, torch pickles its traceback for the other ranks. From Python
    # 3.13, a frame holds a code object. torch 2.11 fails to pickle that, which hides the cause.
    copyreg.pickle(FrameSummary, lambda f: (FrameSummary, (f.filename, f.lineno, f.name)))


@dataclass(frozen=True)
class Progress:
    """A run's progress: its `step`, and its position in the data (`place`)."""

    step: int = 0
    place: int = 0  # sequences read so far


@dataclass(frozen=True)
class _Shard:
    """A part of the tensor `key`, whose unsharded shape is `full_shape`."""

    key: str
    tensor: Tensor
    chunk: dcp.ChunkStorageMetadata
    full_shape: torch.Size

    @property
    def index(self) -> MetadataIndex:
        return MetadataIndex(self.key, self.chunk.offsets)


def _offsets(master: Tensor) -> list[tuple[slice, list[int]]]:
    """Slices of a shard's rows, each with its global offset. Only a fused layer has several."""
    runs = [(0, len(master), [0] * master.ndim)]  # the first row, the end, and the offset
    for cut in reversed(cuts(master)):
        found, stored = [], 0
        for indices in cut.ranges:
            for first, end, offset in runs:
                at, moved = offset[cut.dim], list(offset)
                moved[cut.dim] = indices.start + max(at - stored, 0)
                if cut.dim == 0:
                    start = first + max(stored - at, 0)
                    first, end = start, min(end, first + stored + len(indices) - at)
                found += [(first, end, moved)] * (first < end)
            stored += len(indices)
        runs = found
    return [(slice(first, end), offset) for first, end, offset in runs]


def _local_shards(trainer: Trainer) -> list[_Shard]:
    shards = []
    for name, master in trainer.optimizer.masters.items():
        name, state = trainer.canonical[name], trainer.optimizer.optimizer.state[master]
        moments = _MUON if name in trainer.muon_matrices else _ADAM
        tensors = {name: master.detach()}
        tensors |= {f"{prefix}.{name}": state[moment] for moment, prefix in moments.items()}
        for rows, offset in _offsets(master) if master.numel() else ():
            chunk = dcp.ChunkStorageMetadata(torch.Size(offset), master[rows].shape)
            full_shape = torch.Size(trainer.shapes[name])
            for key, tensor in tensors.items():
                shards.append(_Shard(key, tensor[rows], chunk, full_shape))
    return shards


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, shards: list[_Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self.shards = {shard.index: shard for shard in shards}  # the base class drops replicas

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, shard in self.shards.items():
            properties = TensorProperties(shard.tensor.dtype)
            data = TensorWriteData(shard.chunk, properties, shard.full_shape)
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.shards[index].tensor


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, shards: list[_Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self.shards = {shard.index: shard for shard in shards}

    def create_local_plan(self) -> dcp.LoadPlan:
        saved: Any = self.metadata.state_dict_metadata  # type: ignore[union-attr]
        items = []
        for shard in self.shards.values():
            items += create_read_items_for_chunk_list(shard.key, saved[shard.key], [shard.chunk])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.shards[index].tensor


def on_first_rank(action: Callable[[], object], device: torch.device) -> None:
    """Call `action` on rank 0. If it fails, every rank raises the same error."""
    failure = [""]
    if dist.get_rank() == 0:
        try:
            action()
        except InputError as error:
            failure = [str(error)]
        except OSError as error:
            failure = [f"could not write the run's files ({error}): fix that, then use --resume"]
    failed = torch.tensor(len(failure[0]), device=device)
    dist.broadcast(failed, 0)
    if failed:
        dist.broadcast_object_list(failure, 0)
        raise InputError(failure[0])


def _complete(folder: Path) -> dict[int, Path]:
    """The checkpoints in `folder`, by step."""
    named = {path.name.removeprefix("step-"): path for path in folder.glob("step-*")}
    return {int(step): path for step, path in named.items() if step.isdecimal()}


def latest(folder: Path) -> Path | None:
    """The newest complete checkpoint in `folder`."""
    found = _complete(folder)
    return found[max(found)] if found else None


def describe(path: Path) -> tuple[Config, Progress, LossScale | None]:
    """Read a checkpoint's metadata, and check that its files have their full sizes."""
    try:
        metadata = _metadata(path)
        if metadata["format"] != FORMAT:
            raise InputError(
                f"{path} has format {metadata['format']} and this shardlab reads {FORMAT}: use the "
                "version that wrote it"
            )
        for name, size in metadata["files"].items():
            if (path / name).stat().st_size != size:
                raise OSError(f"{name} is not its {size} bytes long")
        scale = metadata["loss_scale"] and LossScale(**metadata["loss_scale"])
        return Config(**metadata["config"]), Progress(**metadata["progress"]), scale
    except (OSError, UnicodeError, json.JSONDecodeError, LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}): restore it from a copy") from error


def _shapes(path: Path, config: Config) -> dict[str, tuple[int, ...]]:
    """The parameters' shapes. A checkpoint that does not list them holds a `GPT`."""
    listed = _metadata(path).get("shapes")
    return {name: tuple(shape) for name, shape in listed.items()} if listed else config.shapes()


def _metadata(path: Path) -> dict[str, Any]:
    return json.loads((path / "checkpoint.json").read_text())


def save(trainer: Trainer, progress: Progress, folder: Path) -> Path:
    """Write a checkpoint into `folder`, and return its path. Every rank must call this.

    The previous checkpoint is deleted only when the new one is on the disk.
    """
    path, partial = folder / f"step-{progress.step:06d}", folder / "partial"

    def clear() -> None:
        shutil.rmtree(partial, ignore_errors=True)

    def commit() -> None:
        metadata = {
            "format": FORMAT,
            "config": asdict(trainer.config),
            "shapes": trainer.shapes,
            "optimizer": trainer.optimizer_name,
            "progress": asdict(progress),
            "loss_scale": trainer.scale and asdict(trainer.scale),
            "files": {file.name: file.stat().st_size for file in partial.iterdir()},
        }
        write_atomically(partial / "checkpoint.json", json.dumps(metadata, indent=2))
        partial.rename(path)
        _sync(folder)
        for step, older in _complete(folder).items():
            if step < progress.step:
                shutil.rmtree(older)

    def give_up(cause: BaseException) -> None:
        # torch.save reports a failed write as a RuntimeError about file positions.
        full = shutil.disk_usage(folder.parent).free < 2**20
        clear()
        kept = f"{kept.name} is intact" if (kept := latest(folder)) else "there is no earlier one"
        reason = "the disk is full" if full else str(cause).partition("\n")[0]
        raise InputError(
            f"could not save step {progress.step} in {folder} ({reason}); {kept}: make room, then "
            "use --resume"
        )

    on_first_rank(clear, trainer.device)
    try:
        dcp.save({}, checkpoint_id=partial, planner=_SavePlanner(_local_shards(trainer)))
    except dcp.CheckpointException as error:  # raised on every rank, with each one's failure
        cause = next(iter(error.failures.values()))[0]
        on_first_rank(lambda: give_up(cause), trainer.device)
    on_first_rank(commit, trainer.device)
    return path


def load(trainer: Trainer, path: Path) -> Progress:
    """Load a checkpoint that any layout and precision wrote. Every rank must call this."""
    config, progress, scale = describe(path)
    if config != trainer.config or _shapes(path, config) != trainer.shapes:
        raise InputError(f"{path} holds another model: resume with the one that it was trained as")
    optimizer = _metadata(path).get("optimizer", "adamw")  # AdamW, unless the checkpoint names one
    if optimizer != trainer.optimizer_name:
        raise InputError(
            f"{path} holds the state of {optimizer}, which {trainer.optimizer_name} cannot use: "
            f"resume with --optimizer {optimizer}"
        )
    for name, master in trainer.optimizer.masters.items():
        if name in trainer.muon_matrices:
            continue  # Muon has its momentum from the start; Adam makes its moments in a step
        state = {moment: torch.zeros_like(master) for moment in _ADAM}
        state["step"] = torch.tensor(progress.step, dtype=torch.float32, device=master.device)
        trainer.optimizer.optimizer.state[master] = state
    shards = _local_shards(trainer)
    planner = _LoadPlanner(shards)
    _read(path, {}, planner=planner)
    for shard in shards:  # a rank may hold a tied weight twice
        shard.tensor.copy_(planner.shards[shard.index].tensor)
    trainer.publish()
    if trainer.scale and scale:
        trainer.scale = scale
    return progress


def read_weights(path: Path) -> Weights:
    """Read a checkpoint's full weights in one process, with no process group."""
    config = describe(path)[0]
    state = {n: torch.empty(shape, device="cpu") for n, shape in _shapes(path, config).items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        _read(path, state, no_dist=True)
    return lambda name: state[name if name in state else config.canonical(name)]


def _read(path: Path, state: dict[str, Tensor], **options: Any) -> None:
    try:
        dcp.load(state, checkpoint_id=path, **options)
    except dcp.CheckpointException as error:
        raise InputError(f"{path} is damaged and cannot be read: restore it from a copy") from error


def write_atomically(path: Path, text: str) -> None:
    """Replace a file so that a kill at any moment leaves the old text or the new."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text)
    _sync(partial)
    partial.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
