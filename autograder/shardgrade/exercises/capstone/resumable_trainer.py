"""Milestone 4, `ResumableTrainer`: one launch saves and may be killed, and another resumes."""

import os
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardgrade.exercises.capstone.small_jobs import (
    ADAM,
    MeshJob,
    batch_of,
    blame_axes,
    build_trainer,
    expect_shards,
    milestone,
    single_device,
    small_job,
)
from shardgrade.exercises.common import Answer
from shardgrade.exercises.fault_injection import Killer, remove_shared_folder, shared_folder
from shardgrade.expect import Failure, expect
from shardgrade.trial import Trial

SAVED_AT = 2  # the step of the save that is left to finish. The next one is killed.
Files = dict[str, bytes | str | None]  # by path: a file's bytes, a link's target, or a folder


def _files_in(folder: Path) -> Files:
    found: Files = {}
    dist.barrier()
    for path in sorted(folder.rglob("*")) if dist.get_rank() == 0 else ():
        name = str(path.relative_to(folder))
        if path.is_symlink():
            found[name] = os.readlink(path)
        else:
            found[name] = path.read_bytes() if path.is_file() else None
    return found


def _folder_with(files: Files) -> Path:
    """Make a folder that all the ranks share, with rank 0's `files` in it."""
    folder = shared_folder()
    for name, content in files.items() if dist.get_rank() == 0 else ():
        if content is None:
            (folder / name).mkdir()
        elif isinstance(content, str):
            (folder / name).symlink_to(content)
        else:
            (folder / name).write_bytes(content)
    dist.barrier()
    return folder


def save_and_kill(answer: Answer, job: MeshJob, victims: list[int]) -> list[tuple[str, Files]]:
    """Return the folder's files after a complete save, and after each kill in the next save."""
    trainer, folder, killer = build_trainer(answer, job, **ADAM), shared_folder(), Killer()
    for step in range(SAVED_AT):
        trainer.step(*batch_of(job, step))
    killer.run(partial(trainer.save, folder, SAVED_AT), victim=0)
    found = [("", full := _files_in(folder))]
    trainer.step(*batch_of(job, SAVED_AT))
    for victim in victims:
        for point in count():
            remove_shared_folder(folder)
            folder = _folder_with(full)
            if not killer.run(partial(trainer.save, folder, SAVED_AT + 1), victim, point):
                break
            story, files = f"{killer.describe_kill(victim)}.", _files_in(folder)
            if all(files != earlier for _, earlier in found[1:]):
                found.append((story, files))
    remove_shared_folder(folder)
    return found


def resume_twice(answer: Answer, job: MeshJob, saved: list[tuple[str, Files]]) -> list[Any]:
    """From each saved folder: load, step, save, and then load and step again.

    Returns, for each folder, the step that each rank loaded both times, and the final weights.
    """
    found = []
    for story, files in saved:
        folder, starts = _folder_with(files), []
        try:
            for is_first in True, False:
                trainer, steps = build_trainer(answer, job, **ADAM), [0] * dist.get_world_size()
                dist.all_gather_object(steps, int(trainer.load(folder)))
                starts.append(steps)
                trainer.step(*batch_of(job, steps[0]))
                if is_first:
                    trainer.save(folder, steps[0] + 1)
                    dist.barrier()
        except Exception as error:
            when = "afterward" if story else "while resuming"
            error.add_note(f"{story} This error came {when}.".strip())
            raise
        found.append((starts, trainer.pieces))
        remove_shared_folder(folder)
    return found


def with_and_without(answer: Answer, job: MeshJob) -> list[Any]:
    """Return the weights of an uninterrupted run, and of a run that resumed from its save."""
    folder, trainers = shared_folder(), [build_trainer(answer, job, **ADAM) for _ in range(2)]
    for step in range(SAVED_AT):
        trainers[0].step(*batch_of(job, step))
    trainers[0].save(folder, SAVED_AT)
    trainers[1].load(folder)
    for trainer in trainers:
        trainer.step(*batch_of(job, SAVED_AT))
    remove_shared_folder(folder)
    return [trainer.pieces for trainer in trainers]


