"""What each rank of `shardlab train` runs."""

import json
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist

from shardlab.data.corpus import Corpus
from shardlab.hardware import peak_flops
from shardlab.model import huggingface, seeded
from shardlab.parallel.precision import DTYPES, lacks_hardware_support
from shardlab.ranks.devices import shares_a_gpu
from shardlab.trace import span
from shardlab.train import checkpoint
from shardlab.train.checkpoint import Progress, on_first_rank
from shardlab.train.job import TrainingJob
from shardlab.train.out_of_memory import out_of_memory_in_one_line, require_enough_memory
from shardlab.train.stopping import StopSignal, catching_signals
from shardlab.train.trainer import Trainer


@dataclass(frozen=True)
class Summary:
    """Speed and memory since the run began or resumed. Speed omits the first step, a warm-up."""

    device: str
    tokens_per_second: float | None
    mfu: float | None  # counts only unmasked attention scores; None if the peak is unknown
    state_bytes: list[int]  # for each rank: weights, masters and moments
    peak_bytes: list[int]  # for each rank: of tensors on a GPU, of the whole process on a CPU
    shared: bool = False  # ranks took turns on a GPU
    stopped_by: int = 0  # the signal, if one ended the run early


class _Log:
    """Rank 0's lines of metrics.jsonl.

    A failure to write is kept until `check`. Telling the other ranks of it takes a collective and
    a wait for the GPU, which is too slow for every step.
    """

    CHECKED_EVERY = 20  # steps, and before each checkpoint

    def __init__(self, path: Path, report: Callable[[dict], object]) -> None:
        self.path, self.report = path, report
        self.failure: OSError | None = None

    def write(self, row: dict) -> None:
        if self.failure:
            return
        try:
            with self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")
            self.report(row)
        except OSError as error:
            self.failure = error

    def check(self) -> None:
        if self.failure:
            raise self.failure


def train(
    job: TrainingJob, device: torch.device, report: Callable[[dict], object] = print
) -> Summary:
    """Run the job. Every rank must call this. On rank 0, `report` gets each step's metrics."""
    with out_of_memory_in_one_line("use more --pp, --tp or --zero, so that a rank holds less"):
        trainer = _build_trainer(job, device)
    require_enough_memory(trainer)
    stop = StopSignal(device, job.stop_file)
    with out_of_memory_in_one_line(), catching_signals(stop.record):
        return _run_steps(job, trainer, report, stop)


def _build_trainer(job: TrainingJob, device: torch.device) -> Trainer:
    settings, config, folder = job.settings, job.config, job.pretrained
    return Trainer(
        config,
        job.layout,
        device,
        batch=settings.batch,
        seq=settings.seq,
        weights=huggingface.read_weights(folder) if folder else seeded(config, settings.seed),
        dtype=DTYPES[settings.precision],
        weight_decay=settings.weight_decay,
        clip=settings.clip,
        optimizer=settings.optimizer,
    )


def _run_steps(
    job: TrainingJob, trainer: Trainer, report: Callable[[dict], object], stop: StopSignal
) -> Summary:
    settings, folder, device = job.settings, job.folder, trainer.device
    saved = checkpoint.latest(folder.checkpoints) if job.resume else None
    progress = checkpoint.load(trainer, saved) if saved else Progress()
    locks = []  # only rank 0 holds one
    on_first_rank(lambda: locks.append(job.claim_folder(progress.step)), device)

    log, seconds = _Log(folder.metrics, report), []
    evaluation, untrained = job.evaluation, {}
    if evaluation is not None and progress.step == 0:
        untrained = {"eval_loss_before": evaluate(trainer, evaluation)}
    saved_at, stopped_by = time.monotonic(), 0
    for step in range(progress.step + 1, settings.steps + 1):
        requests = stop.all_reduce(0 < 60 * settings.save_minutes <= time.monotonic() - saved_at)
        # `trainer.step` returns once it has read the gradient's norm. A GPU is then still
        # updating the weights, so that time is counted in the next step.
        start, lr = time.perf_counter(), settings.rate(step)
        batch = job.corpus.shuffled(progress.place, settings.batch, settings.seed, trainer.mesh.dp)
        with span(f"step {step}"):
            loss, norm = trainer.step(
                batch.tokens, batch.targets, lr, batch.documents, requests, overlap=True
            )
        seconds.append(time.perf_counter() - start)
        speed = round(settings.batch * settings.seq / seconds[-1], 1)
        row = {"step": step, "loss": loss, "grad_norm": norm, "lr": lr, "tokens_per_second": speed}
        if step == 1:
            row |= untrained
        if evaluation is not None and settings.evaluates_after(step):
            row["eval_loss"] = evaluate(trainer, evaluation)
        if dist.get_rank() == 0:
            log.write(row)
        progress = Progress(step, progress.place + settings.batch)
        stopped_by, is_due = map(int, trainer.also_read)
        saving = stopped_by or is_due or settings.saves_after(step)
        if saving or step % _Log.CHECKED_EVERY == 0:
            on_first_rank(log.check, device)
        if saving:
            checkpoint.save(trainer, progress, folder.checkpoints)
            saved_at = time.monotonic()
        if stopped_by:
            break
    for lock in locks:
        lock.release()
    summary = _summarize(trainer, seconds[1:] or seconds)
    return replace(summary, stopped_by=stopped_by if progress.step < settings.steps else 0)


def evaluate(trainer: Trainer, corpus: Corpus) -> float:
    """Return the mean loss over the corpus. Every rank must call this."""
    batches = corpus.in_order(trainer.batch, trainer.mesh.dp)
    loss, tokens = torch.stack([trainer.evaluate(*batch) for batch in batches]).sum(0).tolist()
    return loss / max(tokens, 1)


def _summarize(trainer: Trainer, seconds: list[float]) -> Summary:
    device, mfu = trainer.device, None
    speed = trainer.batch * trainer.seq * len(seconds) / sum(seconds) if seconds else None
    if device.type == "cuda":
        name, peak = torch.cuda.get_device_name(device), torch.cuda.max_memory_allocated(device)
        has_peak = not shares_a_gpu() and not lacks_hardware_support(trainer.dtype, device)
        if speed and has_peak and (peak_rate := peak_flops(name, trainer.dtype)):
            flops = speed * trainer.config.flops_per_token(trainer.seq)
            mfu = flops / trainer.layout.ranks / peak_rate
    else:
        unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and Linux KiB
        name, peak = "CPU", unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    local = torch.tensor([trainer.state_bytes(), peak], device=device)
    gathered = local.new_empty(2 * trainer.layout.ranks)
    dist.all_gather_single(gathered, local)
    state_bytes, peak_bytes = gathered.view(-1, 2).T.tolist()
    return Summary(name, speed, mfu, state_bytes, peak_bytes, shares_a_gpu())