resumable = milestone("ResumableTrainer", seconds=80)


def _expect_resumed(trial: Trial, job: MeshJob, saved: list, allowed: set[int], case: str) -> None:
    run = trial.launch(resume_twice, job, saved, ranks=job.ranks, case=case, travels=1000)
    truth = single_device(job, SAVED_AT + 3)
    for (story, _), results in zip(saved, zip(*run.results)):
        (first, second), when = results[0][0], f"{case}: {story}".strip()
        wanted = " or ".join(map(str, sorted(allowed)))
        expect(
            len(set(first)) == 1 and first[0] in allowed,
            f"{when} The ranks resume from steps {first}, but all should resume from {wanted}.",
        )
        message = f"{when} After a further save, at step {first[0] + 1}, they resume from {second}."
        expect(set(second) == {first[0] + 1}, message)
        try:
            expect_shards([pieces for _, pieces in results], truth[second[0]][2], "weight")
        except Failure as failure:
            raise Failure(
                f"{when} Two steps after resuming, {failure}\nThe weights, both moments and Adam's "
                "step count must all be restored, from the files of one save only."
            ) from None


def _saved(trial: Trial, job: MeshJob, victims: list[int]) -> list:
    case = f"saving on {job}"
    return trial.launch(save_and_kill, job, victims, ranks=job.ranks, case=case).results[0]


def _resumes(trial: Trial, before: MeshJob, after: MeshJob) -> None:
    saved = _saved(trial, before, [])
    _expect_resumed(trial, after, saved, {SAVED_AT}, f"from {before} to {after}")


@resumable.criterion("starts from an empty folder, and resumes on the same mesh", points=1)
def resumes(trial: Trial) -> None:
    job = small_job(trial, layers=2)
    _expect_resumed(trial, job, [("", {})], {0}, "in an empty folder")
    blame_axes(lambda each: _resumes(trial, each, each), job.on(dp=2, tp=2))


@resumable.criterion("resumes bit for bit in bf16", points=1, after=resumes)
def saves_master_weights(trial: Trial) -> None:
    job = replace(small_job(trial, layers=1), dtype=torch.bfloat16)
    ((unbroken, resumed),) = trial.launch(with_and_without, job, ranks=1, case="bf16").results
    expect(
        all(torch.equal(piece, resumed[name][1]) for name, (_, piece) in unbroken.items()),
        "In bf16, a resumed run differs from an uninterrupted run. Are the master weights saved?",
    )


@resumable.criterion("resumes on another mesh", points=4, after=resumes)
def reshards(trial: Trial) -> None:
    job = small_job(trial, layers=2)
    try:
        _resumes(trial, job.on(dp=2, tp=2), trial.vary(job.on(dp=3), job.on(dp=3), job.on(dp=5)))
        _resumes(trial, job.on(pp=2, tp=2), trial.vary(job.on(tp=3), job.on(tp=3), job.on(tp=4)))
    except Failure as failure:
        for axis, size in ("dp", 3), ("tp", 3), ("pp", 1):
            try:
                _resumes(trial, job.on(**{axis: 2}), job.on(**{axis: size}))
            except Failure as alone:
                raise Failure(f"It goes wrong when {axis} changes.\n{alone}") from None
        raise Failure(f"Each axis can change alone, but not several at once.\n{failure}") from None


@resumable.criterion("resumes after a kill at any point of a save", points=4, after=reshards)
def survives(trial: Trial) -> None:
    job = small_job(trial, layers=1)
    before, after = job.on(dp=3), trial.vary(job.on(tp=2), job.on(tp=2), job.on(dp=2))
    _, *killed = _saved(trial, before, [0, before.ranks - 1])
    expect(killed, "No rank wrote a file during `save`: finish the save before it returns.")
    allowed = {SAVED_AT, SAVED_AT + 1}
    for first in range(0, len(killed), 3):  # a rank has room for only so many trainers' groups
        some = killed[first : first + 3]
        _expect_resumed(trial, after, some, allowed, f"from {before} to {after}")


resumable.safe_on_nccl(points=1, after=resumes)
